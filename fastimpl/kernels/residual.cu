// out = residual + dropout(x + bias), in fp32 and rounded once. All are contiguous, and each has its own
// dtype.
//
// A thread takes a run of eight elements: by whole packs if the launcher has found that all is aligned, and
// otherwise one at a time. Dropout's counter is the element's index, so neither changes the mask.
#include "dropout.cuh"
#include "pack.cuh"

constexpr int kThreads = 256, kRun = 8;

template <class T, bool kPacks>
__device__ inline Floats<kRun> load_run(const T* data, long long first, long long period) {
  Floats<kRun> run;
#pragma unroll
  for (int i = 0; i < kRun; i += kPacks ? kPackSize<T> : 1) {
    if constexpr (kPacks) {
      const Values<T> values = unpack<T>(load_global(data + first + i));
#pragma unroll
      for (int j = 0; j < kPackSize<T>; ++j) run[i + j] = values[j];
    } else {
      run[i] = widen(data[first]);
      first = first + 1 == period ? 0 : first + 1;
    }
  }
  return run;
}

// The elements from `first` on, which begin again after `period`.
template <bool kPacks>
__device__ inline Floats<kRun> load_run(const void* data, Dtype dtype, long long first, long long period) {
  if (dtype == kBf16) return load_run<Bf16, kPacks>(static_cast<const Bf16*>(data), first, period);
  if (dtype == kFp16) return load_run<Fp16, kPacks>(static_cast<const Fp16*>(data), first, period);
  return load_run<float, kPacks>(static_cast<const float*>(data), first, period);
}

template <class T>
__device__ inline void store_packs(T* to, const Floats<kRun>& run) {
#pragma unroll
  for (int i = 0; i < kRun; i += kPackSize<T>) {
    Values<T> values;
#pragma unroll
    for (int j = 0; j < kPackSize<T>; ++j) values[j] = run[i + j];
    store_global(to + i, round_to_pack<T>(values));
  }
}

// Bit i is set if element first + i is kept. With a `span`, that many consecutive elements share a draw.
__device__ inline unsigned kept_of_run(const Dropout& dropout, long long first, long long span) {
  const Philox philox(dropout);
  const auto four = [&](unsigned long long counter) {
    const uint4 draws = philox({unsigned(counter), unsigned(counter >> 32), 0, 0});
    return (draws.x >= dropout.threshold) | (draws.y >= dropout.threshold) << 1 |
           (draws.z >= dropout.threshold) << 2 | (draws.w >= dropout.threshold) << 3;
  };
  if (span == 0) return four(first / 4) | four(first / 4 + 1) << 4;
  unsigned kept = 0;
#pragma unroll 1
  for (long long i = 0, sample = first / span; i < kRun; i = ++sample * span - first) {
    kept = (kept & ((1 << i) - 1)) | (four(sample) & 1 ? 0xff << i : 0);
  }
  return kept;
}

template <bool kPacks>
__global__ void __launch_bounds__(kThreads)
    bias_dropout_add(void* out, Dtype out_dtype, const void* x, Dtype x_dtype, const void* bias,
                     Dtype bias_dtype, const void* residual, Dtype residual_dtype, long long count, int width,
                     long long span, const __grid_constant__ Dropout dropout) {
  const long long first = (1ll * blockIdx.x * kThreads + threadIdx.x) * kRun;
  if (first >= count) return;
  Floats<kRun> run = load_run<kPacks>(x, x_dtype, first, count), added;
  if (residual) added = load_run<kPacks>(residual, residual_dtype, first, count);
  if (bias) run += load_run<kPacks>(bias, bias_dtype, first % width, width);
  if (dropout.threshold) {
    const unsigned kept = dropout.scale == 0 ? 0 : kept_of_run(dropout, first, span);
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = kept >> i & 1 ? run[i] * dropout.scale : 0.f;
  }
  if (residual) run += added;

  if constexpr (kPacks) {
    if (out_dtype == kBf16) return store_packs(static_cast<Bf16*>(out) + first, run);
    if (out_dtype == kFp16) return store_packs(static_cast<Fp16*>(out) + first, run);
    store_packs(static_cast<float*>(out) + first, run);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i < count) store_as(out_dtype, out, first + i, run[i]);
    }
  }
}
