// Attention's forward for sm_90a: O = softmax(scale Q K^T) V, and each row's log-sum-exp.
// Defines: WIDTH and V_WIDTH, STAGES, RESIDENT_IN_REGISTERS, and those of the headers.
//
// Tile: TILE_ROWS queries, which meet STEP_ROWS keys at a step. A warpgroup starts one step's Q K^T together
// with the last step's P V, and works on the new scores while the second runs. That goes on across tiles.
// Order of summation: by rising key. P is rounded to 16 bits for its product; its row sums are not.
#include "wgmma_results.cuh"
#include "wgmma_scores.cuh"

// A second slot lets the next tile's queries arrive in time, where there is room for it.
constexpr int kQuerySlots = WIDTH <= 128 ? 2 : 1;

struct Shared {
  TileSlots<TILE_ROWS, WIDTH, kQuerySlots> q;
  TileSlots<STEP_ROWS, WIDTH, STAGES> k;
  TileSlots<STEP_ROWS, V_WIDTH, STAGES> v;
  Staging staging;
  Ring<kQuerySlots>::Barriers q_barriers;
  Ring<STAGES>::Barriers k_barriers, v_barriers;
  Tickets tickets;

  __device__ void init() { q_barriers.init(), k_barriers.init(), v_barriers.init(), tickets.barriers.init(); }
};

// The online softmax of a lane's two rows. Scores are unscaled, and `scale` takes them to powers of 2.
struct Softmax {
  float most[2] = {-kInfinity, -kInfinity};
  float total[2] = {};  // Of this lane's columns.
  float shrink[2];      // What the last step has done to the earlier ones' weights.

  // Turns scores into weights.
  __device__ void step(Scores& scores, float scale) {
    float top[2] = {most[0], most[1]};
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) top[half_of(i)] = fmaxf(top[half_of(i)], scores[i]);
    float offset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = fmaxf(top[half], __shfl_xor_sync(~0u, top[half], 1));
      top[half] = fmaxf(top[half], __shfl_xor_sync(~0u, top[half], 2));
      const float before = most[half];
      most[half] = top[half];
      if (top[half] == -kInfinity) top[half] = 0;
      shrink[half] = fast_exp2((before - top[half]) * scale);
      offset[half] = -top[half] * scale;
    }
    if (__any_sync(~0u, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargeScore * kLog2E)) {
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) scores[i] -= top[half_of(i)];
      offset[0] = offset[1] = 0;
    }
    total[0] *= shrink[0], total[1] *= shrink[1];
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, offset[half_of(i)]));
      total[half_of(i)] += scores[i];
    }
  }

  __device__ void rescale(Sums<V_WIDTH>& out) const {
#pragma unroll
    for (int i = 0; i < out.kCount; ++i) out[i] *= shrink[half_of(i)];
  }
};

__device__ inline void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Problem& p,
                               const Order& order, Shared& shared) {
  Scheduler<false> scheduler(p, order, shared.tickets);
  Ring<kQuerySlots> q_ring(shared.q_barriers);
  Ring<STAGES> k_ring(shared.k_barriers), v_ring(shared.v_barriers);
  Rows values = {-1, 0, 0, 0};  // They are needed a step after their keys.
  while (true) {
    const Ticket& ticket = scheduler.next();
    if (!ticket.steps) break;
    q_ring.load(shared.q.tiles(), {q, p.q}, tile_rows(ticket.extent.q, ticket));
    Rows keys = other_rows(ticket.extent.k, ticket, ticket.head / p.group);
#pragma unroll 1
    for (int left = ticket.steps; left > 0; --left, keys.first += STEP_ROWS) {
      k_ring.load(shared.k.tiles(), {k, p.k}, keys);
      if (values.batch >= 0) v_ring.load(shared.v.tiles(), {v, p.v}, values);
      values = keys;
    }
  }
  if (values.batch >= 0) v_ring.load(shared.v.tiles(), {v, p.v}, values);
}

class Consumer {
 public:
  __device__ Consumer(const Result& out, float* lse, const Problem& p, Shared& shared, int warp)
      : result_(out), lse_(lse), p_(p), shared_(shared), warp_(warp), turns_(warp) {}

  __device__ void run() {
    if (!begin_tile()) return turns_.end();
    turns_.take();
    start_scores();
    turns_.pass();
    weigh<0>(0);
    weights_.round(scores_);
    out_.clear();
    while (true) {
#pragma unroll 1
      for (int step = 1; step < steps_; ++step) {
        overlap(step);
        softmax_.rescale(out_);
      }
      const int last_ticket = ticket_slot_;
      const Softmax last_softmax = softmax_;
      const bool more = begin_tile();
      if (more) {
        overlap(0);
      } else {
        finish_values(start_values());
      }
      write(shared_.tickets.slots[last_ticket], last_softmax);
      tickets_.release(last_ticket);
      if (!more) return turns_.end();
      out_.clear();
    }
  }

