// Moves rows between tokens and permuted rows, along a map of row_map.cu. A block serves one token, so each
// row is read once and written once.
//
// Sums are fp32, in the order of the slots, and rounded once. A row that is only moved keeps its bits.
// A map that was marked bad, or that needs more rows than there are, gives NaN. Any alignment works.
#include "turns.cuh"

constexpr int kMostThreads = 256, kBlocksPerSm = 4, kPacksPerTurn = 4;
constexpr unsigned kNanBits = ~0u;  // NaN in every floating-point type.

struct RowMap {
  const int* entries;
  int tokens, slots;
  int rows;     // Of the permuted tensor.
  int width;    // Of a row, in elements.
  int aligned;  // All rows are whole, aligned packs.
};

// One value for each slot of each token, and one for each permuted row: probabilities, or their gradients.
// Those that a kernel writes are contiguous.
struct Carried {
  char *by_slot, *by_row;
  long long token_stride, slot_stride, row_stride;  // In bytes.
  long long itemsize;

  __device__ char* of_slot(int slot) const {
    return by_slot + blockIdx.x * token_stride + slot * slot_stride;
  }
  __device__ char* of_row(long long row) const { return by_row + row * row_stride; }

  // Copies one value. With no source, every word of it becomes `filler`.
  __device__ void copy(char* to, const char* from, unsigned filler = 0) const {
#pragma unroll 1
    for (int byte = 0; byte < itemsize; byte += 2) {
      *reinterpret_cast<unsigned short*>(to + byte) =
          from ? *reinterpret_cast<const unsigned short*>(from + byte) : filler;
    }
  }
};

// The merging probabilities, [tokens, slots]. If they are null, each is 1.
struct Weights {
  const void* data;
  long long token_stride, slot_stride;
  Dtype dtype;

  __device__ float of_slot(int slot) const {
    const long long index = blockIdx.x * token_stride + slot * slot_stride;
    if (!data) return 1;
    if (dtype == kFp32) return static_cast<const float*>(data)[index];
    const unsigned short bits = static_cast<const unsigned short*>(data)[index];
    return dtype == kBf16 ? widen(Bf16{bits}) : widen(Fp16{bits});
  }
};

// The rows of this block's token, in the order of its slots, in shared memory.
class Routes {
 public:
  // The whole block calls it.
  __device__ Routes(const RowMap& map, const Weights* weights) : capacity_(map.slots) {
    __shared__ int found[3];
    if (threadIdx.x < 32) {
      const int* const entries = map.entries + 1ll * blockIdx.x * map.slots;
      const int lane = threadIdx.x;
      int used = lane == 0 ? map.entries[1ll * map.tokens * map.slots] : 0, count = 0;
      unsigned highest = 0;
      constexpr int kBatch = 4;
#pragma unroll 1
      for (int top = 0; top < map.slots; top += 32 * kBatch) {
        int rows[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          rows[i] = top + 32 * i + lane < map.slots ? entries[top + 32 * i + lane] : -1;
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (top + 32 * i >= map.slots) break;
          const int slot = top + 32 * i + lane;
          const unsigned routed = __ballot_sync(~0u, rows[i] != -1);
          const int route = count + __popc(routed & (1u << lane) - 1);
          if (rows[i] != -1) row(route) = rows[i], this->slot(route) = slot;
          count += __popc(routed);
          highest = max(highest, rows[i] + 1u);
        }
      }
      if (weights) {
        __syncwarp();
        for (int route = lane; route < count; route += 32) weight(route) = weights->of_slot(slot(route));
      }
      highest = __reduce_max_sync(~0u, highest);
      if (lane == 0) {
        if (used < 0 || used > map.rows) used = -1;
        found[0] = count, found[1] = used, found[2] = used >= 0 && highest <= used;
      }
    }
    __syncthreads();
    used = found[1], good = found[2];
    count = good ? found[0] : 0;
  }

