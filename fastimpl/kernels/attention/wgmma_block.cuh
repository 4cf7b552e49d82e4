// What the three Hopper kernels share: a persistent block with one producer warp, and one consumer warpgroup
// for each 64 rows of a tile. Defines: TILE_ROWS, STEP_ROWS, SHARED_BYTES.
//
// A block keeps a tile of queries (for dK and dV, of keys) and steps through the rows of the other side that
// they meet. The producer draws tiles from a counter, describes each in a ticket, and loads its operands. Its
// rings run on across tiles. No result depends on which block takes a tile.
#pragma once

#include "wgmma_tiles.cuh"

constexpr int kWarpgroups = TILE_ROWS / 64, kConsumerWarps = 4 * kWarpgroups,
              kThreads = 128 + 32 * kConsumerWarps;
constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32,
              kConsumerRegisters = kWarpgroups == 2 ? 232 : 160;
static_assert(kWarpgroups == 2 || kWarpgroups == 3);

// The order of the tiles, as in wgmma.py. A column is one head of one batch entry. Columns are taken a
// section at a time, so that what they read stays in L2, and within a section the tiles with most steps go
// first.
struct Order {
  int* drawn;  // Zero before the launch. Null if there is a block for each tile.
  int heads, columns, tiles_per_column, columns_per_section;
};

struct Ticket {
  Extent extent;
  int sequence, batch, head;
  int first;       // The tile's first row.
  Range other;     // The rows of the other side that the steps load.
  int steps;       // At least 1, even if the tile meets nothing. 0 ends the block's work.
  Range unmasked;  // The steps in which every real row meets every row of the other side.
};

__device__ inline Range uniform(Range range) { return {uniform(range.begin), uniform(range.end)}; }

// Slots that the producer fills and every consumer warp releases. Each warp has its own copy of this.
template <int kSlots>
class Ring {
 public:
  struct Barriers {
    Signals<kSlots> full, empty;
    __device__ void init() { full.init(1), empty.init(kConsumerWarps); }
  };

  __device__ explicit Ring(Barriers& barriers) : barriers_(barriers) {}

  // The producer waits for the next slot.
  __device__ int reserve() {
    barriers_.empty.wait_for_last_round(next_);
    return next_.slot;
  }

  // `load(barrier)` starts the copies of `bytes`. What the warp has written to the slot is published too.
  template <class Load>
  __device__ void fill(int bytes, Load load) {
    __syncwarp();
    if (elect_one()) {
      barrier_arrive_expecting(barriers_.full.of(next_), bytes);
      load(barriers_.full.of(next_));
    }
    next_.advance();
  }

  template <int kRows, int kWidth>
  __device__ void load(SharedTile<kRows, kWidth> tiles, Mapped tensor, Rows rows) {
    const int slot = reserve();
    fill(tiles.kBytes, [&](unsigned barrier) { tiles[slot].load(tensor, rows, barrier); });
  }

  // A consumer waits for the next slot.
  __device__ int acquire() {
    barriers_.full.wait(next_);
    held_ = next_;
    next_.advance();
    return held_.slot;
  }

  // Waits again for the slot that the warp holds, and so returns at once. ptxas would move a wait for wgmma
  // ahead of the arithmetic that is meant to overlap it, but it moves nothing across this loop.
  __device__ void hold_back() { barriers_.full.wait(held_); }

  __device__ void release(int slot) { arrive_as_warp(barriers_.empty.of({unsigned(slot), 0})); }

  // For a slot that TMA fills, and that the warp has read with ordinary loads.
  __device__ void release_after_reading(int slot) {
    fence_for_async_proxy();
    release(slot);
  }

 private:
  Barriers& barriers_;
  Turn<kSlots> next_, held_;
};

// A consumer may hold two, while the producer writes a third.
using TicketRing = Ring<3>;

struct Tickets {
  Ticket slots[3];
  TicketRing::Barriers barriers;
};

// The producer's source of tiles: of queries, or with kKeys of keys.
template <bool kKeys>
class Scheduler {
 public:
  __device__ Scheduler(const Problem& p, const Order& order, Tickets& tickets)
      : p_(p), order_(order), slots_(tickets.slots), ring_(tickets.barriers) {}

  // Publishes the block's next ticket. It stays as it is until the third call after this one.
  __device__ const Ticket& next() {
    Ticket& ticket = slots_[ring_.reserve()];
    while (!describe(draw(), ticket)) continue;
    ring_.fill(0, [](unsigned) {});
    return ticket;
  }

 private:
  __device__ int count() const { return order_.columns * order_.tiles_per_column; }

  __device__ int draw() {
    if (!started_) return started_ = true, blockIdx.x;
    if (!order_.drawn) return count();
    const int drawn = lane_index() == 0 ? atomicAdd(order_.drawn, 1) : 0;
    return gridDim.x + __shfl_sync(~0u, drawn, 0);
  }

