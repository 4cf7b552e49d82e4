// dQ = scale * dS K. A block owns some queries of one head, and streams K and V through two stages in rising
// order. With 16-bit inputs dS is rounded to their type, before the scale.
#include "attention/portable_backward.cuh"

// Told that one block is enough for an SM, ptxas does not spill to make room for another.
__global__ void __launch_bounds__(kMostThreads, 1)
    attention_dq(const __grid_constant__ Problem problem, const __grid_constant__ Upstream upstream, Heads dq,
                 int wide, int tiles, int slabs) {
  extern __shared__ __align__(128) char shared[];
  const Assignment mine = assignment<false>(problem, tiles, slabs);
  const int sequence = mine.sequence, head = mine.head;
  const Extent& extent = problem.extent(sequence);
  if (mine.first >= extent.q.rows) return;

  const Pair queries(problem, shared_address(shared), block_rows());
  const unsigned stages = queries.end(block_rows()), stage_bytes = Pair(problem, 0, kStep).end(kStep);
  const int warp_row = uniform_warp() * kWarpRows;
  const WarpScores<false> scores(problem, extent, sequence, mine.first + warp_row);
  const RowStatistics statistics(problem, upstream, extent, scores, sequence, head);
  const Range needed = band_of<false>(problem, extent, mine.first, block_rows()).any;

  const auto stage_of = [&](int key) {
    return Pair(problem, stages + (key / kStep & 1) * stage_bytes, kStep);
  };
  const auto load_keys = [&](int key) {
    stage_of(key).load<true>(problem, upstream, extent, sequence, head / problem.group, key, kStep, needed);
    commit_copies();
  };

  Sums<kSlab> sums = {};
  int key = needed.begin / kStep * kStep;
  if (key < needed.end) {
    queries.load<false>(problem, upstream, extent, sequence, head, mine.first, block_rows(),
                        {0, extent.q.length});
    load_keys(key);
  }
  for (; key < needed.end; key += kStep) {
    wait_for_copies<0>();
    __syncthreads();  // This stage is full, and the other has been used.
    if (key + kStep < needed.end) load_keys(key + kStep);
    if (!scores.meets(key)) continue;
    const Pair keys = stage_of(key);
    Sums<kStep> p = dot_products(queries.scored.from(warp_row), keys.scored);
    Sums<kStep> ds = dot_products(queries.valued.from(warp_row), keys.valued);
    scores.differentiate(p, ds, head, key, true, statistics);
    accumulate(sums, ds, keys.scored, mine.slab);
  }
  store_gradient(dq, wide, sums, problem.scale, key_width(problem), mine, extent, scores);
}
