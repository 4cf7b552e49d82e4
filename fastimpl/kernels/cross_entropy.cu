// Cross-entropy over a shard of the vocabulary. Forward reads the logits once, and backward reads them once
// more and writes their gradient. Neither reads an ignored row.
//
// A block summarizes a row. Each thread keeps a running maximum and a sum of exponentials over its packs,
// four at a time; these are joined by a butterfly in each warp, and then by one over the warps. The ranks'
// summaries are joined in order. All is fp32, with ex2.approx, so a GPU's last bits are not the simulator's.
// Any alignment works, and gives the same bits.
#include "turns.cuh"

constexpr int kMostThreads = 128, kBlocksPerSm = 8, kPacksPerTurn = 4;
#define INFINITY __uint_as_float(0x7f800000)
#define NAN __uint_as_float(0x7fffffff)

// The logits [outer, inner, width] with their targets, and where this shard lies in the vocabulary.
struct Problem {
  const long long* targets;
  long long outer_stride, inner_stride;
  long long first_class, classes, ignored;
  int inner, width;
  int aligned;  // All rows are whole, aligned packs.
  float smoothing;

  __device__ long long offset(unsigned row) const {
    return row / inner * outer_stride + row % inner * inner_stride;
  }
  __device__ bool is_class(long long target) const { return 0 <= target && target < classes; }
  // The target's column, or -1 if another rank has it.
  __device__ int column(long long target) const {
    return first_class <= target && target < first_class + width ? target - first_class : -1;
  }
};

struct alignas(16) Summary {
  float max;
  float exps;    // The sum of exp(x - max).
  float sum;     // Of the logits.
  float target;  // Its logit, or 0 on the ranks that do not have it.
};

// Every member is spelt out: NVRTC 13.0 leaves omitted ones undefined here.
__device__ inline Summary empty_summary() { return {-INFINITY, 0, 0, 0}; }

// exp(x - max). While every logit so far is -inf there is nothing to subtract.
__device__ inline float exp_below(float x, float max) {
  float power = (x - (max == -INFINITY ? 0 : max)) * 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

__device__ inline Summary join_lanes(Summary mine) {
  float max = mine.max;
#pragma unroll
  for (int distance = 16; distance; distance /= 2) max = fmaxf(max, __shfl_xor_sync(~0u, max, distance));
  return {max, warp_sum(mine.exps * exp_below(mine.max, max)), warp_sum(mine.sum), 0};
}

template <class T, bool kAligned>
__device__ inline Summary summarize_packs(const T* logits, int width) {
  Summary mine = empty_summary();
#pragma unroll 1
  for (Turn<T, Pace<kAligned, kPacksPerTurn>> turn(width); turn; ++turn) {
    Pack packs[kPacksPerTurn];
    turn.load(logits, packs);
    Values<T> x[kPacksPerTurn];
#pragma unroll
    for (int i = 0; i < kPacksPerTurn; ++i) {
      x[i] = unpack<T>(packs[i]);
#pragma unroll
      for (int j = 0; j < kPackSize<T>; ++j) mine.sum += x[i][j];
    }
    if (turn.pack(kPacksPerTurn - 1) >= width / kPackSize<T>) {  // The zeros beyond the row are no logits.
#pragma unroll
      for (int i = 0; i < kPacksPerTurn; ++i) {
#pragma unroll
        for (int j = 0; j < kPackSize<T>; ++j) {
          if (j >= width - turn.pack(i) * kPackSize<T>) x[i][j] = -INFINITY;
        }
      }
    }
    float max = mine.max, exps = 0;
#pragma unroll
    for (int i = 0; i < kPacksPerTurn; ++i) {
#pragma unroll
      for (int j = 0; j < kPackSize<T>; ++j) max = fmaxf(max, x[i][j]);
    }
#pragma unroll
    for (int i = 0; i < kPacksPerTurn; ++i) {
#pragma unroll
      for (int j = 0; j < kPackSize<T>; ++j) exps += exp_below(x[i][j], max);
    }
    mine.exps = fmaf(mine.exps, exp_below(mine.max, max), exps), mine.max = max;
  }
  return mine;
}

// One more summary follows those of the rows. Its `max` holds the bits of the width, for the ranks to
// compare.
template <class T>
__global__ void __launch_bounds__(kMostThreads, kBlocksPerSm)
    summarize_rows(const __grid_constant__ Problem problem, const T* logits, Summary* summaries) {
  __shared__ Summary of_warp[32];
  const int lane = threadIdx.x % 32;
  const long long target = __shfl_sync(~0u, lane == 0 ? problem.targets[blockIdx.x] : 0, 0);
  if (blockIdx.x == 0 && threadIdx.x == 0) summaries[gridDim.x] = {__int_as_float(problem.width), 0, 0, 0};
  if (target == problem.ignored) {
    if (threadIdx.x == 0) summaries[blockIdx.x] = empty_summary();
    return;
  }
  logits += problem.offset(blockIdx.x);
  const int column = problem.column(target);
  const float chosen = threadIdx.x == 0 && column >= 0 ? widen(logits[column]) : 0;
  Summary summary = join_lanes(problem.aligned ? summarize_packs<T, true>(logits, problem.width)
                                               : summarize_packs<T, false>(logits, problem.width));
  if (lane == 0) of_warp[threadIdx.x / 32] = summary;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  summary = join_lanes(lane < blockDim.x / 32 ? of_warp[lane] : empty_summary());
  summary.target = chosen;
  if (lane == 0) summaries[blockIdx.x] = summary;
}

// From the summaries [ranks, rows + 1]: each row's loss, and its maximum and sum of exponentials for
// backward. A target that is no class gives an infinite loss, and shards of unequal width give NaN.
template <int = 0>
__global__ void finish_rows(const __grid_constant__ Problem problem, const Summary* summaries, int ranks,
                            int rows, float* losses, float2* stats) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  Summary all = summaries[row];
  for (int rank = 1; rank < ranks; ++rank) {
    const Summary* const of_rank = summaries + rank * (rows + 1ll);
    const Summary part = of_rank[row];
    const float max = fmaxf(all.max, part.max);
    const float exps = fmaf(all.exps, exp_below(all.max, max), part.exps * exp_below(part.max, max));
    all = {max, exps, all.sum + part.sum, all.target + part.target};
    if (__float_as_int(of_rank[rows].max) != __float_as_int(summaries[rows].max)) all.exps = NAN;
  }
  const float log_exps = logf(all.exps), smoothing = problem.smoothing;
  float loss = log_exps + (all.max - all.target);
  if (smoothing > 0) {
    loss = fmaf(1 - smoothing, loss, smoothing * (log_exps + (all.max - all.sum / problem.classes)));
  }
  const long long target = problem.targets[row];
  losses[row] = target == problem.ignored ? 0 : problem.is_class(target) ? loss : INFINITY;
  stats[row] = {all.max, all.exps};
}

