// Checks cu_seqlens, or padding masks, and turns them into each sequence's `Extent`. It runs as one block.
//
// No other kernel of an attention reads what the caller gave. If any of that is bad, every row becomes
// padding that is filled with NaN.
#include "attention/attention_problem.cuh"

constexpr int kThreads = 256;

struct Sequences {  // As in problem.py.
  const int *totals,
      *offsets;  // Running totals of the lengths, and of the padded lengths. Either may be null.
  const unsigned char* padding;  // [sequence, position], in place of `totals`.
  long long padding_batch, padding_step;
  int tokens, rank, ranks;
};

struct Measured {
  Side side;
  int whole_length;
  bool valid;
};

// A warp counts the real tokens of one sequence. It finds -1 if one of them follows padding.
__device__ int unpadded_length(const Sequences& given, int sequence) {
  int count = 0, end = 0;
  for (int position = threadIdx.x % 32; position < given.tokens * given.ranks; position += 32) {
    if (given.padding[sequence * given.padding_batch + position * given.padding_step]) continue;
    ++count, end = position + 1;
  }
  for (int step = 16; step > 0; step /= 2) {
    count += __shfl_xor_sync(~0u, count, step);
    end = max(end, __shfl_xor_sync(~0u, end, step));
  }
  return count == end ? count : -1;
}

__device__ Measured measure(const Sequences& given, int sequence, int count, bool packed) {
  const long long capacity = 1ll * given.tokens * given.ranks;
  long long start = 0, span = capacity, length = capacity;
  bool valid = true;
  if (given.totals) {
    length = 1ll * given.totals[sequence + 1] - given.totals[sequence];
    valid = given.totals[0] == 0;
  } else if (given.padding) {
    length = unpadded_length(given, sequence);
  }
  if (packed) {
    const int* const offsets = given.offsets ? given.offsets : given.totals;
    start = offsets[sequence], span = offsets[sequence + 1] - start;
    valid &= offsets[0] == 0 && start >= 0 && start + span <= capacity;
  }
  if (!valid || length < 0 || length > span) return {};

  Side side = {int(start) / given.ranks, int(span) / given.ranks, int(length), 0, given.tokens, 0};
  if (given.ranks > 1) {
    side.chunk = side.rows / 2;
    side.first = given.rank * side.chunk;
    side.skipped = 2 * (given.ranks - 1 - given.rank) * side.chunk;
    side.length = side.rows;
    side.length = side.rows_before(length);
    valid = 2 * given.ranks * side.chunk == span;
  }
  if (sequence == count - 1) side.rows = given.tokens - side.start;
  return {side, int(length), valid};
}

// The last packed sequence is given all the rows.
__device__ Side all_padding(const Sequences& given, bool has_rows) {
  return {0, has_rows ? given.tokens : 0, 0, 0, 0, 0};
}

template <int = 0>
__global__ void __launch_bounds__(kThreads)
    measure_extents(Extent* extents, const __grid_constant__ Sequences queries,
                    const __grid_constant__ Sequences keys, int count, int packed, int bottom_right) {
  const int team = queries.padding || keys.padding ? 32 : 1;  // The threads that share a sequence.
  bool bad = false;
  for (int sequence = threadIdx.x / team; sequence < count; sequence += blockDim.x / team) {
    const Measured q = measure(queries, sequence, count, packed), k = measure(keys, sequence, count, packed);
    bad |= !q.valid || !k.valid;
    const int shift = bottom_right ? k.whole_length - q.whole_length : 0;
    if (threadIdx.x % team == 0) extents[sequence] = {q.side, k.side, shift, 0.f};
  }
  bad = __syncthreads_or(bad);
  if (!bad && count > 0) return;
  const int last = max(count - 1, 0);  // Packed tokens with no sequence are one that is all padding.
  for (int sequence = threadIdx.x; sequence <= last; sequence += blockDim.x) {
    const bool has_rows = !packed || sequence == last;
    extents[sequence] = {all_padding(queries, has_rows), all_padding(keys, has_rows), 0,
                         bad ? __uint_as_float(0x7fffffff) : 0.f};
  }
}