  __device__ int& row(int route) const { return table()[route]; }
  __device__ int& slot(int route) const { return table()[capacity_ + route]; }
  __device__ float& weight(int route) const {
    return reinterpret_cast<float*>(table())[2 * capacity_ + route];
  }
  // The route of a slot, or -1.
  __device__ int find(int wanted) const {
    int route = count - 1;
    while (route >= 0 && slot(route) != wanted) --route;
    return route;
  }
  // What the launcher has asked for beyond the table.
  __device__ float* scratch() const { return &weight(capacity_); }

  int count;  // Of the rows, which are none if the token is not good.
  int used;   // Permuted rows that the whole map uses, or -1 if it is bad.
  bool good;

 private:
  __device__ static int* table() {
    extern __shared__ int routes[];
    return routes;
  }

  const int capacity_;
};

__device__ inline Pack pack_of(unsigned word) { return {word, word, word, word}; }

// The permuted rows that no token has are zero. Under a bad map all are NaN.
template <class T, class Pace>
__device__ inline void fill_unused(const RowMap& map, int used, T* permuted, const Carried* carried) {
  const unsigned filler = used < 0 ? kNanBits : 0;
#pragma unroll 1
  for (long long row = max(used, 0) + blockIdx.x; row < map.rows; row += gridDim.x) {
    for (Turn<T, Pace> turn(map.width); turn; ++turn) {
      turn.store(permuted + row * map.width, [&](int) { return pack_of(filler); });
    }
    if (carried && carried->by_row && threadIdx.x == 0) carried->copy(carried->of_row(row), nullptr, filler);
  }
}

// permuted[row] = tokens[token], for each of the token's rows. It moves pairs of bytes, whatever the dtype.
template <int = 0>
__global__ void __launch_bounds__(kMostThreads, kBlocksPerSm)
    scatter_rows(const __grid_constant__ RowMap map, const Bf16* tokens, long long stride, Bf16* permuted,
                 const __grid_constant__ Carried carried) {
  const Routes routes(map, nullptr);
  at_pace<kPacksPerTurn>(map.aligned, [&](auto pace) {
    using Pace = decltype(pace);
#pragma unroll 1
    for (Turn<Bf16, Pace> turn(map.width); turn && routes.count; ++turn) {
      Pack packs[Pace::kPacks];
      turn.load(tokens + blockIdx.x * stride, packs);
#pragma unroll 1
      for (int route = 0; route < routes.count; ++route) {
        turn.store(permuted + 1ll * routes.row(route) * map.width, [&](int i) { return packs[i]; });
      }
    }
    for (int route = threadIdx.x; carried.by_row && route < routes.count; route += blockDim.x) {
      carried.copy(carried.of_row(routes.row(route)), carried.of_slot(routes.slot(route)));
    }
    fill_unused<Bf16, Pace>(map, routes.used, permuted, &carried);
  });
}

// tokens[token] = the sum of weight * permuted[row] over the token's rows.
template <class T>
__global__ void __launch_bounds__(kMostThreads, kBlocksPerSm)
    gather_rows(const __grid_constant__ RowMap map, const T* permuted, long long stride,
                const __grid_constant__ Weights weights, T* tokens, const __grid_constant__ Carried carried) {
  const Routes routes(map, &weights);
  T* const target = tokens + 1ll * blockIdx.x * map.width;
  const unsigned filler = routes.good ? 0 : kNanBits;
  at_pace<kPacksPerTurn>(map.aligned, [&](auto pace) {
    constexpr int kPacks = decltype(pace)::kPacks;
#pragma unroll 1
    for (Turn<T, decltype(pace)> turn(map.width); turn; ++turn) {
      Pack packs[kPacks];
      if (routes.count == 0) {
        turn.store(target, [&](int) { return pack_of(filler); });
      } else if (routes.count == 1 && !weights.data) {
        turn.load(permuted + routes.row(0) * stride, packs);
        turn.store(target, [&](int i) { return packs[i]; });
      } else {
        Values<T> sums[kPacks] = {};
#pragma unroll 1
        for (int route = 0; route < routes.count; ++route) {
          turn.load(permuted + routes.row(route) * stride, packs);
          const float weight = routes.weight(route);
#pragma unroll
          for (int i = 0; i < kPacks; ++i) {
            const Values<T> x = unpack<T>(packs[i]);
#pragma unroll
            for (int j = 0; j < kPackSize<T>; ++j) sums[i][j] = fmaf(weight, x[j], sums[i][j]);
          }
        }
        turn.store(target, [&](int i) { return round_to_pack<T>(sums[i]); });
      }
    }
  });
  for (int slot = threadIdx.x; carried.by_slot && slot < map.slots; slot += blockDim.x) {
    const int route = routes.find(slot);
    carried.copy(carried.of_slot(slot), route < 0 ? nullptr : carried.of_row(routes.row(route)), filler);
  }
}

