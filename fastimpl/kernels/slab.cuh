// A block of 8 warps that walks down a slab of a matrix: 32 packs wide, with warp w on rows w, w + 8, ...
#pragma once

#include "pack.cuh"

constexpr int kSlabWarps = 8;
constexpr int kSlabThreads = 32 * kSlabWarps;
constexpr int kSummedRows = 128;  // The rows behind one partial sum.
constexpr int kDepth = 4;         // The rows that a thread keeps in flight.

// This thread's share of the grid, in which slabs that lie side by side are neighbours.
template <class T>
class Slab {
 public:
  static constexpr int kWidth = 32 * kPackSize<T>;

  __device__ explicit Slab(int width) : width_(width) {
    const unsigned across = ceil_div(width, kWidth);
    band = blockIdx.x / across;
    first_column_ = blockIdx.x % across * kWidth;
    column = first_column_ + threadIdx.x % 32 * kPackSize<T>;
  }

  __device__ void cover(long long first_row, int rows) {
    const int warp = threadIdx.x / 32;
    row = first_row + warp;
    steps = column < width_ ? ceil_div(max(rows - warp, 0), kSlabWarps) : 0;
  }

  template <class U>
  __device__ Column<U> in(U* matrix, long long stride) const {
    return {matrix + row * stride + column, kSlabWarps * stride, width_ - column};
  }

  // Calls stage(step, slot) ahead of consume(step, slot). Slots are the thread's own, so no barrier is
  // needed.
  template <class Stage, class Consume>
  __device__ void stream(Stage stage, Consume consume) const {
    extern __shared__ Pack ring[];
#pragma unroll 1
    for (int step = -kDepth; step < steps; ++step) {
      Pack* const slot = ring + (step & (kDepth - 1)) * kSlabThreads + threadIdx.x;
      if (step >= 0) {
        wait_for_copies<kDepth - 1>();
        consume(step, slot);
      }
      if (step + kDepth < steps) stage(step + kDepth, slot);
      commit_copies();
    }
  }

  // Adds the warps' sums in order, and writes them to out[offset + column]. The whole block calls it.
  __device__ void write_sums(const Values<T>& sums, void* out, Dtype dtype, long long offset) const {
    __shared__ float exchange[kSlabWarps][kPackSize<T>][32 + 32 / kPackSize<T>];  // Padded across the banks.
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) exchange[threadIdx.x / 32][i][threadIdx.x % 32] = sums[i];
    __syncthreads();
    if (threadIdx.x >= min(kWidth, width_ - first_column_)) return;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kSlabWarps; ++warp) {
      total += exchange[warp][threadIdx.x % kPackSize<T>][threadIdx.x / kPackSize<T>];
    }
    store_as(dtype, out, offset + first_column_ + threadIdx.x, total);
  }

  int band;       // Which slab this is, counted downwards.
  int column;     // The first of this thread's pack.
  long long row;  // This thread's first.
  int steps;

 private:
  int width_, first_column_;
};

// The distance between the slots of two inputs that are streamed together.
constexpr int kNextInput = kDepth * kSlabThreads;
