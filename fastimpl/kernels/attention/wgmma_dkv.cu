// The keys' and values' gradients for sm_90a: dV = P^T dO and dK = scale dS^T Q, with dS as in wgmma_dq.cu.
// Defines: WIDTH, V_WIDTH, STAGES, RESIDENT_IN_REGISTERS, and those of the headers. GRADIENTS is 1 for dK
// alone, 2 for dV alone, and 3 for both.
//
// Tile: TILE_ROWS keys, which meet STEP_ROWS queries at a step. Scores are formed transposed, so that P^T and
// dS^T are left operands in registers.
// Order of summation: by rising query head of the group, then by rising query, in one block. P and dS are
// rounded to 16 bits for their products.
#include "wgmma_results.cuh"
#include "wgmma_scores.cuh"

// At the greatest widths, the registers hold only one of the gradients. Each then has a launch.
constexpr bool kDk = GRADIENTS & 1, kDv = GRADIENTS & 2;

// Of a step's queries.
struct alignas(16) Statistics {
  float offsets[STEP_ROWS], deltas[STEP_ROWS];
  int large;
};

struct Shared {
  TileSlots<TILE_ROWS, WIDTH> k;
  TileSlots<TILE_ROWS, V_WIDTH> v;
  TileSlots<STEP_ROWS, WIDTH, STAGES> q;
  TileSlots<STEP_ROWS, V_WIDTH, STAGES> dout;
  Staging staging;
  Statistics statistics[STAGES];
  Ring<1>::Barriers resident_barriers;
  Ring<STAGES>::Barriers step_barriers;
  Tickets tickets;

  __device__ void init() { resident_barriers.init(), step_barriers.init(), tickets.barriers.init(); }
};

struct Maps {
  Mapped q, k, v, dout;
};

// `lse` and `delta` start at the head's first token.
__device__ inline void load_step(const Maps& maps, const float* lse, const float* delta, Rows queries,
                                 Shared& shared, Ring<STAGES>& ring) {
  constexpr int kPerLane = (STEP_ROWS + 31) / 32;
  float lses[kPerLane], deltas[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int token = queries.first + 32 * i + lane_index();
    lses[i] = token < queries.end ? lse[token] : -kInfinity;
    deltas[i] = token < queries.end ? delta[token] : 0;
  }
  bool large = false;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) large |= any_large(lses[i]);
  const int slot = ring.reserve();
  if (lane_index() == 0) shared.statistics[slot].large = large;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int row = 32 * i + lane_index();
    if (row >= STEP_ROWS) break;
    shared.statistics[slot].offsets[row] = offset_of(lses[i], large);
    shared.statistics[slot].deltas[row] = deltas[i];
  }
  ring.fill((sizeof shared.q + sizeof shared.dout) / STAGES, [&](unsigned barrier) {
    shared.q[slot].load(maps.q, queries, barrier);
    shared.dout[slot].load(maps.dout, queries, barrier);
  });
}

__device__ inline void produce(const Maps& maps, const float* lse, const float* delta, const Problem& p,
                               const Order& order, Shared& shared) {
  Scheduler<true> scheduler(p, order, shared.tickets);
  Ring<1> resident(shared.resident_barriers);
  Ring<STAGES> ring(shared.step_barriers);
  while (true) {
    const Ticket& ticket = scheduler.next();
    if (!ticket.steps) return;
    // The last tile needs its operands to the end, so this one's wait in L2 and follow its first step's.
    if (elect_one()) {
      const Rows keys = tile_rows(ticket.extent.k, ticket);
      shared.k[0].prefetch(maps.k, keys), shared.v[0].prefetch(maps.v, keys);
    }
#pragma unroll 1
    for (int member = 0; member < p.group; ++member) {
#pragma unroll 1
      for (int step = 0; step < ticket.steps; ++step) {
        Rows queries = other_rows(ticket.extent.q, ticket, ticket.head * p.group + member);
        queries.first += step * STEP_ROWS;
        const long long at = p.statistic(ticket.sequence, queries.head, 0);
        load_step(maps, lse + at, delta + at, queries, shared, ring);
        if (member > 0 || step > 0) continue;
        resident.reserve();
        resident.fill(sizeof shared.k + sizeof shared.v, [&](unsigned barrier) {
          const Rows keys = tile_rows(ticket.extent.k, ticket);
          shared.k[0].load(maps.k, keys, barrier);
          shared.v[0].load(maps.v, keys, barrier);
        });
      }
    }
  }
}

// The value for score i. Two neighbours share a load.
__device__ inline float of_column(const float* values, int i) {
  const float2 pair = *reinterpret_cast<const float2*>(values + lane_column() + column_of(i / 2 * 2));
  return i % 2 ? pair.y : pair.x;
}

