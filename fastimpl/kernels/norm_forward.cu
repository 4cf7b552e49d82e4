// y = (x - mean) * rstd * gamma + beta, in fp32 and rounded once. Without beta it is RMSNorm, with mean = 0.
//
// The variance takes two passes, the second about the first one's mean. That pass also sums the deviations,
// which corrects the mean, so a large mean costs no accuracy and a constant row gives exactly beta.
//
// Blocks are persistent. Each row is copied into shared memory once, and as the last pass leaves a slot, the
// next row's pack is requested into it. gamma and beta stay in shared memory too. The kWide form is for rows
// that leave no room for that: it reads them through L2, as it does any part of the row that does not fit.
// Any alignment works.
#include "fp8.cuh"
#include "norm.cuh"

// One team's current row, in slots that only their own thread touches.
template <class T, bool kWide>
class StagedRow {
 public:
  __device__ StagedRow(Pack* slots, int capacity, const Row<const T>& row)
      : slots_(slots + thread_in_block()), capacity_(capacity), row_(row) {}

  __device__ Pack read(int step) const {
    return holds(step) ? slots_[step * threads_in_block()] : row_[pack(step)].load();
  }
  __device__ void request(int step, const Row<const T>& row) const {
    if (holds(step)) row[pack(step)].stage(slots_ + step * threads_in_block());
  }
  __device__ static int pack(int step) { return step * blockDim.x + threadIdx.x; }

 private:
  __device__ bool holds(int step) const { return !kWide || step < capacity_; }

  Pack* const slots_;
  const int capacity_;
  const Row<const T> row_;
};

template <class T, bool kWide>
__device__ inline Stats row_stats(const StagedRow<T, kWide>& row, int steps, int width, bool rms, float eps,
                                  TeamSum& team_sum) {
  float mean = 0;
  if (!rms) {
    float sum = 0;
#pragma unroll 2
    for (int step = 0; step < steps; ++step) {
      const Values<T> x = unpack<T>(row.read(step));
      float pack_sum = x[0];
#pragma unroll
      for (int i = 1; i < kPackSize<T>; ++i) pack_sum += x[i];
      sum += pack_sum;
    }
    mean = team_sum({sum, 0}).x / width;
  }

  float2 sums = {0, 0};
  const auto add_deviations = [&](int step, int count) {
    const Values<T> x = unpack<T>(row.read(step));
    float2 pack_sums = {0, 0};
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) {
      const float deviation = i < count ? x[i] - mean : 0;
      pack_sums = {pack_sums.x + deviation, fmaf(deviation, deviation, pack_sums.y)};
    }
    sums = {sums.x + pack_sums.x, sums.y + pack_sums.y};
  };
  const int last_count = width - row.pack(steps - 1) * kPackSize<T>;
  const bool ragged = steps > 0 && last_count < kPackSize<T>;
#pragma unroll 2
  for (int step = 0; step < steps - ragged; ++step) add_deviations(step, kPackSize<T>);
  if (ragged) add_deviations(steps - 1, last_count);
  sums = team_sum(sums);

  const float correction = rms ? 0 : sums.x / width;
  const float variance = fmaf(-correction, correction, sums.y / width), corrected = mean + correction;
  return {corrected, correction - (corrected - mean), 1 / sqrtf((variance < 0 ? 0 : variance) + eps)};
}

// Shared memory has `capacity` slots for each thread, and then, unless kWide, gamma and beta.
// With a sink, `y` may be null.
template <class T, bool kWide>
__global__ void __launch_bounds__(1024)
    norm_forward(const T* x, long long stride, const T* gamma, const T* beta, T* y, Stats* saved,
                 long long rows, int width, float eps, bool zero_centered, int capacity,
                 const __grid_constant__ Fp8Sink::Target fp8) {
  extern __shared__ Pack shared[];
  using Staged = StagedRow<T, kWide>;
  const int packs = ceil_div(width, kPackSize<T>);
  const int steps_per_row = ceil_div(max(packs - int(threadIdx.x), 0), blockDim.x);
  const Row<const T> gamma_row(gamma, width), beta_row(beta, width);
  Pack *const gammas = shared + capacity * threads_in_block(), *const betas = gammas + packs;

  long long top = 1ll * blockIdx.x * blockDim.y;
  if (top + threadIdx.y < rows) {
    const Row<const T> first(x + (top + threadIdx.y) * stride, width);
#pragma unroll 1
    for (int step = 0; step < steps_per_row; ++step) Staged(shared, capacity, first).request(step, first);
  }
  if constexpr (!kWide) {
    stage_for_block(gamma_row, gammas);
    if (beta) stage_for_block(beta_row, betas);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  constexpr unsigned kMinusZeros = sizeof(T) == 4 ? 0x80000000 : 0x80008000;  // Adding -0 changes nothing.
  const Pack no_beta = {kMinusZeros, kMinusZeros, kMinusZeros, kMinusZeros};
  Fp8Sink sink(fp8);
  TeamSum team_sum;
  const long long leap = 1ll * gridDim.x * blockDim.y;
  for (; top < rows; top += leap) {
    const long long index = top + threadIdx.y;
    const int steps = index < rows ? steps_per_row : 0;
    const Staged row(shared, capacity, {x + index * stride, width});
    commit_copies();
    wait_for_copies<0>();
    const Stats stats = row_stats(row, steps, width, !beta, eps, team_sum);
    if (threadIdx.x == 0 && index < rows) saved[index] = stats;

    const Row<const T> next(x + (index + leap) * stride, width);
    const Row<T> out(y + index * width, width);
    const bool has_next = index + leap < rows;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int pack = row.pack(step);
      const Pack gamma_pack = kWide ? gamma_row[pack].load() : gammas[pack];
      const Pack beta_pack = !beta ? no_beta : kWide ? beta_row[pack].load() : betas[pack];
      const Values<T> scale = effective_gamma<T>(gamma_pack, zero_centered), shift = unpack<T>(beta_pack);
      Values<T> values = stats.normalize<T>(row.read(step));
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) values[i] = fmaf(values[i], scale[i], shift[i]);
      const Pack result = round_to_pack<T>(values);
      if (y) out[pack].store(result);
      sink.put<T>(result, index * width + pack * kPackSize<T>);
      if (has_next) row.request(step, next);
    }
  }
  sink.finish(thread_in_block());
}
