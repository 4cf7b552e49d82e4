// What the kernels of the portable backward share. Each works the probabilities out again from the
// log-sum-exp.
#pragma once
#include "attention/portable_scores.cuh"

struct Upstream {  // As in portable.py.
  Heads dout;
  const float *lse, *delta;
};

// The two operands that one side brings to the scores and to their gradient: Q and dO, or K and V.
struct Pair {
  SharedRows scored, valued;

  __device__ Pair(const Problem& problem, unsigned address, int rows)
      : scored{address, key_width(problem)}, valued{scored.from(rows).address, value_width(problem)} {}

  __device__ unsigned end(int rows) const { return valued.from(rows).address; }

  // Starts to copy rows of a sequence's queries, or with kKeys its keys. `head` is one of that side.
  template <bool kKeys>
  __device__ void load(const Problem& problem, const Upstream& upstream, const Extent& extent, int sequence,
                       int head, int first, int count, Range wanted) const {
    const Heads &left = kKeys ? problem.k : problem.q, &right = kKeys ? problem.v : upstream.dout;
    const int start = (kKeys ? extent.k : extent.q).start;
    scored.load(left.at(sequence, start, head), left.token, first, count, wanted);
    valued.load(right.at(sequence, start, head), right.token, first, count, wanted);
  }
};

// The statistics of a thread's own rows, where those are queries.
struct RowStatistics {
  float2 of_row[kThreadRows];

  __device__ RowStatistics(const Problem& problem, const Upstream& upstream, const Extent& extent,
                           const WarpScores<false>& scores, int sequence, int head) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const long long place = problem.statistic(sequence, head, extent.q.start + scores.row(r));
      of_row[r] =
          scores.sees_nothing(r) ? float2{} : float2{finite(upstream.lse[place]), upstream.delta[place]};
    }
  }

  __device__ float2 operator()(int r, int) const { return of_row[r]; }
};

// Writes the gradient of a warp's own rows. One that meets no other has none, whatever it holds.
template <bool kKeys>
__device__ inline void store_gradient(const Heads& gradient, bool wide, Sums<kSlab>& sums, float factor,
                                      int width, const Assignment& mine, const Extent& extent,
                                      const WarpScores<kKeys>& scores) {
  const Side& side = kKeys ? extent.k : extent.q;
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    if (scores.row(r) >= side.rows) continue;
    const bool blank = scores.sees_nothing(r);
    store_row(gradient.at(mine.sequence, side.start + scores.row(r), mine.head), wide, sums, r, width,
              mine.slab, blank ? extent.fill : factor, blank);
  }
}