__device__ inline void consume(const Result& dk_result, const Result& dv_result, const Problem& p,
                               Shared& shared, int warp) {
  TicketRing tickets(shared.tickets.barriers);
  Ring<1> resident(shared.resident_barriers);
  Ring<STAGES> ring(shared.step_barriers);
  const Turns turns(warp);
  while (true) {
    const int ticket_slot = tickets.acquire();
    const Ticket& ticket = shared.tickets.slots[ticket_slot];
    const int steps = uniform(ticket.steps);
    if (!steps) return turns.end();
    const Range unmasked = uniform(ticket.unmasked);

    Resident<RESIDENT_IN_REGISTERS, TILE_ROWS, WIDTH> k;
    Resident<RESIDENT_IN_REGISTERS, TILE_ROWS, V_WIDTH> v;
    resident.acquire();
    k.take(shared.k[0], warp), v.take(shared.v[0], warp);
    if (RESIDENT_IN_REGISTERS) resident.release_after_reading(0);

    Sums<WIDTH> dk;
    Sums<V_WIDTH> dv;
    dk.clear(), dv.clear();
    Fragments<STEP_ROWS> weights, dscores;
    int slot;
    const auto start_gradients = [&](int slot) {
      if (kDv) start_adding_product(dv, weights, shared.dout[slot]);
      if (kDk) start_adding_product(dk, dscores, shared.q[slot]);
    };
    const auto release = [&](int slot) {
      if (kDv) dv.pin();
      if (kDk) dk.pin();
      ring.release(slot);
    };
    // Leaves P and dS in `weights` and `dscores`. Before the first step there are no products to finish.
    const auto differentiate = [&](int member, int step, bool first, bool last) {
      Scores scores, dweights;
      const int last_slot = slot;
      turns.take();
      if (!first) start_gradients(last_slot);
      slot = ring.acquire();
      start_transposed_product(scores, k, shared.q[slot]);
      if (!first) wgmma_wait<1>(), release(last_slot);
      if (kDk) start_transposed_product(dweights, v, shared.dout[slot]);
      turns.pass();
      const Statistics& statistics = shared.statistics[slot];
      const bool large = uniform(statistics.large);
      const Kept<true> kept(p, ticket, ticket.head * p.group + member, warp, step);
      finish<kDk>(scores);
      cap_and_hide<true>(scores, p, ticket, unmasked, warp, step);
      // P, then the derivative of P by a product, and in the end dS.
      Scores slopes =
          probabilities(scores, p, large, [&](int i) { return of_column(statistics.offsets, i); });
      Scores kept_weights = slopes;
      kept.apply(kept_weights);
      if (EXTRAS) weights.round(kept_weights);  // They differ from `slopes`, and both would not fit.
      if (kDk) {
#pragma unroll
        for (int i = 0; i < scores.kCount; ++i) slopes[i] *= cap_slope(p, scores[i]);
        finish<0>(dweights);
        kept.apply(dweights);
#pragma unroll
        for (int i = 0; i < scores.kCount; ++i)
          slopes[i] *= dweights[i] * dropout_scale(p) - of_column(statistics.deltas, i);
        dscores.round(slopes);
      }
      if (!EXTRAS) weights.round(kept_weights);
      if (!RESIDENT_IN_REGISTERS && last) resident.release(0);
    };
    int left = steps * p.group - 1;
    differentiate(0, 0, true, left == 0);
#pragma unroll 1
    for (int member = 0, step = 0; left > 0; --left) {
      if (++step == steps) step = 0, ++member;
      differentiate(member, step, false, left == 1);
    }
    start_gradients(slot);
    wgmma_wait<0>(), release(slot);

    const Side& side = ticket.extent.k;
    RowFactor dk_factors[2], dv_factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool live = meets_any<true>(p, ticket, warp, half);
      dk_factors[half] = {live ? p.scale : ticket.extent.fill, live};
      dv_factors[half] = {live ? dropout_scale(p) : ticket.extent.fill, live};
    }
    if (kDv) shared.staging.write(dv_result, dv, dv_factors, ticket, side, warp);
    if (kDk) shared.staging.write(dk_result, dk, dk_factors, ticket, side, warp);
    tickets.release(ticket_slot);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_dkv_wgmma(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap dout,
                        const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                        const __grid_constant__ TensorMap dk, const __grid_constant__ Heads dk_heads,
                        const __grid_constant__ TensorMap dv, const __grid_constant__ Heads dv_heads,
                        const __grid_constant__ Heads dout_heads, const float* lse, const float* delta,
                        const __grid_constant__ Problem p, const __grid_constant__ Order order) {
  Shared& shared = shared_memory<Shared>();
  run_block(
      shared,
      [&] { produce({{q, p.q}, {k, p.k}, {v, p.v}, {dout, dout_heads}}, lse, delta, p, order, shared); },
      [&](int warp) { consume({dk, dk_heads, p.width}, {dv, dv_heads, p.v_width}, p, shared, warp); });
}
