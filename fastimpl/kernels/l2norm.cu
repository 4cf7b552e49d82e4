// L2 normalisation of contiguous rows: y = x r with r = 1 / sqrt(sum(x^2) + eps), and its gradient
// dx = r (dy - y sum(y dy)). Backward works r out again, so forward saves nothing.
//
// A warp takes one row, which is as short as an attention head. Each lane adds every 32nd term in order, and
// a butterfly adds the lanes, all in fp32. Any alignment works.
#include "pack.cuh"

constexpr int kRowsPerBlock = 8;

template <class Term>
__device__ inline float row_sum(int width, Term term) {
  float sum = 0;
  for (int column = threadIdx.x % 32; column < width; column += 32) sum += term(column);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// Without `dy` it writes y, and with it dx.
template <class T>
__global__ void __launch_bounds__(32 * kRowsPerBlock)
    l2_normalize(const T* x, const T* dy, T* out, long long rows, int width, float eps) {
  const long long row = 1ll * blockIdx.x * kRowsPerBlock + threadIdx.x / 32, first = row * width;
  if (row >= rows) return;
  const auto x_at = [&](int column) { return widen(x[first + column]); };
  const auto dy_at = [&](int column) { return widen(dy[first + column]); };

  const float r = 1.f / sqrtf(row_sum(width, [&](int column) { return x_at(column) * x_at(column); }) + eps);
  const float along = dy ? row_sum(width, [&](int column) { return x_at(column) * r * dy_at(column); }) : 0.f;
  for (int column = threadIdx.x % 32; column < width; column += 32) {
    const float y = x_at(column) * r;
    out[first + column] = narrow<T>(dy ? r * (dy_at(column) - y * along) : y);
  }
}
