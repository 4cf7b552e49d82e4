// Builds the row maps that permutation.cu follows.
//
// A map is int32 [tokens + 1, slots]. Entry (t, s) is the permuted row that holds slot s of token t, or -1.
// The last line begins with the number of permuted rows in use, or with -1 if the routing was bad.
//
// Routing is a counting sort in two launches, with a block for each band of 32 * words tokens. A band marks
// its tokens in one bitmap for each expert, so a token's place among an expert's rows is a count of bits.
#include "groups.cuh"

constexpr int kMapThreads = 1024;  // And the most experts, since each has a thread.
constexpr int kBad = -1;

// A matrix of bools or signed integers.
struct Integers {
  const char* data;
  long long row_stride, column_stride;  // In bytes.
  long long itemsize;

  __device__ const char* address(int row, int column) const {
    return data + row * row_stride + column * column_stride;
  }

  // Of a vector of int32 or int64.
  __device__ long long at(int index) const {
    const char* entry = address(index, 0);
    return itemsize == 4 ? *reinterpret_cast<const int*>(entry) : *reinterpret_cast<const long long*>(entry);
  }
};

struct Routing {
  Integers entries;
  int tokens, slots, experts;
  int words;     // Of each expert's bitmap.
  int is_index;  // An entry names an expert. Otherwise slot s is expert s, and an entry says yes or no.
  int rows;      // Of the permuted tensor.
};

__device__ inline int thread_number() { return threadIdx.y * blockDim.x + threadIdx.x; }

// The sum of `value` over the threads before this one. The whole block calls it, with a barrier between
// calls.
__device__ inline int sum_before(int value) {
  __shared__ int of_warp[32];
  const int lane = thread_number() % 32, warp = thread_number() / 32;
  int sum = value;
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    const int more = __shfl_up_sync(~0u, sum, lanes);
    if (lane >= lanes) sum += more;
  }
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(~0u, lane < warp ? of_warp[lane] : 0);
}

// One band of tokens. threadIdx.x is the slot, and threadIdx.y steps through the tokens.
class Band {
 public:
  __device__ Band(const Routing& routing, unsigned* bitmaps)
      : routing_(routing),
        bitmaps_(bitmaps),
        first_(blockIdx.x * 32 * routing.words),
        end_(threadIdx.x < routing.slots ? min(first_ + 32 * routing.words, routing.tokens) : 0) {}

  // Calls visit(token, expert) for this thread's entries. The expert is -1 where there is none.
  template <class Visit>
  __device__ void each_entry(Visit visit) const {
    // The type is chosen outside the loop, or each load would be waited for before the next begins.
    if (routing_.entries.itemsize == 1) return each_entry_of<signed char>(visit);
    return routing_.entries.itemsize == 4 ? each_entry_of<int>(visit) : each_entry_of<long long>(visit);
  }

  // The same, once the bitmaps are filled. They hold all that a mask says.
  template <class Visit>
  __device__ void each_marked_entry(Visit visit) const {
    if (routing_.is_index) return each_entry(visit);
    const int expert = threadIdx.x;
    for (int token = first_ + threadIdx.y; token < end_; token += blockDim.y) {
      visit(token, *word_of(token, expert) >> token % 32 & 1 ? expert : -1);
    }
  }

  // Fills the bitmaps. False if an entry names no expert, or a token names one twice.
  __device__ bool mark() const {
    for (int i = thread_number(); i < routing_.words * routing_.experts; i += kMapThreads) bitmaps_[i] = 0;
    __syncthreads();
    bool good = true;
    each_entry([&](int token, long long expert) {
      if (expert == -1) return;
      const unsigned bit = 1u << token % 32;
      good &= 0 <= expert && expert < routing_.experts && !(atomicOr(word_of(token, expert), bit) & bit);
    });
    return __syncthreads_and(good);
  }

  // How many of the band's tokens before `token` go to the expert.
  __device__ int count_before(int token, int expert) const {
    int count = 0;
#pragma unroll 1
    for (int other = first_; other < token; other += 32) {
      count += __popc(*word_of(other, expert) & (token - other < 32 ? (1u << token % 32) - 1 : ~0u));
    }
    return count;
  }

  __device__ int count(int expert) const { return count_before(first_ + 32 * routing_.words, expert); }

 private:
  template <class Entry, class Visit>
  __device__ void each_entry_of(Visit visit) const {
    constexpr int kBatch = 8;
    const long long step = blockDim.y * routing_.entries.row_stride;
    const char* address = routing_.entries.address(first_ + threadIdx.y, threadIdx.x);
#pragma unroll 1
    for (int top = first_ + threadIdx.y; top < end_; top += kBatch * blockDim.y) {
      Entry entries[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, address += step) {
        entries[i] = int(top + i * blockDim.y) < end_ ? *reinterpret_cast<const Entry*>(address) : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = top + i * blockDim.y;
        if (token < end_) visit(token, routing_.is_index ? entries[i] : entries[i] ? threadIdx.x : -1ll);
      }
    }
  }

  __device__ unsigned* word_of(int token, int expert) const {
    return bitmaps_ + (token - first_) / 32 * routing_.experts + expert;
  }

  const Routing& routing_;
  unsigned* const bitmaps_;
  const int first_, end_;  // Its tokens. A thread that has no slot has none.
};

