// The passes over single rows that go with an attention: rowsum(dO * O), the sinks' gradient, the largest
// score, and the merging of two partial results. `lse` and `delta` are laid out as `Problem::statistic` says.
#include "attention/attention_problem.cuh"
#include "pack.cuh"

constexpr int kThreads = 256, kRowLanes = 8;

struct Shape {
  int batch, tokens, heads, width;
};

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

// Eight neighbouring lanes share a row, and take every eighth of its packs.
struct RowOfLanes {
  int batch, token, head, lane;
  long long statistic;
  bool exists;

  __device__ explicit RowOfLanes(Shape shape) {
    const int per_block = blockDim.x / kRowLanes, across = ceil_div(shape.tokens, per_block);
    head = blockIdx.x % shape.heads, batch = blockIdx.x / shape.heads / across;
    token = blockIdx.x / shape.heads % across * per_block + threadIdx.x / kRowLanes;
    lane = threadIdx.x % kRowLanes;
    statistic = (1ll * batch * shape.heads + head) * shape.tokens + token;
    exists = token < shape.tokens;
  }

  __device__ Pack* in(const Heads& tensor) const {
    return reinterpret_cast<Pack*>(tensor.at(batch, token, head));
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_rows(float* delta, const float* lse, Heads out, Heads dout, Shape shape) {
  const RowOfLanes row(shape);
  float sum = 0;
  if (row.exists && lse[row.statistic] != minus_infinity()) {
    for (int pack = row.lane; pack * kPackSize<T> < shape.width; pack += kRowLanes) {
      const Values<T> o = unpack<T>(load_global(row.in(out) + pack));
      const Values<T> d = unpack<T>(load_global(row.in(dout) + pack));
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) sum = fmaf(o[i], d[i], sum);
    }
  }
#pragma unroll
  for (int step = kRowLanes / 2; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (row.exists && row.lane == 0) delta[row.statistic] = sum;
}

// Calls visit(the place of a row's statistics) for this thread's share of one head.
template <class Visit>
__device__ void each_row_of_head(Shape shape, int head, Visit visit) {
  for (int batch = 0; batch < shape.batch; ++batch) {
    const long long first = (1ll * batch * shape.heads + head) * shape.tokens;
    for (int token = threadIdx.x; token < shape.tokens; token += kThreads) visit(first + token);
  }
}

// Combines every thread's value in a fixed order. Thread 0 has the result.
template <class Combine>
__device__ float over_block(float value, Combine combine) {
  __shared__ float of_warp[kThreads / 32];
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  for (int warp = 1; warp < kThreads / 32; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

// d sink = -sum over rows of exp(sink - lse) * delta. One block takes one head.
template <int = 0>
__global__ void __launch_bounds__(kThreads)
    sum_sinks(float* dsinks, const float* sinks, const float* lse, const float* delta, Shape shape) {
  const int head = blockIdx.x;
  float sum = 0;
  each_row_of_head(shape, head, [&](long long row) {
    if (lse[row] != minus_infinity()) sum = fmaf(-expf(sinks[head] - lse[row]), delta[row], sum);
  });
  sum = over_block(sum, [](float a, float b) { return a + b; });
  if (threadIdx.x == 0) dsinks[head] = sum;
}

// The largest of each head's `maxima`. One block takes one head.
template <int = 0>
__global__ void __launch_bounds__(kThreads)
    max_rows(void* largest, Dtype dtype, const float* maxima, Shape shape) {
  const int head = blockIdx.x;
  float most = minus_infinity();
  each_row_of_head(shape, head, [&](long long row) { most = fmaxf(most, maxima[row]); });
  most = over_block(most, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) store_as(dtype, largest, head, most);
}

// (out, lse) becomes the attention over its own keys and those of (part, part_lse). All is fp32.
template <int = 0>
__global__ void __launch_bounds__(kThreads)
    merge_parts(float* lse, const float* part_lse, Heads out, Heads part, Shape shape) {
  const RowOfLanes row(shape);
  const float ours = row.exists ? lse[row.statistic] : minus_infinity();
  const float theirs = row.exists ? part_lse[row.statistic] : minus_infinity();
  __syncwarp();
  if (theirs == minus_infinity()) return;
  const float most = fmaxf(ours, theirs), a = expf(ours - most), b = expf(theirs - most);
  const float our_share = a / (a + b), their_share = b / (a + b);
  for (int pack = row.lane; pack * kPackSize<float> < shape.width; pack += kRowLanes) {
    Values<float> sum = unpack<float>(load_global(row.in(out) + pack));
    const Values<float> more = unpack<float>(load_global(row.in(part) + pack));
#pragma unroll
    for (int i = 0; i < kPackSize<float>; ++i) sum[i] = fmaf(sum[i], our_share, more[i] * their_share);
    store_global(row.in(out) + pack, round_to_pack<float>(sum));
  }
  if (row.lane == 0) lse[row.statistic] = most + logf(a + b);
}
