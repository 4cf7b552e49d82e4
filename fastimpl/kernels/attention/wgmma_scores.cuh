// What the Hopper kernels do to one step's scores: the cap, the mask, dropout, and backward's probabilities.
// With kKeys a warp's rows are keys, and its columns are queries.
// Defines: EXTRAS, without which there is no cap and no dropout.
#pragma once

#include "attention/keep.cuh"
#include "wgmma_block.cuh"

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

// One fma gives the exponent of a weight, from its product and an offset. But the offset's rounding error
// lands in every exponent, and could even overflow it. So beyond this score the kernels subtract before they
// scale.
constexpr float kLargeScore = 128;

using Scores = Sums<STEP_ROWS>;

__device__ inline bool is_capped(const Problem& p) { return EXTRAS && p.cap != 0; }
__device__ inline float dropout_scale(const Problem& p) { return EXTRAS ? p.dropout.scale : 1; }

// A score is this times what `cap_and_hide` leaves.
__device__ inline float score_scale(const Problem& p) { return is_capped(p) ? p.cap : p.scale; }

// The cap's derivative, from what `cap_and_hide` leaves. It is finite for a hidden score too.
__device__ inline float cap_slope(const Problem& p, float capped) {
  return is_capped(p) ? fmaxf(fmaf(-capped, capped, 1), 0) : 1;
}

// A bit for each of a lane's columns, set for those that lie less than `distance` after its first.
__device__ inline auto columns_before(int distance) {
  const unsigned inside = min(max(distance, 0), STEP_ROWS), count = inside / 8 * 2 + min(inside % 8, 2);
  const unsigned long long bits = (1ull << count) - 1;
  if constexpr (STEP_ROWS <= 128)
    return unsigned(bits);
  else
    return bits;
}

template <bool kKeys>
__device__ inline void hide(Scores& scores, const Problem& p, const Ticket& ticket, int warp, int step) {
  const int column = ticket.other.begin + step * STEP_ROWS + lane_column();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = ticket.first + 16 * warp + lane_row(half);
    const Range met = kKeys ? p.queries_of(ticket.extent, row) : p.keys_of(ticket.extent, row);
    const auto shown = columns_before(met.end - column) & ~columns_before(met.begin - column);
#pragma unroll
    for (int j = 0; j < STEP_ROWS / 4; ++j) {
      if (!(shown >> j & 1)) scores[j / 2 * 4 + 2 * half + j % 2] = -kInfinity;
    }
  }
}

// Under a cap, a product becomes the tanh. Where the mask hides it, it becomes -inf.
template <bool kKeys>
__device__ inline void cap_and_hide(Scores& scores, const Problem& p, const Ticket& ticket, Range unmasked,
                                    int warp, int step) {
  if (is_capped(p)) {
    const float factor = p.scale * (1 / p.cap);
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) scores[i] = tanhf(scores[i] * factor);
  }
  if (!unmasked.has(step)) hide<kKeys>(scores, p, ticket, warp, step);
}

// Which of a lane's scores dropout keeps in one step. `head` is the queries'.
template <bool kKeys>
class Kept {
 public:
  __device__ Kept(const Problem& p, const Ticket& ticket, int head, int warp, int step) {
    static_assert(!EXTRAS || Scores::kCount <= 64);
    if (!EXTRAS || !p.dropout.threshold) return;
    const Philox philox(p.dropout);
    const int row = ticket.first + 16 * warp, column = ticket.other.begin + step * STEP_ROWS;
    const auto draw = [&](int first_column) {
      return kept_of_square<kKeys>(philox, p.dropout.threshold, ticket.sequence, head, row, first_column);
    };
#pragma unroll 2
    for (int square = STEP_ROWS / 16 - 1; square >= 0; --square)
      bits_ = bits_ << 8 | draw(column + 16 * square);
    if (uniform(column) % 16 == 0) return;

    // A draw serves a column in the left half of an aligned square, and the one 8 further on. So where a
    // lane's column is in a right half, its bits are those of the draws 8 columns earlier, moved by half a
    // square.
    unsigned long long moved = 0;
#pragma unroll 1
    for (int square = STEP_ROWS / 16; square >= 0; --square) {
      const unsigned bits = draw(column + 16 * square - 8);
      moved = square > 0 ? moved << 8 | bits : moved << 4 | bits >> 4;
    }
    constexpr unsigned long long kEven = 0x5555555555555555;
    const int own = column + lane_column();
    const unsigned long long in_right_half = (own & 8 ? kEven : 0) | ((own + 1) & 8 ? ~kEven : 0);
    bits_ = (bits_ & ~in_right_half) | (moved & in_right_half);
  }

  // Zeroes the others.
  __device__ void apply(Scores& values) const {
#pragma unroll
    for (int i = 0; i < values.kCount; ++i) {
      if (EXTRAS && !(bits_ >> i & 1)) values[i] = 0;
    }
  }

 private:
  unsigned long long bits_ = ~0ull;
};

// Whether a warp must subtract before it scales, given one log-sum-exp of each lane.
__device__ inline bool any_large(float lse) {
  return EXTRAS || __any_sync(~0u, fabsf(lse) > kLargeScore && lse != -kInfinity);
}

// A query's offset for `probabilities`. It makes them 0 if the query has seen nothing.
__device__ inline float offset_of(float lse, bool large) {
  return lse == -kInfinity ? lse : large ? -lse : -lse * kLog2E;
}

// `offset(i)` is that of score i's query.
template <class Offset>
__device__ inline Scores probabilities(const Scores& scores, const Problem& p, bool large, Offset offset) {
  const float scale = score_scale(p);
  Scores result;
  if (EXTRAS || large) {
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i)
      result[i] = fast_exp2((__fmul_rn(scores[i], scale) + offset(i)) * kLog2E);
  } else {
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) result[i] = fast_exp2(fmaf(scores[i], scale * kLog2E, offset(i)));
  }
  return result;
}
