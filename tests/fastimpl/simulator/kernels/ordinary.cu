// CUDA as people write it, with no thought for the simulator.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "test.cuh"

#define EACH(i, n) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)

KERNEL indices(int* out) {
  int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  out += 6 * (block * blockDim.x * blockDim.y * blockDim.z + thread);
  for (int value : {blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.z, threadIdx.y, threadIdx.x})
    *out++ = value;
}

KERNEL tree_sum(const float* x, int n, float* total) {
  extern __shared__ float partial[];
  float sum = 0;
  EACH(i, n) sum += x[i];
  partial[threadIdx.x] = sum;
  for (int half = blockDim.x / 2; half >= 32; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] = sum += partial[threadIdx.x + half];
  }
  if (threadIdx.x >= 32) return;
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x == 0) atomicAdd(total, sum);
}

KERNEL histogram(const unsigned char* x, int n, u64* counts, double* sum, int* least) {
  __shared__ u32 bins[256];
  for (int i = threadIdx.x; i < 256; i += blockDim.x) bins[i] = 0;
  __syncthreads();
  EACH(i, n) atomicAdd(&bins[x[i]], 1), atomicAdd(sum, x[i]), atomicMin(least, -x[i]);
  __syncthreads();
  for (int i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(&counts[i], bins[i]);
}

KERNEL lock_within_a_warp(int* lock, volatile int* total) {
  while (atomicCAS(lock, 0, 1)) {
  }
  *total = *total + threadIdx.x;
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL collectives(const int* x, int* out) {
  int value = x[threadIdx.x], lane = threadIdx.x % 32;
  out += 10 * threadIdx.x;
  out[0] = __shfl_up_sync(~0u, value, 3, 8);
  out[1] = __shfl_sync(~0u, value, 21, 16);
  out[2] = __ballot_sync(~0u, value & 1);
  out[3] = __match_any_sync(~0u, value);
  out[4] = __reduce_max_sync(lane < 8 ? 0xff : ~0xffu, value);
  out[5] = __all_sync(~0u, value < 8) + 2 * __any_sync(~0u, value == 8);
  out[6] = __syncthreads_count(value > 2);
  out[7] = !!__syncthreads_and(value > 2) + 2 * !!__syncthreads_or(value > 2);
  out[8] = __shfl_down_sync(~0u, value, 5, 16);
  out[9] = __shfl_xor_sync(~0u, (long long)value << 32, 6) >> 32;
}

KERNEL sort_rows(short* rows, const int* lengths) {
  short local[24];
  int n = lengths[threadIdx.x];
  rows += 24 * threadIdx.x;
  for (int i = 0; i < n; ++i) {
    int at = i;
    for (; at && local[at - 1] > rows[i]; --at) local[at] = local[at - 1];
    local[at] = rows[i];
  }
  for (int i = 0; i < n; ++i) rows[i] = local[i];
}

struct Line {
  signed char slope;
  double offset;
  int picks[4];
};

__constant__ int kPrimes[] = {2, 3, 5, 7};
__device__ int launches;

__device__ __noinline__ double evaluate(Line line, const int* x) {
  return line.slope * *x + line.offset + line.picks[*x % 4];
}

__device__ __noinline__ Line steeper(Line line, int by) {
  if (by % 2) return line;
  line.slope += kPrimes[by % 4];
  return line;
}

// `evaluate` gets pointers into all three spaces.
KERNEL functions(Line line, const int* x, double* out) {
  __shared__ int shared[32];
  int local = shared[threadIdx.x] = x[threadIdx.x];
  const int* from = threadIdx.x % 3 == 0   ? &local
                    : threadIdx.x % 3 == 1 ? &shared[threadIdx.x]
                                           : &x[threadIdx.x];
  out[threadIdx.x] = evaluate(steeper(line, local), from) + launches;
  __syncthreads();
  if (threadIdx.x == 0) ++launches;
}

KERNEL jump_table(int* x) {
  asm("{ table: .branchtargets A, B, C; brx.idx %0, table;"
      "A: mov.b32 %0, 10; bra END; B: mov.b32 %0, 20; C: add.s32 %0, %0, 5; END: }"
      : "+r"(x[threadIdx.x]));
}

KERNEL gather(const int* const* table, int* out) { out[threadIdx.x] = *table[threadIdx.x]; }

KERNEL halves(const __half2* a, const __nv_bfloat162* b, __half2* c, __nv_bfloat162* d) {
  int i = threadIdx.x;
  c[i] = __hmax2(__hmul2(a[i], a[i]), __hadd2(a[i], __hgt2(a[i], __lowhigh2highlow(a[i]))));
  d[i] = __hsub2(__habs2(b[i]), __hmul2_rn(b[i], b[i]));
}

KERNEL float_math(const float* x, float* out) {
  float v = x[threadIdx.x];
  for (float y : {expf(v), logf(v), sinf(1e6f * v), tanhf(v), erff(v), powf(v, 1.7f), rsqrtf(v), atanf(v),
                  fmodf(100, v)})
    out[threadIdx.x] = y, out += blockDim.x;
}

KERNEL double_math(const double* x, double* out) {
  double v = x[threadIdx.x];
  for (double y :
       {exp(v), log(v), sin(1e12 * v), tanh(v), erf(v), pow(v, 1.7), rsqrt(v), atan(v), fmod(100.0, v)})
    out[threadIdx.x] = y, out += blockDim.x;
}

KERNEL hello(double x) {
  if (threadIdx.x % 33 == 0) printf("%2d: %s %.2f %lld%% %c %n\n", threadIdx.x, "text", x, -(1ll << 40), 'z');
}
