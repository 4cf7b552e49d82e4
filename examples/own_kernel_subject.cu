// A plain RMSNorm: y = x * rstd * gamma, with rstd = 1 / sqrt(mean(x^2) + eps). One warp takes one row.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

__device__ float warp_sum(float x) {
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

template <class T>
__global__ void forward(const T* x, const T* gamma, T* y, float* rstds, int width, float eps, float shift) {
  const long long row = 1ll * blockIdx.x * width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += 32) squares += float(x[row + i]) * float(x[row + i]);
  const float rstd = 1 / sqrtf(warp_sum(squares) / width + eps);
  for (int i = threadIdx.x; i < width; i += 32)
    y[row + i] = float(x[row + i]) * rstd * (float(gamma[i]) + shift);
  if (threadIdx.x == 0) rstds[blockIdx.x] = rstd;
}

template <class T>
__global__ void input_grad(const T* dy, const T* x, const T* gamma, const float* rstds, T* dx, int width,
                           float shift) {
  const long long row = 1ll * blockIdx.x * width;
  const float rstd = rstds[blockIdx.x];
  const auto g = [&](int i) { return float(dy[row + i]) * (float(gamma[i]) + shift); };
  const auto xhat = [&](int i) { return float(x[row + i]) * rstd; };
  float along = 0;
  for (int i = threadIdx.x; i < width; i += 32) along += g(i) * xhat(i);
  along = warp_sum(along) / width;
  for (int i = threadIdx.x; i < width; i += 32) dx[row + i] = rstd * (g(i) - xhat(i) * along);
}

// One warp takes one column.
template <class T>
__global__ void gamma_grad(const T* dy, const T* x, const float* rstds, T* dgamma, long long rows) {
  float sum = 0;
  for (long long row = threadIdx.x; row < rows; row += 32) {
    const long long at = row * gridDim.x + blockIdx.x;
    sum += float(dy[at]) * (float(x[at]) * rstds[row]);
  }
  sum = warp_sum(sum);
  if (threadIdx.x == 0) dgamma[blockIdx.x] = sum;
}
