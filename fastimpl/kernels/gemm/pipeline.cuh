// What the two Hopper kernels share: a persistent block whose warps each have one job.
// Defines: TILE_M, TILE_N, STAGES, SHARED_BYTES, and ANY_C for a C that TMA cannot write.
//
// - The scheduler finds the block's next tile, and writes a ticket with its place, addresses and bias.
// - Three loaders take turns to fill a ring of stages. A stage holds one step along K, 128 bytes deep, as TMA
//   boxes of 64 x 128 bytes. The ring runs on across tiles, so a tile's operands arrive during the last one's
//   epilogue.
// - One consumer warpgroup for each 64 rows of the tile multiplies them and writes them.
#pragma once

#include "ring.cuh"
#include "schedule.cuh"
#include "tma_epilogue.cuh"

constexpr int kLoaders = 3, kConsumerWarps = TILE_M / 16, kThreads = 32 * (1 + kLoaders + kConsumerWarps);
constexpr int kBoxBytes = 64 * 128, kStageBytes = (TILE_M + TILE_N) * 128;
constexpr int kTickets = 2;
constexpr int kProducerRegisters = 72, kConsumerRegisters = 216;
static_assert(kProducerRegisters + 2 * kConsumerRegisters == 3 * 168, "384 threads start with 168 each");
static_assert(STAGES >= kLoaders, "else a loader could be two rounds ahead, which a parity cannot tell");

using Stage = Turn<STAGES>;
using Sums = float[TILE_N / 2];

// A tile with at most 128 columns is multiplied as one that is 128 wide.
__device__ inline bool is_half_wide(int cols) { return TILE_N == 256 && cols <= 128; }

// Where an operand's first box lies in its tensor map, and which coordinate leads to the next.
struct Boxes {
  const TensorMap& map;
  int4 corner;
  bool k_major;

  __device__ void copy(unsigned to, int count, unsigned barrier) const {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      int4 box = corner;
      (k_major ? box.y : box.x) += 64 * i;
      copy_box(to + i * kBoxBytes, map, box, barrier);
    }
  }
};

// Asks L2 for the old values of C, a few rows in each of the tile's last steps. Adding to them then does not
// wait for DRAM, which is idle now and would have every SM's reads to serve at once.
__device__ inline void prefetch_old_values(const Output& out, int step, int steps) {
  const int window = min(steps, 16), turn = steps - 1 - step, lane = threadIdx.x % 32;
  const int col = lane % 16 * (out.type == kFloat32 ? 16 : 32), rows = out.rows;
  if (turn >= window || col >= out.cols) return;
  const long long stride = 2 * window * out.pitch;
  int row = turn + lane / 16 * window;
#pragma unroll 1
  for (const char* line = out.at(row, col); row < rows; row += 2 * window, line += stride)
    prefetch_to_l2(line);
}

// `Kernel` describes the kernel:
//   kStepK               values of K in a step
//   kNarrow              the 16-bit type of C that TMA writes
//   kCutsM, kCutsK       whether the groups can cut M, as in fprop and dgrad, and K, as in wgrad
//   kBiased, kScaled     whether there can be a bias, and whether finished sums are scaled
//   StageData            what else the loaders put in each stage
template <class Kernel>
class Pipeline {
 public:
  // The whole block calls this.
  __device__ Pipeline(const Problem& p, bool cuts_k) : p_(p), cuts_k_(cuts_k), warp_(uniform_warp()) {
    if (warp_ == 0) {
      control().full.init(1);
      control().empty.init(kConsumerWarps);
      control().placed.init(32);
      control().ready.init(32);
      control().done.init(32 * (kLoaders + kConsumerWarps));
      fence_for_async_proxy();
    }
    __syncthreads();
  }

  // `scales(tile)` gives the two factors of a kernel that is kScaled. `load(tile, b_group, k, stage)` waits
  // for the stage and fills it, from k values into the tile's K on. `multiply(sums, extent)` overwrites the
  // warpgroup's sums, and waits for and releases each step's stage.
  template <class Scales, class Load, class Multiply>
  __device__ void run(const TensorMap& c, Scales scales, Load load, Multiply multiply) {
    if (warp_ > kLoaders) {
      if (TILE_M == 128) take_registers<kConsumerRegisters>();
      return consume(c, multiply);
    }
    if (TILE_M == 128) give_up_registers<kProducerRegisters>();
    if (warp_ == 0) return schedule(scales);
    load_tiles(load);
  }

