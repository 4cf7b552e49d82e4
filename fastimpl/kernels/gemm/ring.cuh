// A ring of slots in shared memory that some warps fill and others use, and a warp's place in it.
#pragma once

#include "ptx_sm80.cuh"
#include "ptx_sm90.cuh"

template <int kSlots>
struct Turn {
  unsigned slot = 0, parity = 0;

  __device__ void advance(unsigned slots = 1) {
    slot += slots;
    if (slot >= kSlots) slot -= kSlots, parity ^= 1;
  }
};

// One mbarrier for each slot, which completes once in each round.
template <int kSlots>
class Signals {
 public:
  __device__ void init(int arrivals) {
    if (threadIdx.x < kSlots) barrier_init(shared_address(barriers_ + threadIdx.x), arrivals);
  }

  __device__ unsigned of(Turn<kSlots> turn) { return shared_address(barriers_) + 8 * turn.slot; }
  __device__ void wait(Turn<kSlots> turn) { barrier_wait(of(turn), turn.parity); }

  // Returns at once in the first round.
  __device__ void wait_for_last_round(Turn<kSlots> turn) { barrier_wait(of(turn), turn.parity ^ 1); }

  // One arrival for the whole warp, after all that its lanes have done to shared memory.
  __device__ void arrive(Turn<kSlots> turn) {
    __syncwarp();
    if (elect_one()) barrier_arrive(of(turn));
  }

  // One arrival for each lane. compute-sanitizer can follow this, and takes the other for a race.
  __device__ void arrive_each(Turn<kSlots> turn) { barrier_arrive(of(turn)); }

 private:
  unsigned long long barriers_[kSlots];
};