// The gradients of gather_rows: d_permuted[row] = weight * dy[token], and d_weight = dy[token] .
// permuted[row]. `permuted` and `d_weights` are null if the weights need no gradient.
//
// A dot product is added up within each pack, then across a warp, then along the row, then over the warps.
template <class T>
__global__ void __launch_bounds__(kMostThreads, kBlocksPerSm)
    scatter_weighted(const __grid_constant__ RowMap map, const T* dy, long long dy_stride, const T* permuted,
                     long long stride, const __grid_constant__ Weights weights, T* d_permuted,
                     void* d_weights) {
  const Routes routes(map, &weights);
  const int warps = blockDim.x / 32;
  float* const dots = routes.scratch();
  for (int route = threadIdx.x % 32; route < routes.count; route += 32) {
    dots[threadIdx.x / 32 * map.slots + route] = 0;
  }
  __syncwarp();
  at_pace<kPacksPerTurn>(map.aligned, [&](auto pace) {
    using Pace = decltype(pace);
    constexpr int kPacks = Pace::kPacks;
#pragma unroll 1
    for (Turn<T, Pace> turn(map.width); turn && routes.count; ++turn) {
      Pack incoming[kPacks], packs[kPacks] = {};
      turn.load(dy + blockIdx.x * dy_stride, incoming);
#pragma unroll 1
      for (int route = 0; route < routes.count; ++route) {
        const long long row = routes.row(route);
        if (permuted) turn.load(permuted + row * stride, packs);
        const float weight = routes.weight(route);
        turn.store(d_permuted + row * map.width, [&](int i) {
          Values<T> scaled = unpack<T>(incoming[i]);
#pragma unroll
          for (int j = 0; j < kPackSize<T>; ++j) scaled[j] *= weight;
          return round_to_pack<T>(scaled);
        });
        if (!permuted) continue;
#pragma unroll
        for (int i = 0; i < kPacks; ++i) {
          const Values<T> g = unpack<T>(incoming[i]), x = unpack<T>(packs[i]);
          float dot = 0;
#pragma unroll
          for (int j = 0; j < kPackSize<T>; ++j) dot = fmaf(g[j], x[j], dot);
          dot = warp_sum(dot);
          if (threadIdx.x % 32 == 0) dots[threadIdx.x / 32 * map.slots + route] += dot;
        }
      }
    }
    fill_unused<T, Pace>(map, routes.used, d_permuted, nullptr);
  });
  __syncthreads();
  for (int slot = threadIdx.x; d_weights && slot < map.slots; slot += blockDim.x) {
    const int route = routes.find(slot);
    float dot = __uint_as_float(routes.good ? 0 : kNanBits);
    for (int warp = 0; route >= 0 && warp < warps; ++warp) dot += dots[warp * map.slots + route];
    store_as(weights.dtype, d_weights, 1ll * blockIdx.x * map.slots + slot, dot);
  }
}
