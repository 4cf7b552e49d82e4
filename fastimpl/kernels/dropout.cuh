// Counter-based dropout: whether an element is kept is a function of one call's key and of its own place.
#pragma once

struct Dropout {  // As in dropout.py.
  unsigned long long key;
  const unsigned long long* drawn;  // In a CUDA graph, the part of the key that each replay draws afresh.
  unsigned threshold;               // Draws below it are dropped. 0 means that there is no dropout.
  float scale;                      // 1 / (1 - p), and 0 if all is dropped.
};

// Philox4x32-10, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
class Philox {
 public:
  __device__ explicit Philox(const Dropout& dropout)
      : key_(dropout.drawn ? dropout.key ^ *dropout.drawn : dropout.key) {}

  __device__ uint4 operator()(uint4 counter) const {
    unsigned low = key_, high = key_ >> 32;
#pragma unroll
    for (int round = 0; round < 10; ++round, low += 0x9e3779b9, high += 0xbb67ae85) {
      const unsigned long long a = 0xd2511f53ull * counter.x, b = 0xcd9e8d57ull * counter.z;
      counter = {unsigned(b >> 32) ^ counter.y ^ low, unsigned(b), unsigned(a >> 32) ^ counter.w ^ high,
                 unsigned(a)};
    }
    return counter;
  }

 private:
  unsigned long long key_;
};
