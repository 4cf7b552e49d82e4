// Tiles of 16-bit values in shared memory and in registers, and their products. Defines: FP16.
#pragma once

#include "attention/attention_problem.cuh"
#include "wgmma_ptx.cuh"

__device__ inline int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that all lanes have the same value. What follows from it can then stay in uniform
// registers, where wgmma wants its descriptors.
__device__ inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// A warpgroup's 64 x kColumns sums. A lane has two rows of its warp's 16, and two of every eight columns.
template <int kColumns>
struct Sums {
  static constexpr int kCount = kColumns / 2;
  float value[kCount];

  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
  __device__ void pin() { pin_registers<kCount>(value); }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) value[i] = 0;
  }
};

// Sum i is in row lane_row(half_of(i)) of the warp's, and in column lane_column() + column_of(i).
__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int lane_row(int half) { return lane_index() / 4 + 8 * half; }
__device__ inline int lane_column() { return lane_index() % 4 * 2; }

// Some rows of one head. A tile that starts at `first` reads as zeros, and is not written, from `end` on.
struct Rows {
  int batch, head, first, end;
};

// A tensor's map, and the strides from which its coordinates are worked out.
struct Mapped {
  const TensorMap& map;
  const Heads& strides;
};

// kRows x kWidth values in shared memory, as boxes of 64 columns with the 128-byte swizzle.
//
// A map's bounds are fixed, but a sequence can end anywhere, and a NaN in the rows after it would spread even
// if it met a zero. So a map is a window of kRows rows, which its last two coordinates move by any number of
// bytes, modulo 2^64. A short tile starts late in a window that ends with the sequence, and the rest of it is
// out of bounds.
template <int kRows, int kWidth>
struct SharedTile {
  static constexpr int kBoxBytes = kRows * 128, kBoxes = kWidth / 64, kBytes = kBoxes * kBoxBytes;
  static_assert(kRows % 8 == 0 && kWidth % 64 == 0);

  unsigned address;

  __device__ SharedTile operator[](int slot) const { return {address + slot * kBytes}; }
  __device__ SharedTile from_row(int row) const { return {address + row * 128}; }

  __device__ void load(Mapped tensor, Rows rows, unsigned barrier) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      copy_box(address + box * kBoxBytes, tensor.map, corner(tensor.strides, rows, 64 * box), barrier);
  }

  // Asks L2 for what `load` will read.
  __device__ static void prefetch(Mapped tensor, Rows rows) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) prefetch_box(tensor.map, corner(tensor.strides, rows, 64 * box));
  }

  __device__ void store(Mapped tensor, Rows rows, int column) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      store_box(tensor.map, corner(tensor.strides, rows, column + 64 * box), address + box * kBoxBytes);
  }

  // Columns 16 k to 16 k + 15, for a product that sums over columns.
  __device__ Descriptor columns(int k) const {
    return matrix_descriptor(address, k / 4 * kBoxBytes + k % 4 * 32, 16);
  }

  // Rows 16 k to 16 k + 15, for a product that sums over rows.
  __device__ Descriptor rows(int k) const { return matrix_descriptor(address, k * 16 * 128, kBoxBytes); }

  // This lane's address in an ldmatrix or stmatrix of the first 16 rows and columns 16 k to 16 k + 15.
  __device__ unsigned matrices(int k) const {
    const int lane = lane_index();
    return address + k / 4 * kBoxBytes + lane % 16 * 128 + ((k % 4 * 2 + lane / 16) ^ lane % 8) * 16;
  }

 private:
  __device__ static int4 corner(const Heads& strides, Rows rows, int column) {
    const int count = min(rows.end - rows.first, kRows);
    const unsigned long long window =
        rows.batch * strides.batch + rows.head * strides.head + (rows.first + count - kRows) * strides.token;
    return {column, kRows - max(count, 0), int(window >> 4 & 0x3fffffff), int(window >> 34)};
  }
};

// A warpgroup's 64 x kColumns 16-bit values in registers, as the left operand of a product.
template <int kColumns>
struct Fragments {
  unsigned words[kColumns / 16][4];

  __device__ const unsigned (&columns(int k) const)[4] { return words[k]; }

  __device__ void round(const Sums<kColumns>& sums) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      words[i / 4][i % 4] = narrow_pair(sums[2 * i], sums[2 * i + 1], FP16);
  }
};

// The 64 rows of a tile that a warpgroup multiplies at every step: where they lie, or a copy in registers.
template <bool kInRegisters, int kRows, int kWidth>
struct Resident : SharedTile<kRows, kWidth> {
  __device__ void take(SharedTile<kRows, kWidth> tile, int warp) {
    this->address = tile.from_row(warp / 4 * 64).address;
  }

  // Else the compiler would keep every slice's descriptor in registers.
  __device__ SharedTile<kRows, kWidth> operand() const { return {kept(this->address)}; }
};

template <int kRows, int kWidth>
struct Resident<true, kRows, kWidth> : Fragments<kWidth> {
  __device__ const Fragments<kWidth>& operand() const { return *this; }

  __device__ void take(SharedTile<kRows, kWidth> tile, int warp) {
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k)
      load_matrices<false>(this->words[k], tile.from_row(16 * warp).matrices(k));
  }
};

// Starts sums = a * b^T, as one group of wgmma.
template <class Left, int kRows, int kWidth>
__device__ inline void start_transposed_product(Sums<kRows>& sums, const Left& resident,
                                                SharedTile<kRows, kWidth> b) {
  const auto& a = resident.operand();
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kWidth / 16; ++k)
    Wgmma<kRows>::template run<false>(sums.value, a.columns(k), b.columns(k), k > 0);
  wgmma_commit();
}

// Starts sums += a * b, as one group of wgmma.
template <int kRows, int kWidth>
__device__ inline void start_adding_product(Sums<kWidth>& sums, const Fragments<kRows>& a,
                                            SharedTile<kRows, kWidth> b) {
  sums.pin();
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kRows / 16; ++k)
    Wgmma<kWidth>::template run<true>(sums.value, a.columns(k), b.rows(k), true);
  wgmma_commit();
}

// Returns once all but the last kPending groups are done, which finishes `sums`.
template <int kPending, int kColumns>
__device__ inline void finish(Sums<kColumns>& sums) {
  wgmma_wait<kPending>();
  sums.pin();
}
