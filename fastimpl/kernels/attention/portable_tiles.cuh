// The tiles of the portable kernels: loading them, their two kinds of product, and storing a result.
//
// A warp *owns* SLICES times 16 rows of one side, and the block *streams* the other side past them, STEP rows
// at a time. With 16-bit inputs the products are mma.sync's. In fp32 they are fused multiply-adds that leave
// each sum in the same thread, so all other code is shared.
//
// WIDTH is that of all heads in a kernel for plain problems. With WIDTH 0 the kernel takes any problem, and
// one block produces a *slab* of up to 128 columns of a result.
#pragma once
#include "attention/attention_problem.cuh"
#include "gemm/ptx_sm80.cuh"

constexpr bool kGeneral = WIDTH == 0, kFp32 = DTYPE == 0, kFp16 = DTYPE == 2;
constexpr int kElementBytes = kFp32 ? 4 : 2, kSlab = kGeneral ? 128 : WIDTH;
constexpr int kSlices = SLICES, kWarpRows = 16 * kSlices, kStep = STEP, kMostThreads = 32 * WARPS;
static_assert(kStep % 16 == 0 && kSlab % 64 == 0 && (kGeneral || !kFp32));

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int block_threads() { return kGeneral ? blockDim.x : kMostThreads; }
__device__ inline int block_rows() { return block_threads() / 32 * kWarpRows; }
__device__ inline int key_width(const Problem& problem) { return kGeneral ? problem.width : WIDTH; }
__device__ inline int value_width(const Problem& problem) { return kGeneral ? problem.v_width : WIDTH; }

// A warp's rows by kColumns, in squares of 16 x 16. A thread has eight sums of each, in two of its rows.
template <int kColumns>
struct Sums {
  float at[kSlices][kColumns / 16][8];

  // Calls visit(sum, r, column) for the columns below `columns`. r counts this thread's rows.
  template <class Visit>
  __device__ void each(Visit visit, int columns = kColumns) {
#pragma unroll
    for (int square = 0; square < kColumns / 16; ++square) {
      if (16 * square >= columns) break;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          visit(at[slice][square][i], 2 * slice + i / 2 % 2, 16 * square + 8 * (i / 4) + i % 2);
        }
      }
    }
  }

  // The sum that `each` visits with these arguments.
  __device__ float& operator()(int r, int column) {
    return at[r / 2][column / 16][column % 16 / 8 * 4 + r % 2 * 2 + column % 2];
  }
};

constexpr int kThreadRows = 2 * kSlices;

// Where in its warp's rows and columns a thread has what `Sums::each` calls r and column.
__device__ inline int row_in_warp(int r) { return 8 * r + lane() / 4; }
__device__ inline int column_in_warp(int column) { return column + 2 * (lane() % 4); }

// Over the four threads that share a row.
__device__ inline float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}
__device__ inline float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// Rows in shared memory, a multiple of 128 bytes apart. Each row's 16-byte chunks are permuted by its index,
// so that eight rows' chunks of one column fall into different banks.
struct SharedRows {
  unsigned address;
  int width;

  __device__ int pitch() const { return (width * kElementBytes + 127) / 128 * 128; }
  __device__ SharedRows from(int row) const { return {address + row * pitch(), width}; }  // A multiple of 8.
  __device__ unsigned chunk(int row, int index) const {
    return address + row * pitch() + index / 8 * 128 + (index % 8 ^ row % 8) * 16;
  }

  // Starts to copy `count` rows of a sequence, from row `first` on. Those outside `wanted` are not read, and
  // become zeros. So do the columns that round the width up to 16.
  __device__ void load(const char* row_0, long long stride, int first, int count, Range wanted) const {
    const int chunks = width * kElementBytes / 16, padded = (width + 15) / 16 * kElementBytes;
    const int top = threadIdx.x / 8, left = threadIdx.x % 8, at_once = block_threads() / 8;
    const char* source = row_0 + (first + top) * stride + 16 * left;
    if constexpr (kGeneral) {
#pragma unroll 1
      for (int row = top; row < count; row += at_once, source += at_once * stride) {
        const int real = wanted.has(first + row) ? chunks : 0;
#pragma unroll 1
        for (int index = left; index < padded; index += 8) {
          copy_async_16(chunk(row, index), source + 16 * (index - left), index < real ? 16 : 0);
        }
      }
    } else {
#pragma unroll
      for (int down = 0; down < count; down += at_once, source += at_once * stride) {
        const int bytes = wanted.has(first + top + down) ? 16 : 0;
#pragma unroll
        for (int across = 0; across < 16 * chunks; across += 128) {
          copy_async_16(from(down).chunk(top, left) + across, source + across, bytes);
        }
      }
    }
  }
};

__device__ inline float2 load_shared_pair(unsigned from) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(from) : "memory");
  return pair;
}

__device__ inline float dot(uint4 a, uint4 b, float sum) {
  sum = fmaf(__uint_as_float(a.x), __uint_as_float(b.x), sum);
  sum = fmaf(__uint_as_float(a.y), __uint_as_float(b.y), sum);
  sum = fmaf(__uint_as_float(a.z), __uint_as_float(b.z), sum);
  return fmaf(__uint_as_float(a.w), __uint_as_float(b.w), sum);
}