  __device__ typename Kernel::StageData& data(Stage stage) const { return control().data[stage.slot]; }
  __device__ void wait_until_empty(Stage stage) const { control().empty.wait_for_last_round(stage); }

  // Also publishes what the warp's lanes have written to the stage's data.
  __device__ void fill(Stage stage, const Tile& tile, const Boxes& a_boxes, const Boxes& b_boxes) const {
    const int a_count = TILE_M == 128 && tile.rows > 64 ? 2 : 1,
              b_count = is_half_wide(tile.cols) ? 2 : TILE_N / 64;
    const unsigned full = control().full.of(stage);
    __syncwarp();
    if (elect_one()) {
      barrier_arrive_expecting(full, (a_count + b_count) * kBoxBytes);
      a_boxes.copy(operands(stage), a_count, full);
      b_boxes.copy(b(stage), b_count, full);
    }
  }

  __device__ int consumer_warp() const { return warp_ - 1 - kLoaders; }
  __device__ unsigned a(Stage stage) const {
    return operands(stage) + (TILE_M == 128 ? consumer_warp() / 4 : 0) * kBoxBytes;
  }
  __device__ unsigned b(Stage stage) const { return operands(stage) + TILE_M * 128; }

  // A consumer's next stage, once it is full.
  __device__ Stage acquire() {
    const Stage stage = stage_;
    control().full.wait(stage);
    stage_.advance();
    return stage;
  }

  // Each consumer warp calls this once, when none of its lanes, and no wgmma of its, still needs the stage.
  __device__ void release(Stage stage) const { control().empty.arrive(stage); }

  // Sums a whole tile in the tensor cores. `product(a, b, i, accumulate)` is the i-th wgmma of a step's four.
  // They are always queued behind the previous step's, so the tensor cores do not drain.
  template <int kN, class Product>
  __device__ void chain(Sums& sums, int steps, Product product) {
    Stage previous;
    int step = 0;
    pin_registers<kN / 2>(sums);
#pragma unroll 1
    do {
      const Stage stage = acquire();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) product(a(stage), b(stage), i, step > 0 || i > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = stage;
    } while (++step < steps);
    wgmma_wait<0>();
    pin_registers<kN / 2>(sums);
    release(previous);
  }

 private:
  struct Control {
    Ticket<TILE_N> tickets[kTickets];
    typename Kernel::StageData data[STAGES];
    Signals<STAGES> full, empty;
    // A ticket is placed when the loaders' part is written, and ready when the consumers' part is too.
    Signals<kTickets> placed, ready, done;
  };

  // Shared memory holds the stages, then as many buffers for each consumer warp as fit, then the Control.
  static constexpr int kRingBytes = STAGES * kStageBytes;
  static constexpr int kBuffers =
      (SHARED_BYTES - kRingBytes - int(sizeof(Control))) / (kConsumerWarps * kBufferBytes);
  static_assert(kBuffers > 0 && Patch<32>::kBytes == kBufferBytes);

  __device__ static char* memory() {
    extern __shared__ __align__(1024) char shared[];  // The swizzle repeats every 1,024 bytes.
    return shared;
  }

  __device__ static unsigned operands(Stage stage) {
    return shared_address(memory()) + stage.slot * kStageBytes;
  }
  __device__ static char* buffers(int warp) { return memory() + kRingBytes + warp * kBuffers * kBufferBytes; }
  __device__ static Control& control() { return *reinterpret_cast<Control*>(buffers(kConsumerWarps)); }

