// From dot products to scores, and from the probabilities' gradients back, for one warp's rows.
// With kKeys those rows are keys, and the columns are queries.
#pragma once
#include "attention/keep.cuh"
#include "attention/portable_tiles.cuh"

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

// exp(x - most). The difference comes first, so it is exact for the largest scores, however large they are.
__device__ inline float exp_below(float x, float most) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(__fsub_rn(x, most) * 1.4426950408889634f));
  return power;
}

// What to subtract from a row's scores. If all are -inf, any finite number makes their weights 0.
__device__ inline float finite(float most) { return most == minus_infinity() ? 0.f : most; }

__device__ inline float load_bias(const char* address, int dtype) {
  if (dtype == 0) return *reinterpret_cast<const float*>(address);
  return widen_16(*reinterpret_cast<const unsigned short*>(address), dtype == 2);
}

template <bool kKeys>
class WarpScores {
 public:
  __device__ WarpScores(const Problem& problem, const Extent& extent, int sequence, int first_row)
      : problem_(problem),
        extent_(extent),
        sequence_(sequence),
        first_row_(first_row),
        band_(band_of<kKeys>(problem, extent, first_row, kWarpRows)) {}

  __device__ int row(int r) const { return first_row_ + row_in_warp(r); }
  __device__ Range seen(int r) const { return problem_.visible<kKeys>(extent_, row(r)); }
  __device__ bool sees_nothing(int r) const { return seen(r).end <= seen(r).begin; }
  __device__ bool meets(int first_column) const { return band_.any.meets(first_column, kStep); }

  // Turns dot products into scores, which are -inf where hidden. `slopes` gets the cap's derivative.
  __device__ void score(Sums<kStep>& x, Sums<kStep>& slopes, int head, int first_column) const {
    const bool biased = kGeneral && problem_.bias.data;
    if (biased && problem_.bias_before_scale) add_bias(x, head, first_column);
    x.each([&](float& sum, int, int) { sum = __fmul_rn(sum, problem_.scale); });
    if (kGeneral && problem_.cap != 0) apply_cap(x, slopes);
    if (biased && !problem_.bias_before_scale) add_bias(x, head, first_column);
    if (kGeneral && problem_.slopes.data) add_alibi(x, head, first_column);
    if (kGeneral && problem_.mask.data) {
      each_seen(x, problem_.mask, head, first_column, [](float& score, const char* hidden) {
        if (*hidden) score = minus_infinity();
      });
    }
    if (!band_.all.covers(first_column, kStep)) {
      const Seen visible = seen_from(first_column);
      x.each([&](float& score, int r, int column) {
        if (!visible.of_row[r].has(column)) score = minus_infinity();
      });
    }
  }

  __device__ bool drops() const { return kGeneral && problem_.dropout.threshold; }

  // Calls visit(r, column, kept) as `Sums::each` does.
  template <class Visit>
  __device__ void each_draw(int head, int first_column, Visit visit) const {
    const Philox philox(problem_.dropout);
#pragma unroll
    for (int square = 0; square < kSlices * kStep / 16; ++square) {
      const int slice = square % kSlices, left = square / kSlices * 16;
      const unsigned kept = kept_of_square<kKeys>(philox, problem_.dropout.threshold, sequence_, head,
                                                  first_row_ + 16 * slice, first_column + left);
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(2 * slice + i / 2 % 2, left + 8 * (i / 4) + i % 2, kept >> i & 1);
    }
  }

  // Takes Q Kᵀ in `p` and dO Vᵀ in `ds`. Leaves in `p` the probabilities that dropout keeps, without its
  // scale, and in `ds` the scores' gradient; with `before_cap`, that of the cap's argument. `statistics(r,
  // column)` gives a query's finite log-sum-exp and its rowsum(dO * O).
  template <class Statistics>
  __device__ void differentiate(Sums<kStep>& p, Sums<kStep>& ds, int head, int first_column, bool before_cap,
                                Statistics statistics) const {
    Sums<kStep> slopes;
    score(p, slopes, head, first_column);
    p.each([&](float& x, int r, int column) { x = exp_below(x, statistics(r, column).x); });
    if (drops()) {
      each_draw(head, first_column, [&](int r, int column, bool kept) {
        const float dp = kept ? ds(r, column) * problem_.dropout.scale : 0.f;
        ds(r, column) = p(r, column) * (dp - statistics(r, column).y);
        if (!kept) p(r, column) = 0;
      });
    } else {
      ds.each([&](float& dp, int r, int column) { dp = p(r, column) * (dp - statistics(r, column).y); });
    }
    if (kGeneral && problem_.cap != 0 && before_cap) {
      ds.each([&](float& gradient, int r, int column) { gradient *= slopes(r, column); });
    }
  }

 private:
  struct Seen {
    Range of_row[kThreadRows];
  };

  // In the columns that `Sums::each` counts. Few tiles need it, so it is worked out anew and holds no
  // register.
  __device__ Seen seen_from(int first_column) const {
    const int left = first_column + column_in_warp(0);
    Seen visible;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) visible.of_row[r] = {seen(r).begin - left, seen(r).end - left};
    return visible;
  }

  // Calls visit(score, its element of `tensor`), but not for padding, whose element may not exist.
  template <class Visit>
  __device__ void each_seen(Sums<kStep>& x, const PerScore& tensor, int head, int first_column,
                            Visit visit) const {
    const long long down = kKeys ? tensor.key : tensor.query, across = kKeys ? tensor.query : tensor.key;
    const int left = first_column + column_in_warp(0);
    const char* const corner = tensor.at(sequence_, head, 0, 0) + row(0) * down + left * across;
    const Seen visible = seen_from(first_column);
    x.each([&](float& score, int r, int column) {
      if (visible.of_row[r].has(column)) visit(score, corner + 8 * r * down + column * across);
    });
  }

  __device__ void add_bias(Sums<kStep>& x, int head, int first_column) const {
    each_seen(x, problem_.bias, head, first_column, [&](float& score, const char* bias) {
      score = __fadd_rn(score, load_bias(bias, problem_.bias_dtype));
    });
  }

  __device__ void apply_cap(Sums<kStep>& x, Sums<kStep>& slopes) const {
    const float inverse = 1 / problem_.cap;
    x.each([&](float& score, int r, int column) {
      const float unit = tanhf(__fmul_rn(score, inverse));
      score = __fmul_rn(problem_.cap, unit);
      slopes(r, column) = fmaf(-unit, unit, 1.f);
    });
  }

  __device__ void add_alibi(Sums<kStep>& x, int head, int first_column) const {
    const float slope = *reinterpret_cast<const float*>(problem_.slopes.at(sequence_, head, 0, 0));
    x.each([&](float& score, int r, int column) {
      const int other = first_column + column_in_warp(column);
      const int diagonal = extent_.q.position(kKeys ? other : row(r)) + extent_.shift;
      score = fmaf(-slope, abs(diagonal - extent_.k.position(kKeys ? row(r) : other)), score);
    });
  }

  const Problem& problem_;
  const Extent& extent_;
  int sequence_, first_row_;
  Band band_;
};
