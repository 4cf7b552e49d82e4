// One attention as its kernels see it, and which keys each query sees. The structs are as in problem.py.
//
// A *row* counts the tokens of one sequence that a tensor holds. A *position* counts those of the whole
// sequence. They differ only under context parallelism, where a rank holds two chunks of each sequence.
#pragma once
#include "dropout.cuh"

constexpr int kUnlimited = 1 << 30;  // A window's side that hides nothing. Positions stay below half of it.

// [batch, token, head, width] with contiguous rows. Strides are in bytes, and all is 16-byte aligned.
// Packed sequences share one batch entry, so their `batch` is 0.
struct Heads {
  char* data;
  long long batch, token, head;

  __device__ char* at(int sequence, int token_index, int head_index) const {
    return data + sequence * batch + token_index * token + head_index * head;
  }
};

// [sequence, head, query's row, key's row]. Strides are in bytes, and 0 where a dimension is broadcast.
struct PerScore {
  char* data;
  long long batch, head, query, key;

  __device__ char* at(int sequence, int head_index, int query_row, int key_row) const {
    return data + sequence * batch + head_index * head + query_row * query + key_row * key;
  }
};

// The rows from `begin` up to `end`. It is empty if `end` is not above `begin`.
struct Range {
  int begin, end;

  __device__ bool has(int row) const { return begin <= row && row < end; }
  __device__ bool covers(int first, int count) const { return begin <= first && first + count <= end; }
  __device__ bool meets(int first, int count) const { return max(begin, first) < min(end, first + count); }
};

// The queries, or the keys, of one sequence.
struct Side {
  int start;   // The token at which row 0 lies.
  int rows;    // Up to the next sequence, or the tensor's end. A kernel must write all of them, and no more.
  int length;  // The rest are padding, which may hold anything.
  int first, chunk, skipped;  // Row 0's position. After `chunk` rows, `skipped` positions are on other ranks.

  __device__ int position(int row) const { return first + row + (row < chunk ? 0 : skipped); }

  // How many real rows lie before a position.
  __device__ int rows_before(int position) const {
    const int ahead = max(position, first) - first;
    return min(min(ahead, chunk) + max(ahead - chunk - skipped, 0), length);
  }
};

// One sequence, checked: it lies within the tensors, and overlaps no other.
struct Extent {
  Side q, k;
  int shift;   // A query's diagonal is the key at its own position plus this.
  float fill;  // For the rows of padding in every result: 0, or NaN if cu_seqlens were bad. Then all are
               // padding.
};

struct Problem {
  Dropout dropout;
  Heads q, k, v;
  PerScore bias, mask;    // Either may be null. The mask has bytes, and one that is not 0 hides.
  PerScore slopes;        // ALiBi's, in fp32, or null.
  const float* sinks;     // One for each head, or null.
  const Extent* extents;  // One for each sequence, from extents.cu. If null, all are like `whole`.
  Extent whole;
  int sequences, packed;
  int heads, group;  // Query head h uses the keys and values of head h / group.
  int q_tokens, k_tokens, width, v_width;
  int left, right;  // A query sees this many keys on each side of its diagonal.
  int bias_dtype, bias_before_scale;
  float scale, cap;  // A cap of 0 is none.

  // A caller that keeps the reference reads it again when it has to, in place of holding it in registers.
  __device__ const Extent& extent(int sequence) const { return extents ? extents[sequence] : whole; }

  // Where a query's log-sum-exp lies, and its rowsum(dO * O). Both are fp32 [batch, head, token].
  // The log-sum-exp is a natural logarithm and includes the sink. It is -inf for padding, and for a row
  // that sees no key and no sink; their rowsum is 0. With bad cu_seqlens it is NaN.
  __device__ long long statistic(int sequence, int head, int token) const {
    return (1ll * (packed ? 0 : sequence) * heads + head) * q_tokens + token;
  }

  // The keys that a real query sees. Both ends grow with the row.
  __device__ Range keys_of(const Extent& extent, int row) const {
    const int diagonal = extent.q.position(row) + extent.shift;
    return {extent.k.rows_before(diagonal - left), extent.k.rows_before(diagonal + right + 1)};
  }

  // The queries that see a real key. Both ends grow with the row.
  __device__ Range queries_of(const Extent& extent, int row) const {
    const int diagonal = extent.k.position(row) - extent.shift;
    return {extent.q.rows_before(diagonal - right), extent.q.rows_before(diagonal + left + 1)};
  }

  // The rows of the other side that one query (or with kKeys, one key) meets. Padding meets none.
  template <bool kKeys>
  __device__ Range visible(const Extent& extent, int row) const {
    if (row >= (kKeys ? extent.k : extent.q).length) return {0, 0};
    return kKeys ? queries_of(extent, row) : keys_of(extent, row);
  }
};

// What the real ones among `count` consecutive queries (or with kKeys, keys) meet of the other side.
struct Band {
  Range any;  // Tiles outside this are skipped.
  Range all;  // Tiles inside this need no mask.
};

template <bool kKeys>
__device__ inline Band band_of(const Problem& problem, const Extent& extent, int first, int count) {
  const int last = min(first + count, (kKeys ? extent.k : extent.q).length) - 1;
  if (last < first) return {};
  const Range top = problem.visible<kKeys>(extent, first), bottom = problem.visible<kKeys>(extent, last);
  return {{top.begin, bottom.end}, {bottom.begin, top.end}};
}

// Some consecutive rows of one sequence. A spare tile begins past its sequence's `rows`.
struct Tile {
  int sequence, first;
};

// Tile `index` of the queries (or with kKeys, the keys), among as many as `Problem.tiles` of problem.py.
// Packed sequence s begins at tile start / tile_rows + s, which leaves each enough, with no running total.
template <bool kKeys>
__device__ inline Tile find_tile(const Problem& problem, int index, int tile_rows) {
  if (!problem.packed) {
    const int each = ((kKeys ? problem.k_tokens : problem.q_tokens) + tile_rows - 1) / tile_rows;
    return {index / each, index % each * tile_rows};
  }
  const auto first_tile = [&](int sequence) {
    const Extent& extent = problem.extents[sequence];
    return (kKeys ? extent.k : extent.q).start / tile_rows + sequence;
  };
  int low = 0, high = problem.sequences;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (first_tile(middle) <= index ? low : high) = middle;
  }
  return {low, (index - first_tile(low)) * tile_rows};
}
