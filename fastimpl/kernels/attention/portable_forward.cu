// Attention's forward for every GPU from sm_80 on: an online softmax over the keys in rising order.
//
// A block owns some queries of one head. K and V have one buffer each: V arrives while the scores are
// computed, and the next K while they are applied. Weights are rounded to the inputs' type for the second
// product, but their sum is taken before that.
#include "attention/portable_scores.cuh"

// Of each of a thread's rows: the largest score so far, and this thread's share of the weights' sum.
struct Softmax {
  float most[kThreadRows], sum[kThreadRows];

  __device__ Softmax() {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) most[r] = minus_infinity(), sum[r] = 0;
  }

  // Turns scores into weights, and brings what has been summed so far to their scale.
  __device__ void advance(Sums<kStep>& x, Sums<kSlab>& out, int columns) {
    float top[kThreadRows], shrink[kThreadRows];
    bool grew = false;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) top[r] = most[r];
    x.each([&](float score, int r, int) { top[r] = fmaxf(top[r], score); });
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float before = most[r];
      most[r] = row_max(top[r]);
      grew |= most[r] > before && before != minus_infinity();
      top[r] = finite(most[r]);
      shrink[r] = exp_below(before, top[r]);
      sum[r] *= shrink[r];
    }
    x.each([&](float& score, int r, int) {
      score = exp_below(score, top[r]);
      sum[r] += score;
    });
    if (!__any_sync(~0u, grew)) return;  // As for most tiles of a long row.
    out.each([&](float& value, int r, int) { value *= shrink[r]; }, columns);
  }
};

struct Normalizer {
  float factor, lse;
};

// A sink is one more score, with no value. Without one, `sink` is -inf.
__device__ inline Normalizer normalizer(float most, float sum, float sink) {
  const float top = finite(fmaxf(most, sink)), shrink = exp_below(most, top);
  const float total = fmaf(sum, shrink, exp_below(sink, top));
  return {shrink / total, top + logf(total)};
}

__global__ void __launch_bounds__(kMostThreads)
    attention_forward(const __grid_constant__ Problem problem, float* lse, float* maxima, Heads out, int wide,
                      int tiles, int slabs) {
  extern __shared__ __align__(128) char shared[];
  const auto [sequence, first, head, slab] = assignment<false>(problem, tiles, slabs);
  const Extent& extent = problem.extent(sequence);
  if (first >= extent.q.rows) return;

  const SharedRows q = {shared_address(shared), key_width(problem)}, k = q.from(block_rows());
  const SharedRows v = {k.from(kStep).address, value_width(problem)};
  const char* const keys = problem.k.at(sequence, extent.k.start, head / problem.group);
  const char* const values = problem.v.at(sequence, extent.k.start, head / problem.group);
  const int warp_row = uniform_warp() * kWarpRows;
  const WarpScores<false> scores(problem, extent, sequence, first + warp_row);
  const Range needed = band_of<false>(problem, extent, first, block_rows()).any;

  Softmax softmax;
  Sums<kSlab> sums = {};
  int key = needed.begin / kStep * kStep;
  if (key < needed.end) {
    q.load(problem.q.at(sequence, extent.q.start, head), problem.q.token, first, block_rows(),
           {0, extent.q.length});
    k.load(keys, problem.k.token, key, kStep, needed);
    commit_copies();
  }
  for (; key < needed.end; key += kStep) {
    wait_for_copies<0>();
    __syncthreads();  // K is here, and the last V has been used.
    v.load(values, problem.v.token, key, kStep, needed);
    commit_copies();
    Sums<kStep> x, unused_slopes;
    if (scores.meets(key)) x = dot_products(q.from(warp_row), k);

    wait_for_copies<0>();
    __syncthreads();  // V is here, and K has been used.
    if (key + kStep < needed.end) k.load(keys, problem.k.token, key + kStep, kStep, needed);
    commit_copies();
    if (!scores.meets(key)) continue;
    scores.score(x, unused_slopes, head, key);
    softmax.advance(x, sums, columns_of_slab(v.width, slab));
    if (scores.drops()) {
      scores.each_draw(head, key, [&](int r, int column, bool kept) {
        if (!kept) x(r, column) = 0;
      });
    }
    accumulate(sums, x, v, slab);
  }

  const float sink = problem.sinks ? problem.sinks[head] : minus_infinity();
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    const float sum = row_sum(softmax.sum[r]), most = softmax.most[r];
    const int row = scores.row(r), token = extent.q.start + row;
    if (row >= extent.q.rows) continue;
    const bool padding = row >= extent.q.length, blank = padding || sum == 0;
    const auto [factor, total] = normalizer(most, sum, sink);
    store_row(out.at(sequence, token, head), wide, sums, r, v.width, slab,
              blank ? extent.fill : factor * problem.dropout.scale, blank);
    if (slab > 0 || lane() % 4 > 0) continue;
    const long long place = problem.statistic(sequence, head, token);
    lse[place] = padding ? extent.fill + minus_infinity() : total;
    if (maxima && !padding) maxima[place] = fmaxf(maxima[place], most);
  }
}