// The dot product of each of the warp's `owned` rows with each `streamed` row, summed from left to right.
__device__ inline Sums<kStep> dot_products(SharedRows owned, SharedRows streamed) {
  Sums<kStep> sums = {};
  if constexpr (kFp32) {
#pragma unroll 1
    for (int index = 0; index < owned.width / 4; ++index) {
      uint4 rows[kThreadRows];
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) rows[r] = load_shared(owned.from(8 * r).chunk(lane() / 4, index));
#pragma unroll
      for (int i = 0; i < kStep / 4; ++i) {
        const uint4 other = load_shared(streamed.from(i / 2 * 8).chunk(column_in_warp(i % 2), index));
#pragma unroll
        for (int r = 0; r < kThreadRows; ++r) {
          float& sum = sums(r, i / 2 * 8 + i % 2);
          sum = dot(rows[r], other, sum);
        }
      }
    }
  } else {
    constexpr int kUnrolled = kGeneral ? 1 : WIDTH / 16;
#pragma unroll kUnrolled
    for (int step = 0; 16 * step < owned.width; ++step) {
      unsigned a[kSlices][4], b[4];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const unsigned place = owned.from(16 * slice).chunk(lane() % 16, 2 * (step % 4) + lane() / 16);
        load_matrices<false>(a[slice], place + step / 4 * 128);
      }
#pragma unroll
      for (int square = 0; square < kStep / 16; ++square) {
        const int row = lane() % 8 + lane() / 16 * 8, index = 2 * (step % 4) + lane() / 8 % 2;
        load_matrices<false>(b, streamed.from(16 * square).chunk(row, index) + step / 4 * 128);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          mma<kFp16>(sums.at[slice][square], a[slice], b[0], b[1]);
          mma<kFp16>(sums.at[slice][square] + 4, a[slice], b[2], b[3]);
        }
      }
    }
  }
  return sums;
}

// How many columns of a result of this width lie in a slab. It may be negative.
__device__ inline int columns_of_slab(int width, int slab) { return min(width - slab * kSlab, kSlab); }

// sums += weights * streamed, for one slab. With 16-bit inputs the weights are first rounded to that type.
__device__ inline void accumulate(Sums<kSlab>& sums, Sums<kStep>& weights, SharedRows streamed, int slab) {
  const int columns = columns_of_slab(streamed.width, slab);
  streamed.address += slab * kSlab * kElementBytes;
  if constexpr (kFp32) {
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
      Sums<kStep> theirs;
      weights.each([&](float weight, int r, int j) { theirs(r, j) = __shfl_sync(~0u, weight, holder, 4); });
#pragma unroll
      for (int column = 0; column < kSlab; column += 8) {
        if (column >= columns) break;
#pragma unroll
        for (int i = 0; i < kStep / 4; ++i) {
          const unsigned place =
              streamed.from(i / 2 * 8).chunk(2 * holder + i % 2, column % 32 / 4 + lane() % 4 / 2);
          const float2 pair = load_shared_pair(place + column / 32 * 128 + lane() % 2 * 8);
#pragma unroll
          for (int r = 0; r < kThreadRows; ++r) {
            const float weight = theirs(r, i / 2 * 8 + i % 2);
            sums(r, column) = fmaf(weight, pair.x, sums(r, column));
            sums(r, column + 1) = fmaf(weight, pair.y, sums(r, column + 1));
          }
        }
      }
    }
  } else {
    unsigned a[kSlices][kStep / 16][4], b[4];
    weights.each([&](float weight, int r, int j) {
      if (j % 2 == 0) a[r / 2][j / 16][j % 16 / 4 + r % 2] = narrow_pair(weight, weights(r, j + 1), kFp16);
    });
#pragma unroll
    for (int square = 0; square < kSlab / 16; ++square) {
      if (16 * square >= columns) break;
#pragma unroll
      for (int step = 0; step < kStep / 16; ++step) {
        const unsigned place = streamed.from(16 * step).chunk(lane() % 16, 2 * (square % 4) + lane() / 16);
        load_matrices<true>(b, place + square / 4 * 128);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          mma<kFp16>(sums.at[slice][square], a[slice][step], b[0], b[1]);
          mma<kFp16>(sums.at[slice][square] + 4, a[slice][step], b[2], b[3]);
        }
      }
    }
  }
}

// Writes this thread's part of its row r: `factor` times the sums, or if the row is `blank` the factor
// itself. The result is `wide` if it is in fp32.
__device__ inline void store_row(char* row, bool wide, Sums<kSlab>& sums, int r, int width, int slab,
                                 float factor, bool blank) {
  wide |= kFp32;
  row += (slab * kSlab + column_in_warp(0)) * (wide ? 4 : 2);
#pragma unroll
  for (int column = 0; column < kSlab; column += 8) {
    if (column >= columns_of_slab(width, slab)) break;
    const float x = blank ? factor : sums(r, column) * factor,
                y = blank ? factor : sums(r, column + 1) * factor;
    if (wide) {
      *reinterpret_cast<float2*>(row + 4 * column) = {x, y};
    } else {
      *reinterpret_cast<unsigned*>(row + 2 * column) = narrow_pair(x, y, kFp16);
    }
  }
}

// What one block does. Neighbouring blocks share a head, and so their streamed rows in L2. Under a causal
// mask the last queries and the first keys have the most work, so they start first.
struct Assignment {
  int sequence, first, head, slab;
};

template <bool kKeys>
__device__ inline Assignment assignment(const Problem& problem, int tiles, int slabs) {
  const int index = kGeneral ? blockIdx.x / slabs : blockIdx.x, slab = kGeneral ? blockIdx.x % slabs : 0;
  const Tile tile =
      find_tile<kKeys>(problem, kKeys ? index % tiles : tiles - 1 - index % tiles, block_rows());
  return {tile.sequence, tile.first, index / tiles, slab};
}