 private:
  __device__ const Ticket& ticket() const { return shared_.tickets.slots[ticket_slot_]; }

  __device__ bool begin_tile() {
    ticket_slot_ = tickets_.acquire();
    steps_ = uniform(ticket().steps);
    if (!steps_) return false;
    unmasked_ = uniform(ticket().unmasked);
    softmax_ = {};
    q_slot_ = q_ring_.acquire();
    q_.take(shared_.q[q_slot_], warp_);
    if (RESIDENT_IN_REGISTERS) q_ring_.release_after_reading(q_slot_);
    return true;
  }

  // This step's scores and weights, beside the last step's product with V.
  __device__ void overlap(int step) {
    turns_.take();
    start_scores();
    const int v_slot = start_values();
    turns_.pass();
    weigh<1>(step);
    v_ring_.hold_back();
    finish_values(v_slot);
    scores_.pin();
    weights_.round(scores_);
  }

  __device__ void start_scores() {
    k_slot_ = k_ring_.acquire();
    start_transposed_product(scores_, q_, shared_.k[k_slot_]);
  }

  template <int kPending>
  __device__ void weigh(int step) {
    const Kept<false> kept(p_, ticket(), ticket().head, warp_, step);
    finish<kPending>(scores_);
    k_ring_.release(k_slot_);
    if (!RESIDENT_IN_REGISTERS && step == steps_ - 1) q_ring_.release(q_slot_);
    cap_and_hide<false>(scores_, p_, ticket(), unmasked_, warp_, step);
    softmax_.step(scores_, score_scale(p_) * kLog2E);
    kept.apply(scores_);
    scores_.pin();
  }

  __device__ int start_values() {
    const int slot = v_ring_.acquire();
    start_adding_product(out_, weights_, shared_.v[slot]);
    return slot;
  }

  __device__ void finish_values(int slot) {
    finish<0>(out_);
    v_ring_.release(slot);
  }

  __device__ void write(const Ticket& ticket, const Softmax& softmax) {
    const Side& side = ticket.extent.q;
    RowFactor factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = softmax.total[half];
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const bool saw_keys = total != 0;
      float most = __fmul_rn(softmax.most[half], score_scale(p_)), share = 1;
      if (p_.sinks) {
        const float sink = p_.sinks[ticket.head], top = fmaxf(most, sink);
        share = fast_exp2((most - top) * kLog2E);
        if (top != -kInfinity) total = fmaf(total, share, fast_exp2((sink - top) * kLog2E));
        most = top;
      }
      float lse = most + logf(total);
      factors[half] = {saw_keys ? __fdividef(share, total) * dropout_scale(p_) : 0, saw_keys};
      const int row = ticket.first + 16 * warp_ + lane_row(half);
      if (row >= side.length)
        factors[half] = {ticket.extent.fill, false}, lse = ticket.extent.fill - kInfinity;
      if (row < side.rows && lane_column() == 0)
        lse_[p_.statistic(ticket.sequence, ticket.head, side.start + row)] = lse;
    }
    shared_.staging.write(result_, out_, factors, ticket, side, warp_);
  }

  const Result& result_;
  float* const lse_;
  const Problem& p_;
  Shared& shared_;
  const int warp_;
  const Turns turns_;
  TicketRing tickets_{shared_.tickets.barriers};
  Ring<kQuerySlots> q_ring_{shared_.q_barriers};
  Ring<STAGES> k_ring_{shared_.k_barriers}, v_ring_{shared_.v_barriers};
  int ticket_slot_, q_slot_, k_slot_, steps_;
  Range unmasked_;
  Resident<RESIDENT_IN_REGISTERS, TILE_ROWS, WIDTH> q_;
  Scores scores_;
  Fragments<STEP_ROWS> weights_;
  Sums<V_WIDTH> out_;
  Softmax softmax_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_forward_wgmma(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                            const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out,
                            const __grid_constant__ Heads out_heads, float* lse,
                            const __grid_constant__ Problem p, const __grid_constant__ Order order) {
  Shared& shared = shared_memory<Shared>();
  run_block(
      shared, [&] { produce(q, k, v, p, order, shared); },
      [&](int warp) { Consumer({out, out_heads, p.v_width}, lse, p, shared, warp).run(); });
}