  template <class Scales>
  __device__ void schedule(Scales scales) const {
    Schedule<TILE_M, TILE_N> tiles(p_, cuts_k_);
    const bool writes = threadIdx.x == 0;
    for (Turn<kTickets> turn;; turn.advance()) {
      Ticket<TILE_N>& ticket = control().tickets[turn.slot];
      Tile tile;
      const bool more = tiles.next(tile);
      control().done.wait_for_last_round(turn);
      if (!more) {
        if (writes) ticket.extent = {-1};
        control().placed.arrive_each(turn);        // No more tiles to load,
        return control().ready.arrive_each(turn);  // and none to multiply.
      }
      if (writes) ticket.place(p_, tile, Kernel::kStepK);
      control().placed.arrive_each(turn);
      __syncwarp();  // The other lanes read what the first has placed.

      // What follows waits for global memory, which the first loads need not.
      const float2 factors = scales(ticket.tile);
      if (Kernel::kBiased) ticket.fetch_bias();
      if (writes) ticket.complete(factors, p_.m);
      control().ready.arrive_each(turn);
    }
  }

  template <class Load>
  __device__ void load_tiles(Load load) const {
    int step = warp_ - 1;  // This loader's next one, counted from the tile's first.
    Stage stage{unsigned(step)};
    for (Turn<kTickets> turn;; turn.advance()) {
      const Ticket<TILE_N>& ticket = control().tickets[turn.slot];
      control().placed.wait(turn);
      const int steps = ticket.extent.steps;
      if (steps < 0) return;
#pragma unroll 1
      for (; step < steps; step += kLoaders, stage.advance(kLoaders)) {
        load(ticket.tile, ticket.b_group, step * Kernel::kStepK, stage);
        if (cuts_k_ && ticket.out.add) prefetch_old_values(ticket.out, step, steps);
      }
      step -= steps;
      control().done.arrive_each(turn);
    }
  }

  template <class Multiply>
  __device__ void consume(const TensorMap& c, Multiply multiply) {
    const int top = 16 * consumer_warp();
    const TmaEpilogue<TILE_N, kBuffers, Kernel::kNarrow> epilogue(c, shared_address(buffers(consumer_warp())),
                                                                  top);
    Sums sums = {};
    for (Turn<kTickets> turn;; turn.advance()) {
      const Ticket<TILE_N>& ticket = control().tickets[turn.slot];
      control().ready.wait(turn);
      const Extent extent = ticket.extent;
      if (extent.steps < 0) break;
      if (extent.steps == 0) {
        const float nothing = ticket.tile.poisoned ? __int_as_float(0x7fffffff) : 0.0f;
#pragma unroll
        for (float& sum : sums) sum = nothing;
      } else if (TILE_M == 64 || top / 64 * 64 < extent.rows) {
        multiply(sums, extent);
      } else {
#pragma unroll 1
        for (int step = 0; step < extent.steps; ++step) release(acquire());
      }
      if (top < extent.rows) {
        finish(sums, ticket, extent.kind);
        if constexpr (ANY_C) {
          Output out(p_, ticket.tile);
          out.biased = false;  // The sums have it already.
          const Patch<32> patch(buffers(consumer_warp()), 0);
          patch.template write<1, TILE_N / 32>(out, top, 0,
                                               [&](int i) { patch.put_fragments(sums + 16 * i); });
        } else {
          epilogue.template write<Kernel::kCutsM, Kernel::kCutsK>(sums, ticket, extent);
        }
      }
      control().done.arrive_each(turn);
    }
    if (!ANY_C) wait_for_stores<0>();  // The next block gets this shared memory.
  }

  // sum * scale + bias, with one rounding.
  __device__ static void finish(Sums& sums, const Ticket<TILE_N>& ticket, int kind) {
    if (Kernel::kScaled && kind & Extent::kScalesTwice) scale_by(sums, ticket.first_scale);
    const float scale = Kernel::kScaled ? ticket.scale : 1.0f;
    if (Kernel::kBiased && kind & Extent::kBiased) {
      float bias[TILE_N / 4];
#pragma unroll
      for (int i = 0; i < TILE_N / 2; ++i) {
        if (i % 8 == 0) ticket.bias.get(i, bias);
        sums[i] = __fmaf_rn(sums[i], scale, bias[i / 4 * 2 + i % 2]);
      }
    } else if (Kernel::kScaled) {
      scale_by(sums, scale);
    }
  }

  __device__ static void scale_by(Sums& sums, float scale) {
#pragma unroll
    for (float& sum : sums) sum = __fmul_rn(sum, scale);
  }

  const Problem& p_;
  const bool cuts_k_;
  const int warp_;
  Stage stage_;  // A consumer's next.
};
