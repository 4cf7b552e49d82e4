// What both passes of LayerNorm and RMSNorm share.
//
// A row belongs to a team of blockDim.x threads: a power of two up to 32, or else whole warps. A block holds
// blockDim.y teams. Thread t of a team takes packs t, t + blockDim.x, ... The team's size follows from the
// row's width alone, so a row's result does not depend on the batch around it.
#pragma once

#include "pack.cuh"

// What forward saves of a row. For RMSNorm the mean is 0.
struct Stats {
  float mean;
  float mean_rest;  // What the fp32 mean misses. It counts when the spread is a few ulps of the mean.
  float rstd;

  template <class T>
  __device__ Values<T> normalize(Pack pack) const {
    Values<T> x = unpack<T>(pack);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) {
      x[i] -= mean;
      if constexpr (sizeof(T) == 4) x[i] -= mean_rest;  // 16-bit values lie much further apart.
      x[i] *= rstd;
    }
    return x;
  }
};

template <class T>
__device__ inline Values<T> effective_gamma(Pack pack, bool zero_centered) {
  Values<T> gamma = unpack<T>(pack);
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) gamma[i] += zero_centered ? 1.f : -0.f;
  return gamma;
}

__device__ inline int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }
__device__ inline int threads_in_block() { return blockDim.x * blockDim.y; }

// For gamma and beta, which all teams share.
template <class T>
__device__ inline void stage_for_block(const Row<T>& row, Pack* packs) {
  row.stage_every(thread_in_block(), threads_in_block(), packs + thread_in_block(), threads_in_block());
}

// Two sums over a team: a butterfly in each warp, then the warps in order. The whole block calls it.
class TeamSum {
 public:
  __device__ float2 operator()(float2 sums) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
      if (distance < blockDim.x) {
        sums.x += __shfl_xor_sync(~0u, sums.x, distance);
        sums.y += __shfl_xor_sync(~0u, sums.y, distance);
      }
    }
    if (blockDim.x <= 32) return sums;

    // Two buffers in turn: a warp can be one sum ahead of another, but never two.
    __shared__ float2 exchange[2][32];
    const int warps = blockDim.x / 32;
    float2* const team = exchange[turn_ ^= 1] + threadIdx.y * warps;
    if (threadIdx.x % 32 == 0) team[threadIdx.x / 32] = sums;
    __syncthreads();
    sums = {0, 0};
#pragma unroll 2
    for (int warp = 0; warp < warps; ++warp) {
      const float2 part = team[warp];
      sums.x += part.x, sums.y += part.y;
    }
    return sums;
  }

 private:
  int turn_ = 0;
};
