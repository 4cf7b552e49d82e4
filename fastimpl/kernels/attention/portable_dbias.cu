// The bias's gradient, in fp32. A block owns one tile of it, and visits in order every tile of scores that
// the bias is broadcast to. Where that is so along the queries, the block is one warp.
#include "attention/portable_backward.cuh"

static_assert(kGeneral && kSlices == 1);

// The part of one dimension of the scores that a block covers: all of it, if the bias has one entry there.
// It takes its digit from `index`.
__device__ inline Range share(unsigned& index, long long stride, int size, int tile) {
  if (stride == 0) return {0, size};
  const int count = (size + tile - 1) / tile, first = index % count * tile;
  index /= count;
  return {first, min(first + tile, size)};
}

// Told that one block is enough for an SM, ptxas does not spill to make room for another.
__global__ void __launch_bounds__(kMostThreads, 1)
    attention_dbias(const __grid_constant__ Problem problem, const __grid_constant__ Upstream upstream,
                    const __grid_constant__ PerScore dbias) {
  extern __shared__ __align__(128) char shared[];
  unsigned index = blockIdx.x;
  const Range columns = share(index, dbias.key, problem.k_tokens, kStep);
  const Range rows = share(index, dbias.query, problem.q_tokens, block_rows());
  const Range heads = share(index, dbias.head, problem.heads, 1);
  const Range sequences = share(index, dbias.batch, problem.sequences, 1);
  const Pair queries(problem, shared_address(shared), block_rows());
  const Pair keys(problem, queries.end(block_rows()), kStep);
  const int warp_row = uniform_warp() * kWarpRows;

  Sums<kStep> sums = {};
  float fill = 0;
  for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
    const Extent& extent = problem.extent(sequence);
    fill = extent.fill;
    for (int first = rows.begin; first < rows.end; first += block_rows()) {
      const Range needed = band_of<false>(problem, extent, first, block_rows()).any;
      const WarpScores<false> scores(problem, extent, sequence, first + warp_row);
      for (int key = columns.begin; key < columns.end; key += kStep) {
        if (!needed.meets(key, kStep)) continue;
        for (int head = heads.begin; head < heads.end; ++head) {
          __syncthreads();  // The last tiles have been used.
          queries.load<false>(problem, upstream, extent, sequence, head, first, block_rows(),
                              {0, extent.q.length});
          keys.load<true>(problem, upstream, extent, sequence, head / problem.group, key, kStep, needed);
          commit_copies();
          const RowStatistics statistics(problem, upstream, extent, scores, sequence, head);
          wait_for_copies<0>();
          __syncthreads();
          Sums<kStep> p = dot_products(queries.scored.from(warp_row), keys.scored);
          Sums<kStep> ds = dot_products(queries.valued.from(warp_row), keys.valued);
          scores.differentiate(p, ds, head, key, problem.bias_before_scale, statistics);
          sums.each(
              [&](float& sum, int r, int column) { sum += scores.sees_nothing(r) ? 0.f : ds(r, column); });
        }
      }
    }
  }

  if (dbias.query == 0) {
    sums.each([&](float& sum, int r, int column) {
      if (r > 0) return;
      sum += sums(1, column);
#pragma unroll
      for (int step = 4; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    });
  }
  if (dbias.key == 0) {
    sums.each([&](float sum, int r, int column) { sums(r, 0) += column > 0 ? sum : 0.f; });
    sums(0, 0) = row_sum(sums(0, 0)), sums(1, 0) = row_sum(sums(1, 0));
  }
  const int end_row = dbias.query ? rows.end : 1, end_column = dbias.key ? columns.end : 1;
  const float factor = problem.bias_before_scale ? problem.scale : 1.f;
  sums.each([&](float sum, int r, int column) {
    const int row = rows.begin + warp_row + row_in_warp(r), key = columns.begin + column_in_warp(column);
    if (row >= end_row || key >= end_column) return;
    *reinterpret_cast<float*>(dbias.at(sequences.begin, heads.begin, row, key)) = fmaf(sum, factor, fill);
  });
}
