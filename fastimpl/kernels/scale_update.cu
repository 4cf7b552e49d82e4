// Delayed scaling's step for one slot per block: choose the amax, rotate the history, and compute the scale.
//
// Row 0 of the history is the amax of the step that ends. A slot in which it is zero was not used, and is
// left as it is. An amax that is zero or not finite keeps the old scale, and NaN never wins a maximum.
#include "fp8.cuh"

constexpr int kThreads = 128;

// `target` is fp8_max * 2^-margin.
template <int = 0>
__global__ void __launch_bounds__(kThreads)
    update_scales(float* history, long long row_stride, long long slot_stride, int length, float* scales,
                  long long scale_stride, float target, bool most_recent) {
  __shared__ float exchange[kThreads / 32];
  float* const slot = history + blockIdx.x * slot_stride;
  const float newest = slot[0];
  if (newest == 0) return;

  // Each row takes the value of the next, and the last that of row 0.
  float amax = 0;
#pragma unroll 1
  for (int first = 0; first < length; first += kThreads) {
    const int row = first + threadIdx.x;
    const float next = row + 1 < length ? slot[(row + 1) * row_stride] : newest;
    amax = fmaxf(amax, next);
    __syncthreads();
    if (row < length) slot[row * row_stride] = row == 0 ? 0 : next;
  }

  amax = max_over_lanes(fmaxf(amax, newest), 32);
  if (threadIdx.x % 32 == 0) exchange[threadIdx.x / 32] = amax;
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll
  for (int warp = 1; warp < kThreads / 32; ++warp) amax = fmaxf(amax, exchange[warp]);
  if (most_recent) amax = newest;
  if (amax > 0 && isfinite(amax)) scales[blockIdx.x * scale_stride] = fminf(target / amax, 3.402823466e38f);
}
