// The queries' gradient for sm_90a: dQ = scale dS K, with dS = P * (dO V^T - delta).
// Defines: WIDTH and V_WIDTH, STAGES, RESIDENT_IN_REGISTERS, and those of the headers.
//
// Tile: TILE_ROWS queries, which meet STEP_ROWS keys at a step. P is recomputed while dO V^T runs.
// Order of summation: by rising key, in one block. dS is rounded to 16 bits for its product.
#include "wgmma_results.cuh"
#include "wgmma_scores.cuh"

struct Shared {
  TileSlots<TILE_ROWS, WIDTH> q;
  TileSlots<TILE_ROWS, V_WIDTH> dout;
  TileSlots<STEP_ROWS, WIDTH, STAGES> k;
  TileSlots<STEP_ROWS, V_WIDTH, STAGES> v;
  Staging staging;
  Ring<1>::Barriers resident_barriers;
  Ring<STAGES>::Barriers k_barriers, v_barriers;
  Tickets tickets;

  __device__ void init() {
    resident_barriers.init(), k_barriers.init(), v_barriers.init(), tickets.barriers.init();
  }
};

struct Maps {
  Mapped q, k, v, dout;
};

__device__ inline void produce(const Maps& maps, const Problem& p, const Order& order, Shared& shared) {
  Scheduler<false> scheduler(p, order, shared.tickets);
  Ring<1> resident(shared.resident_barriers);
  Ring<STAGES> k_ring(shared.k_barriers), v_ring(shared.v_barriers);
  while (true) {
    const Ticket& ticket = scheduler.next();
    if (!ticket.steps) return;
    // The last tile needs its operands to the end, so this one's wait in L2 and follow its first step's.
    if (elect_one()) {
      const Rows queries = tile_rows(ticket.extent.q, ticket);
      shared.q[0].prefetch(maps.q, queries), shared.dout[0].prefetch(maps.dout, queries);
    }
    Rows keys = other_rows(ticket.extent.k, ticket, ticket.head / p.group);
#pragma unroll 1
    for (int step = 0; step < ticket.steps; ++step, keys.first += STEP_ROWS) {
      k_ring.load(shared.k.tiles(), maps.k, keys);
      v_ring.load(shared.v.tiles(), maps.v, keys);
      if (step > 0) continue;
      resident.reserve();
      resident.fill(sizeof shared.q + sizeof shared.dout, [&](unsigned barrier) {
        const Rows queries = tile_rows(ticket.extent.q, ticket);
        shared.q[0].load(maps.q, queries, barrier);
        shared.dout[0].load(maps.dout, queries, barrier);
      });
    }
  }
}

__device__ inline void consume(const Result& result, const float* lse, const float* delta, const Problem& p,
                               Shared& shared, int warp) {
  TicketRing tickets(shared.tickets.barriers);
  Ring<1> resident(shared.resident_barriers);
  Ring<STAGES> k_ring(shared.k_barriers), v_ring(shared.v_barriers);
  const Turns turns(warp);
  while (true) {
    const int ticket_slot = tickets.acquire();
    const Ticket& ticket = shared.tickets.slots[ticket_slot];
    const Side& side = ticket.extent.q;
    const int steps = uniform(ticket.steps);
    if (!steps) return turns.end();
    const Range unmasked = uniform(ticket.unmasked);

    float lses[2], deltas[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = ticket.first + 16 * warp + lane_row(half);
      const long long at = p.statistic(ticket.sequence, ticket.head, side.start + row);
      lses[half] = row < side.length ? lse[at] : -kInfinity;
      deltas[half] = row < side.length ? delta[at] : 0;
    }
    const bool large = any_large(lses[0]) || any_large(lses[1]);
    const float offsets[2] = {offset_of(lses[0], large), offset_of(lses[1], large)};
    Resident<RESIDENT_IN_REGISTERS, TILE_ROWS, WIDTH> q;
    Resident<RESIDENT_IN_REGISTERS, TILE_ROWS, V_WIDTH> dout;
    resident.acquire();
    q.take(shared.q[0], warp), dout.take(shared.dout[0], warp);
    if (RESIDENT_IN_REGISTERS) resident.release_after_reading(0);

    Sums<WIDTH> dq;
    dq.clear();
    Fragments<STEP_ROWS> dscores;
    int k_slot;
    // Leaves dS in `dscores`. Before the first step there is no product to finish.
    const auto differentiate = [&](int step, bool first) {
      Scores scores, dweights;
      const int last_k_slot = k_slot;
      turns.take();
      if (!first) start_adding_product(dq, dscores, shared.k[last_k_slot]);
      k_slot = k_ring.acquire();
      start_transposed_product(scores, q, shared.k[k_slot]);
      if (!first) finish<1>(dq), k_ring.release(last_k_slot);
      const int v_slot = v_ring.acquire();
      start_transposed_product(dweights, dout, shared.v[v_slot]);
      turns.pass();
      const Kept<false> kept(p, ticket, ticket.head, warp, step);
      finish<1>(scores);
      cap_and_hide<false>(scores, p, ticket, unmasked, warp, step);
      Scores slopes = probabilities(scores, p, large, [&](int i) { return offsets[half_of(i)]; });
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) slopes[i] *= cap_slope(p, scores[i]);
      slopes.pin();
      finish<0>(dweights);
      v_ring.release(v_slot);
      if (!RESIDENT_IN_REGISTERS && step == steps - 1) resident.release(0);
      kept.apply(dweights);
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i)
        slopes[i] *= dweights[i] * dropout_scale(p) - deltas[half_of(i)];
      dscores.round(slopes);
    };
    differentiate(0, true);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) differentiate(step, false);
    start_adding_product(dq, dscores, shared.k[k_slot]);
    finish<0>(dq);
    k_ring.release(k_slot);

    RowFactor factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool live = meets_any<false>(p, ticket, warp, half);
      factors[half] = {live ? p.scale : ticket.extent.fill, live};
    }
    shared.staging.write(result, dq, factors, ticket, side, warp);
    tickets.release(ticket_slot);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_dq_wgmma(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap dout,
                       const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                       const __grid_constant__ TensorMap dq, const __grid_constant__ Heads dq_heads,
                       const __grid_constant__ Heads dout_heads, const float* lse, const float* delta,
                       const __grid_constant__ Problem p, const __grid_constant__ Order order) {
  Shared& shared = shared_memory<Shared>();
  run_block(
      shared, [&] { produce({{q, p.q}, {k, p.k}, {v, p.v}, {dout, dout_heads}}, p, order, shared); },
      [&](int warp) { consume({dq, dq_heads, p.width}, lse, delta, p, shared, warp); });
}
