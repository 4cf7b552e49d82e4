// dK = scale * dSᵀ Q and dV = Pᵀ dO. A block owns some keys of one head, and streams Q and dO through two
// stages: each query head of the group in turn, and its rows in rising order. So no sum crosses blocks.
// With 16-bit inputs P and dS are rounded to their type, before the scale and dropout's.
#include "attention/portable_backward.cuh"

// The streamed queries' operands, then each one's log-sum-exp and rowsum(dO * O), side by side.
struct Stage {
  Pair queries;
  unsigned statistics;

  __device__ Stage(const Problem& problem, unsigned address)
      : queries(problem, address, kStep), statistics(queries.end(kStep)) {}

  __device__ unsigned end() const { return statistics + kStep * sizeof(float2); }

  __device__ void load(const Problem& problem, const Upstream& upstream, const Extent& extent, int sequence,
                       int head, int first, Range wanted) const {
    queries.load<false>(problem, upstream, extent, sequence, head, first, kStep, wanted);
    const long long place = problem.statistic(sequence, head, extent.q.start + first);
#pragma unroll 1
    for (int i = threadIdx.x; i < 2 * kStep; i += block_threads()) {
      const float* const source = (i % 2 ? upstream.delta : upstream.lse) + place + i / 2;
      copy_async_4(statistics + 4 * i, source, wanted.has(first + i / 2) ? 4 : 0);
    }
    commit_copies();
  }
};

// The statistics of a thread's columns.
struct ColumnStatistics {
  uint4 of_pair[kStep / 8];

  __device__ explicit ColumnStatistics(const Stage& stage) {
#pragma unroll
    for (int i = 0; i < kStep / 8; ++i) {
      of_pair[i] = load_shared(stage.statistics + column_in_warp(8 * i) * sizeof(float2));
    }
  }

  __device__ float2 operator()(int, int column) const {
    const uint4 pair = of_pair[column / 8];
    return {finite(__uint_as_float(column % 2 ? pair.z : pair.x)),
            __uint_as_float(column % 2 ? pair.w : pair.y)};
  }
};

__global__ void __launch_bounds__(kMostThreads)
    attention_dkv(const __grid_constant__ Problem problem, const __grid_constant__ Upstream upstream,
                  Heads dk, Heads dv, int wide, int tiles, int slabs) {
  extern __shared__ __align__(128) char shared[];
  const Assignment mine = assignment<true>(problem, tiles, slabs);
  const int sequence = mine.sequence;
  const Extent& extent = problem.extent(sequence);
  if (mine.first >= extent.k.rows) return;

  const Pair keys(problem, shared_address(shared), block_rows());
  const unsigned stages = keys.end(block_rows()), stage_bytes = Stage(problem, 0).end();
  const int warp_row = uniform_warp() * kWarpRows;
  const WarpScores<true> scores(problem, extent, sequence, mine.first + warp_row);
  const Range needed = band_of<true>(problem, extent, mine.first, block_rows()).any;

  Sums<kSlab> key_sums = {}, value_sums = {};
  const int top = needed.begin / kStep * kStep;
  int head = mine.head * problem.group, query = top;
  const int end_head = top < needed.end ? head + problem.group : head;
  if (head < end_head) {
    keys.load<true>(problem, upstream, extent, sequence, mine.head, mine.first, block_rows(),
                    {0, extent.k.length});
    Stage(problem, stages).load(problem, upstream, extent, sequence, head, query, needed);
  }
  for (int turn = 0; head < end_head; turn ^= 1) {
    const bool wraps = query + kStep >= needed.end;
    const int next_head = head + wraps, next_query = wraps ? top : query + kStep;
    const Stage stage(problem, stages + turn * stage_bytes), next(problem, stages + (turn ^ 1) * stage_bytes);
    wait_for_copies<0>();
    __syncthreads();  // This stage is full, and the other has been used.
    if (next_head < end_head) next.load(problem, upstream, extent, sequence, next_head, next_query, needed);
    if (scores.meets(query)) {
      Sums<kStep> p = dot_products(keys.scored.from(warp_row), stage.queries.scored);
      Sums<kStep> ds = dot_products(keys.valued.from(warp_row), stage.queries.valued);
      scores.differentiate(p, ds, head, query, true, ColumnStatistics(stage));
      accumulate(value_sums, p, stage.queries.valued, mine.slab);
      accumulate(key_sums, ds, stage.queries.scored, mine.slab);
    }
    head = next_head, query = next_query;
  }
  store_gradient(dk, wide, key_sums, problem.scale, key_width(problem), mine, extent, scores);
  store_gradient(dv, wide, value_sums, problem.dropout.scale, value_width(problem), mine, extent, scores);
}