// counts[e, band] is the number of the band's entries whose expert is below e, for e up to `experts`.
// One more line says which bands are bad.
template <int = 0>
__global__ void __launch_bounds__(kMapThreads)
    count_routes(const __grid_constant__ Routing routing, int* counts) {
  extern __shared__ unsigned bitmaps[];
  const Band band(routing, bitmaps);
  const bool good = band.mark();
  const int expert = thread_number();
  const int count = expert < routing.experts ? band.count(expert) : 0, below = sum_before(count);
  int* const mine = counts + 1ll * expert * gridDim.x + blockIdx.x;
  if (expert < routing.experts) *mine = below;
  if (expert == routing.experts - 1) mine[gridDim.x] = below + count, mine[2 * gridDim.x] = !good;
}

// Rows are sorted by expert, then by token. An index map drops those beyond `rows`; a mask is then bad.
template <int = 0>
__global__ void __launch_bounds__(kMapThreads)
    number_routes(const __grid_constant__ Routing routing, const int* counts, int* map) {
  extern __shared__ unsigned bitmaps[];
  __shared__ int first_row[kMapThreads], totals[2];
  __shared__ unsigned present[32];
  const int lane = thread_number() % 32, warp = thread_number() / 32, bands = gridDim.x;
  // Over all bands, the count at `line`; for those before band `turn`, the one on the next line.
  const auto sum_counts = [&](int line, int turn) {
    int sum = 0;
#pragma unroll 4
    for (int band = lane; band < bands; band += 32)
      sum += counts[1ll * (line + (band < turn)) * bands + band];
    return __reduce_add_sync(~0u, sum);
  };
  if (warp >= 30) {
    const int total = sum_counts(routing.experts + warp - 30, 0);
    if (lane == 0) totals[warp - 30] = total;
  }
  const Band band(routing, bitmaps);
  band.mark();
  const unsigned seen = __ballot_sync(~0u, thread_number() < routing.experts && band.count(thread_number()));
  if (lane == 0) present[warp] = seen;
  __syncthreads();
  // A warp takes every 32nd of the experts that this band has rows for.
  for (unsigned wanted = __ballot_sync(~0u, present[lane] >> warp & 1); wanted; wanted &= wanted - 1) {
    const int expert = 32 * (__ffs(wanted) - 1) + warp, row = sum_counts(expert, blockIdx.x);
    if (lane == 0) first_row[expert] = row;
  }
  __syncthreads();

  const bool good = totals[1] == 0 && (routing.is_index || totals[0] <= routing.rows);
  int* const column = map + threadIdx.x;
  band.each_marked_entry([&](int token, long long expert) {
    const int row = good && expert >= 0 ? first_row[expert] + band.count_before(token, expert) : -1;
    column[1ll * token * routing.slots] = row < routing.rows ? row : -1;
  });
  if (blockIdx.x == 0 && threadIdx.y == 0 && threadIdx.x < routing.slots) {
    column[1ll * routing.tokens * routing.slots] = good ? min(totals[0], routing.rows) : kBad;
  }
}

// A map with one slot, whose tokens are the chunks of `splits` laid out again: in the given order, if there
// is one, and each padded to a multiple of `align` with tokens that have no row.
template <int = 0>
__global__ void __launch_bounds__(kMapThreads)
    number_chunks(const __grid_constant__ Splits splits, const __grid_constant__ Integers order, int align,
                  int tokens, int* map) {
  extern __shared__ int tables[];
  int* const first_row = tables;                       // By chunk, and the end of the last one.
  int* const chunk_at = first_row + splits.count + 1;  // By place.
  int* const first_token = chunk_at + splits.count;    // By place. Until it is filled, it marks chunks.
  const int share = (splits.count + blockDim.x - 1) / blockDim.x;
  const int begin = min(threadIdx.x * share, splits.count), end = min(begin + share, splits.count);

  for (int chunk = begin; chunk < end; ++chunk) first_token[chunk] = 0;
  bool good = __syncthreads_and(threadIdx.x >= 32 || splits_valid(splits));
  for (int place = begin; place < end; ++place) {
    const long long chunk = order.data ? order.at(place) : place;
    good &= 0 <= chunk && chunk < splits.count && atomicOr(first_token + chunk, 1) == 0;
    chunk_at[place] = chunk;
  }
  good = __syncthreads_and(good);
  if (blockIdx.x == 0 && threadIdx.x == 0) map[tokens] = good ? splits.rows : kBad;

  // starts[i] becomes the sum of size(j) for j < i.
  const auto accumulate = [&](int* starts, auto size) {
    int sum = 0;
    for (int i = begin; i < end; ++i) starts[i] = sum, sum += size(i);
    const int before = sum_before(sum);
    for (int i = begin; i < end; ++i) starts[i] += before;
    __syncthreads();
  };
  const auto rows_of = [&](int chunk) { return first_row[chunk + 1] - first_row[chunk]; };
  if (good) {
    if (threadIdx.x == 0) first_row[splits.count] = splits.rows;
    accumulate(first_row, [&](int chunk) { return int(splits.size(chunk)); });
    accumulate(first_token,
               [&](int place) { return (rows_of(chunk_at[place]) + align - 1) / align * align; });
  }

  for (long long token = blockIdx.x * blockDim.x + threadIdx.x; token < tokens;
       token += gridDim.x * blockDim.x) {
    int row = -1;
    if (good) {
      int place = 0;  // The last one that begins at or before the token.
      for (int step = 1 << 31 - __clz(splits.count); step; step /= 2) {
        if (place + step < splits.count && first_token[place + step] <= token) place += step;
      }
      const int chunk = chunk_at[place], offset = token - first_token[place];
      if (offset < rows_of(chunk)) row = first_row[chunk] + offset;
    }
    map[token] = row;
  }
}