  // False for a spare tile, which has no rows.
  __device__ bool describe(unsigned index, Ticket& ticket) const {
    if (index >= count()) {
      if (lane_index() == 0) ticket.steps = 0;
      return true;
    }
    const unsigned section_tiles = order_.columns_per_section * order_.tiles_per_column;
    const unsigned first_column = index / section_tiles * order_.columns_per_section;
    const unsigned columns = min(order_.columns_per_section, order_.columns - first_column);
    const unsigned rank = index % section_tiles / columns,
                   column = first_column + index % section_tiles % columns;
    const unsigned batch = column / order_.heads, head = column % order_.heads;
    // Under a causal mask, the last queries and the first keys have the most steps.
    const int place = kKeys ? rank : order_.tiles_per_column - 1 - rank;
    const Tile tile =
        p_.packed ? find_tile<kKeys>(p_, place, TILE_ROWS) : Tile{int(batch), place * TILE_ROWS};
    const Extent& extent = p_.extent(tile.sequence);
    if (tile.first >= (kKeys ? extent.k : extent.q).rows) return false;

    constexpr int kWords = sizeof(Extent) / sizeof(int);
    if (lane_index() < kWords)
      reinterpret_cast<int*>(&ticket.extent)[lane_index()] =
          reinterpret_cast<const int*>(&extent)[lane_index()];
    __syncwarp();
    if (lane_index() > 0) return true;
    ticket.sequence = tile.sequence, ticket.batch = batch, ticket.head = head, ticket.first = tile.first;
    plan_steps(ticket);
    return true;
  }

  // A row that meets nothing may hold NaN, like padding, so no step loads one. Otherwise steps begin where
  // dropout's squares do.
  __device__ void plan_steps(Ticket& ticket) const {
    const Band band = band_of<kKeys>(p_, ticket.extent, ticket.first, TILE_ROWS);
    if (band.any.end <= band.any.begin) {
      ticket.other = {0, 0}, ticket.steps = 1, ticket.unmasked = {0, 0};
      return;
    }
    const int first = max(band.any.begin / 16 * 16, p_.visible<kKeys>(ticket.extent, 0).begin);
    ticket.other = {first, band.any.end};
    ticket.steps = (band.any.end - first + STEP_ROWS - 1) / STEP_ROWS;
    ticket.unmasked = {(band.all.begin - first + STEP_ROWS - 1) / STEP_ROWS,
                       (band.all.end - first) / STEP_ROWS};
  }

  const Problem& p_;
  const Order& order_;
  Ticket* const slots_;
  TicketRing ring_;
  bool started_ = false;
};

// The real rows of a tile.
__device__ inline Rows tile_rows(const Side& side, const Ticket& ticket) {
  return {ticket.batch, ticket.head, side.start + ticket.first, side.start + side.length};
}

// Those that its steps load of one head of the other side.
__device__ inline Rows other_rows(const Side& side, const Ticket& ticket, int head) {
  return {ticket.batch, head, side.start + ticket.other.begin, side.start + ticket.other.end};
}

// The block's shared memory. The swizzle repeats every 1,024 bytes.
template <class Shared>
__device__ inline Shared& shared_memory() {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// Room for kSlots tiles.
template <int kRows, int kWidth, int kSlots = 1>
struct TileSlots {
  char bytes[kSlots * SharedTile<kRows, kWidth>::kBytes];

  __device__ SharedTile<kRows, kWidth> tiles() const { return {shared_address(bytes)}; }
  __device__ SharedTile<kRows, kWidth> operator[](int slot) const { return tiles()[slot]; }
};

// The whole block calls this. `consume` is given the index of its warp among the consumers.
template <class Shared, class Produce, class Consume>
__device__ inline void run_block(Shared& shared, Produce produce, Consume consume) {
  const int warp = uniform_warp();
  if (warp == 0) {
    shared.init();
    fence_for_async_proxy();
  }
  __syncthreads();
  if (warp < 4) {
    give_up_registers<kProducerRegisters>();
    if (warp == 0) produce();
  } else {
    take_registers<kConsumerRegisters>();
    consume(warp - 4);
    wait_for_stores<0>();
  }
}

// The consumer warpgroups take turns to start their products, so that one's run during the others'
// arithmetic.
class Turns {
 public:
  __device__ explicit Turns(int warp) : warpgroup_(warp / 4) {
    if (warpgroup_ == kWarpgroups - 1) pass();
  }

  __device__ void take() const { wait_for_warpgroup(1 + warpgroup_); }
  __device__ void pass() const { signal_warpgroup(warpgroup_ == kWarpgroups - 1 ? 1 : 2 + warpgroup_); }

  // Leaves no barrier half passed.
  __device__ void end() const {
    if (warpgroup_ == 0) take();
  }

 private:
  const int warpgroup_;
};
