// Which probabilities dropout keeps, for accumulators in the tensor cores' layout.
//
// One Philox call serves queries {q, q + 8} and keys {k, k + 8} of an aligned 16 x 16 square. The same thread
// holds those four whether queries or keys are the accumulator's rows, so backward draws no more than
// forward.
#pragma once
#include "dropout.cuh"

// Bit i is set if register i of a 16 x 16 square is kept: that at row lane / 4 + 8 * (i / 2 % 2) and column
// 2 * (lane % 4) + 8 * (i / 4) + i % 2. `first_row` and `first_column` are rows of the sequence, and
// multiples of 16. With kKeys the accumulator's rows are keys.
template <bool kKeys>
__device__ inline unsigned kept_of_square(const Philox& philox, unsigned threshold, int sequence, int head,
                                          int first_row, int first_column) {
  const unsigned lane = threadIdx.x % 32, row = first_row + lane / 4;
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const unsigned column = first_column + 2 * (lane % 4) + i;
    const uint4 draws =
        philox({kKeys ? column : row, kKeys ? row : column, unsigned(head), unsigned(sequence)});
    const unsigned below = kKeys ? draws.z : draws.y, beside = kKeys ? draws.y : draws.z;
    bits |= ((draws.x >= threshold) | (below >= threshold) << 2 | (beside >= threshold) << 4 |
             (draws.w >= threshold) << 6)
            << i;
  }
  return bits;
}