// The mean over the rows that are not ignored, and their number, which is taken as 1 if there are none.
template <int = 0>
__global__ void __launch_bounds__(1024)
    average_rows(const __grid_constant__ Problem problem, const float* losses, int rows, float* mean,
                 float* divisor) {
  __shared__ float sums[32];
  __shared__ int counts[32];
  float sum = 0;
  int count = 0;
#pragma unroll 4
  for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    sum += losses[row], count += problem.targets[row] != problem.ignored;
  }
  sum = warp_sum(sum), count = __reduce_add_sync(~0u, count);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum, counts[threadIdx.x / 32] = count;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const bool filled = threadIdx.x < blockDim.x / 32;
  sum = warp_sum(filled ? sums[threadIdx.x] : 0);
  count = max(__reduce_add_sync(~0u, filled ? counts[threadIdx.x] : 0), 1);
  if (threadIdx.x == 0) *mean = sum / count, *divisor = count;
}

// What the gradient of one row needs.
struct RowGradient {
  float max, inverse_exps, scale;
  int column;
  bool ignored;
};

// gradient = (softmax - smoothing / classes - (1 - smoothing) at the target) * the loss's gradient, and NaN
// for a target that is no class. A row has `pieces` blocks, of `piece_packs` packs. `gradient` may be
// `logits`.
template <class T>
__global__ void __launch_bounds__(kMostThreads, kBlocksPerSm)
    write_gradient(const __grid_constant__ Problem problem, const T* logits, const float2* stats,
                   const float* d_losses, long long d_stride, const float* divisor, int pieces,
                   int piece_packs, T* gradient) {
  __shared__ RowGradient shared;
  const unsigned row = blockIdx.x / pieces;
  if (threadIdx.x == 0) {
    const long long target = problem.targets[row];
    const float2 stat = stats[row];
    const float scale = d_losses[row * d_stride] / (divisor ? *divisor : 1);
    shared = {stat.x, 1 / stat.y, problem.is_class(target) ? scale : NAN, problem.column(target),
              target == problem.ignored};
  }
  __syncthreads();
  const RowGradient mine = shared;
  const float uniform = problem.smoothing / problem.classes, certain = 1 - problem.smoothing;
  logits += problem.offset(row), gradient += 1ll * row * problem.width;

  const auto write_columns = [&](auto pace, int begin, int end) {
#pragma unroll 1
    for (Turn<T, decltype(pace)> turn(end - begin); turn; ++turn) {
      if (mine.ignored) {
        turn.store(gradient + begin, [](int) { return Pack{}; });
        continue;
      }
      Pack packs[decltype(pace)::kPacks];
      turn.load(logits + begin, packs);
      turn.store(gradient + begin, [&](int i) {
        Values<T> x = unpack<T>(packs[i]);
#pragma unroll
        for (int j = 0; j < kPackSize<T>; ++j) {
          x[j] = fmaf(exp_below(x[j], mine.max), mine.inverse_exps, -uniform);
          x[j] -= j == mine.column - begin - turn.pack(i) * kPackSize<T> ? certain : 0;
          x[j] *= mine.scale;
        }
        return round_to_pack<T>(x);
      });
    }
  };
  const int begin = blockIdx.x % pieces * piece_packs * kPackSize<T>;
  const int end = min(begin + piece_packs * kPackSize<T>, problem.width);
  if (problem.aligned) return write_columns(Pace<true, kPacksPerTurn>{}, begin, end);
  // With an odd number of classes, the packs are whole from the first aligned address on.
  const int head = -reinterpret_cast<unsigned long long>(gradient + begin) % sizeof(Pack) / sizeof(T);
  const int middle = min(begin + head, end);
  write_columns(Pace<false, 1>{}, begin, middle);
  write_columns(Pace<false, 1>{}, middle, end);
}
