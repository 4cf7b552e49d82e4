// Everything that a flat buffer needs, for all of its parameters in one launch:
//
//     dst = round(held + added / divisor)        in fp32; a missing term is left out, and none gives zero
//
// Each segment has its own pointers and dtypes, so a launch can mix write-back, zeroing, casting and adding.
// A block takes one chunk of one segment, which it finds by bisection: no block is idle, however unequal the
// segments. A thread moves runs of 8 elements, 16 bytes at a time where they are aligned. Any alignment
// works.
#include "groups.cuh"
#include "pack.cuh"

constexpr int kThreads = 256;
constexpr int kRunSize = 8;
constexpr int kChunkSize = 4 * kThreads * kRunSize;
using Run = Floats<kRunSize>;

// The words of one segment in the table. A pointer's dtype is two bits of kDtypes.
enum Word : int { kDst, kHeld, kAdded, kDtypes, kCount, kFirstBlock, kWords };

template <class T>
__device__ inline Run load_run(char* data, long long first, int count) {
  const Row<T> row(reinterpret_cast<T*>(data) + first, count);
  Run run;
#pragma unroll
  for (int pack = 0; pack < kRunSize / kPackSize<T>; ++pack) {
    const Values<T> values = unpack<T>(row[pack].load());
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) run[pack * kPackSize<T> + i] = values[i];
  }
  return run;
}

template <class T>
__device__ inline void store_run(char* data, long long first, int count, const Run& run) {
  const Row<T> row(reinterpret_cast<T*>(data) + first, count);
#pragma unroll
  for (int pack = 0; pack < kRunSize / kPackSize<T>; ++pack) {
    Values<T> values;
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values[i] = run[pack * kPackSize<T> + i];
    row[pack].store(round_to_pack<T>(values));
  }
}

struct Operand {
  char* data;
  Dtype dtype;

  __device__ Operand(const PerGroup& table, int segment, Word word)
      : data(table.at<char>(segment * kWords + word)),
        dtype(Dtype(table.value(segment * kWords + kDtypes) >> 2 * word & 3)) {}

  __device__ Run load(long long first, int count) const {
    if (dtype == kFp32) return load_run<float>(data, first, count);
    return dtype == kBf16 ? load_run<Bf16>(data, first, count) : load_run<Fp16>(data, first, count);
  }

  __device__ void store(long long first, int count, const Run& run) const {
    if (dtype == kFp32) return store_run<float>(data, first, count, run);
    return dtype == kBf16 ? store_run<Bf16>(data, first, count, run)
                          : store_run<Fp16>(data, first, count, run);
  }
};

// The last segment that begins at or before this block. No segment is empty.
__device__ inline int find_segment(const PerGroup& table, int segments) {
  int low = 0, high = segments - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (table.value(middle * kWords + kFirstBlock) <= blockIdx.x) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

template <int = 0>
__global__ void __launch_bounds__(kThreads) update_segments(PerGroup table, int segments, float divisor) {
  const int segment = find_segment(table, segments);
  const Operand dst(table, segment, kDst), held(table, segment, kHeld), added(table, segment, kAdded);
  const long long start = (blockIdx.x - table.value(segment * kWords + kFirstBlock)) * kChunkSize;
  const long long end =
      min(start + kChunkSize, static_cast<long long>(table.value(segment * kWords + kCount)));

#pragma unroll 1
  for (long long first = start + threadIdx.x * kRunSize; first < end; first += kThreads * kRunSize) {
    const int count = min(end - first, 1ll * kRunSize);
    Run run = held.data ? held.load(first, count) : Run{};
    if (added.data) {
      const Run term = added.load(first, count);
#pragma unroll
      for (int i = 0; i < kRunSize; ++i) run[i] += divisor == 1.f ? term[i] : __fdiv_rn(term[i], divisor);
    }
    dst.store(first, count, run);
  }
}
