// Moves tokens between the order of context parallelism and that of whole sequences.
//
// Each sequence is cut into 2 * ranks chunks, and rank r holds chunks r and 2 * ranks - 1 - r of each.
// `ranked` is [ranks, batch, tokens, row] and `whole` is [batch, ranks * tokens, row], both dense, in packs
// of 16 bytes. Packed sequences start at `offsets`; tokens after the last one are dealt to the ranks in turn.
// Offsets that cannot be cut so fill the destination with NaN.
#include "pack.cuh"

constexpr int kTokensPerBlock = 8;

struct Held {
  int rank, token;
};

// The whole block calls it.
__device__ inline bool can_be_cut(const int* offsets, int sequences, int ranks, int whole_tokens) {
  bool good = true;
  for (int i = threadIdx.x; offsets && i <= sequences; i += blockDim.x) {
    const bool in_order = i == 0 ? offsets[0] == 0 : offsets[i] >= offsets[i - 1];
    good &= in_order && offsets[i] <= whole_tokens && offsets[i] % (2 * ranks) == 0;
  }
  return __syncthreads_and(good);
}

// Where token `at` of the whole is held.
__device__ inline Held locate(int at, const int* offsets, int sequences, int ranks, int whole_tokens) {
  int start = 0, end = whole_tokens;
  if (offsets) {
    const int last = offsets[sequences];
    if (at >= last) return {(at - last) % ranks, at / ranks};
    int low = 0, high = sequences;  // offsets[low] <= at < offsets[high]
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (offsets[middle] <= at) {
        low = middle;
      } else {
        high = middle;
      }
    }
    start = offsets[low];
    end = offsets[high];
  }
  const int size = (end - start) / (2 * ranks), chunk = (at - start) / size;
  const int token = start / ranks + (at - start) % size;
  return chunk < ranks ? Held{chunk, token} : Held{2 * ranks - 1 - chunk, token + size};
}

// A warp moves one token.
template <int = 0>
__global__ void __launch_bounds__(32 * kTokensPerBlock)
    reorder(void* ranked, void* whole, const int* offsets, int sequences, int ranks, int batch, int tokens,
            int row_packs, bool to_whole) {
  const int whole_tokens = ranks * tokens;
  const bool good = can_be_cut(offsets, sequences, ranks, whole_tokens);
  const long long whole_row = 1ll * blockIdx.x * kTokensPerBlock + threadIdx.x / 32;
  if (whole_row >= 1ll * batch * whole_tokens) return;

  long long ranked_row = whole_row;
  if (good) {
    const Held held = locate(whole_row % whole_tokens, offsets, sequences, ranks, whole_tokens);
    ranked_row = (1ll * held.rank * batch + whole_row / whole_tokens) * tokens + held.token;
  }
  Pack* const in_ranked = static_cast<Pack*>(ranked) + ranked_row * row_packs;
  Pack* const in_whole = static_cast<Pack*>(whole) + whole_row * row_packs;
  const Pack* const from = to_whole ? in_ranked : in_whole;
  Pack* const to = to_whole ? in_whole : in_ranked;
  const Pack nans = {~0u, ~0u, ~0u, ~0u};
  for (int pack = threadIdx.x % 32; pack < row_packs; pack += 32) {
    store_global(to + pack, good ? load_global(from + pack) : nans);
  }
}
