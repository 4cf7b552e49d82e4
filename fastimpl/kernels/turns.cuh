// A block that walks along rows. In each turn a thread holds a few packs, a block's width apart.
#pragma once

#include "pack.cuh"

// Whether a walk can do without testing its packs, and how many a thread holds.
template <bool kAllWhole, int kHeld>
struct Pace {
  static constexpr bool kAligned = kAllWhole;
  static constexpr int kPacks = kHeld;
};

// Calls walk(pace). `aligned` says that every row is made of whole, aligned packs. Other packs are
// taken singly, which keeps the code short.
template <int kPacks, class Walk>
__device__ inline void at_pace(bool aligned, Walk walk) {
  if (aligned) {
    walk(Pace<true, kPacks>{});
  } else {
    walk(Pace<false, 1>{});
  }
}

// This thread's packs in the turn that begins at pack `top`, of a row of `width` elements.
template <class T, class Pace>
class Turn {
 public:
  static constexpr int kPacks = Pace::kPacks;

  __device__ Turn(int width, int top = 0) : width_(width), packs_(ceil_div(width, kPackSize<T>)), top_(top) {}

  // The same in all threads.
  __device__ explicit operator bool() const { return top_ < packs_; }
  __device__ void operator++() { top_ += kPacks * blockDim.x; }

  __device__ int pack(int i) const { return top_ + i * blockDim.x + threadIdx.x; }
  __device__ bool has(int i) const { return pack(i) < packs_; }

  // What lies beyond the row is zero.
  __device__ void load(const T* row, Pack (&packs)[kPacks]) const {
    const Row<const T, Pace::kAligned> source(row, width_);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = has(i) ? source[pack(i)].load() : Pack{};
  }

  // Stores make(i) as this thread's pack i.
  template <class Make>
  __device__ void store(T* row, Make make) const {
    const Row<T, Pace::kAligned> target(row, width_);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (has(i)) target[pack(i)].store(make(i));
    }
  }

 private:
  const int width_, packs_;
  int top_;
};

// A butterfly, so that every lane gets the same bits.
__device__ inline float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}
