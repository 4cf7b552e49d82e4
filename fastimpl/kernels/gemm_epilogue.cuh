// From fp32 accumulators to C, for every GEMM kernel: C = round((accumulator + bias) + old C), in fp32 with
// one rounding to C's type. Old values are read only in mode kAdd.
//
// Each warp passes its accumulators, 16 rows at a time, through a patch of shared memory of its own, so that
// it reads and writes whole lines of C. It needs no block-wide barrier, and takes any size and alignment.
#pragma once

#include "gemm_problem.cuh"
#include "gemm_ptx_sm80.cuh"

__device__ inline int size_of(Type type) { return type == kFloat32 ? 4 : 2; }

__device__ inline float load_element(const char* from, Type type) {
  if (type == kFloat32) return *reinterpret_cast<const float*>(from);
  return widen_16(*reinterpret_cast<const unsigned short*>(from), type == kFloat16);
}

__device__ inline void store_element(char* to, Type type, float value) {
  if (type == kFloat32) {
    *reinterpret_cast<float*>(to) = value;
  } else {
    *reinterpret_cast<unsigned short*>(to) = narrow_pair(value, value, type == kFloat16);
  }
}

// One tile of C. Rows and columns count from its corner.
struct Output {
  char* corner;
  long long pitch;  // In bytes.
  const char* bias;
  float no_bias;
  Type type, bias_type;
  int rows, cols;
  bool add, biased, vectors;

  __device__ Output(const Problem& p, const Tile& tile) : rows(tile.rows), cols(tile.cols) {
    const Store store{p.store.value(tile.group)};
    type = store.type();
    add = store.mode() == kAdd;
    pitch = store.row_stride() * size_of(type);
    corner = p.c.at<char>(tile.group) + tile.row * pitch + (long long)tile.col * size_of(type);
    vectors = cols % 4 == 0 && ((reinterpret_cast<long long>(corner) | pitch) & (4 * size_of(type) - 1)) == 0;
    bias_type = Type(p.bias_type);
    biased = p.bias.base;
    bias = p.bias.at<char>(tile.group) + (long long)tile.col * size_of(bias_type);
    no_bias = tile.poisoned ? __int_as_float(0x7fffffff) : -0.0f;  // Adding -0 changes no value.
  }

  __device__ char* at(int row, int col) const { return corner + row * pitch + col * size_of(type); }

  __device__ float bias_at(int col) const {
    return biased ? load_element(bias + col * size_of(bias_type), bias_type) + no_bias : no_bias;
  }
};

// A warp's 16 x kCols fp32 values in shared memory. Rows trade 32-byte units, which keeps both the writes of
// accumulator fragments and the reads of rows free of bank conflicts.
template <int kCols>
class Patch {
 public:
  static constexpr int kBytes = 16 * kCols * 4;

  __device__ Patch(char* shared, int warp) : values_(reinterpret_cast<float*>(shared + warp * kBytes)) {}

  __device__ unsigned address(int row, int col) const {
    return shared_address(values_) + 4 * index(row, col);
  }

  // Takes kCols / 8 accumulator fragments of 16 x 8, as mma.sync and wgmma both lay them out.
  __device__ void put_fragments(const float* fragments) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kCols / 8; ++i) {
      const unsigned to = address(lane / 4, 8 * i + lane % 4 * 2);
      store_shared(to, fragments[4 * i], fragments[4 * i + 1]);
      store_shared(to + 8 * kCols * 4, fragments[4 * i + 2], fragments[4 * i + 3]);
    }
  }

  // Writes kDown x kAcross patches, from (row, col) of the tile on. `put(i)` fills the patch with the i-th,
  // in row-major order. The loop stays rolled, with only `put` unrolled, to keep the code small.
  template <int kDown, int kAcross, class Put>
  __device__ void write(const Output& out, int row, int col, Put put) const {
#pragma unroll 1
    for (int i = 0; i < kDown * kAcross; ++i) {
      const int top = row + i / kAcross * 16, left = col + i % kAcross * kCols;
      if (top >= out.rows || left >= out.cols) continue;
#pragma unroll
      for (int constant = 0; constant < kDown * kAcross; ++constant) {
        if (constant == i) put(constant);
      }
      __syncwarp();
      if (out.vectors) {
        write_vectors(out, top, left);
      } else {
        write_elements(out, top, left);
      }
      __syncwarp();
    }
  }

 private:
  static constexpr int kLanesPerRow = kCols / 4, kRowsPerPass = 32 / kLanesPerRow,
                       kPasses = 16 / kRowsPerPass;

  __device__ static int index(int row, int col) { return row * kCols + (col ^ (row % 4 * 8)); }

  __device__ static void add_to(float4& sum, float4 term) {
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }

  // Four columns a lane. All old values are asked for before the first is used, to pay their latency once.
  __device__ void write_vectors(const Output& out, int top, int left) const {
    const int lane = threadIdx.x % 32, row = lane / kLanesPerRow, col = lane % kLanesPerRow * 4;
    if (left + col >= out.cols) return;
    char* const first = out.at(top + row, left + col);
    const long long step = kRowsPerPass * out.pitch;
    const int rows_left = out.rows - top - row;
    const float4 bias = {out.bias_at(left + col), out.bias_at(left + col + 1), out.bias_at(left + col + 2),
                         out.bias_at(left + col + 3)};
    const auto sum_of = [&](int pass) {
      float4 sum = *reinterpret_cast<const float4*>(values_ + index(row + pass * kRowsPerPass, col));
      add_to(sum, bias);
      return sum;
    };
    if (out.type == kFloat32) {
      float4 old[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        old[i] = {-0.0f, -0.0f, -0.0f, -0.0f};
        if (out.add && i * kRowsPerPass < rows_left) old[i] = *reinterpret_cast<float4*>(first + i * step);
      }
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        add_to(old[i], sum_of(i));
        if (i * kRowsPerPass < rows_left) *reinterpret_cast<float4*>(first + i * step) = old[i];
      }
      return;
    }
    const bool fp16 = out.type == kFloat16;
    uint2 old[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      old[i] = {};
      if (out.add && i * kRowsPerPass < rows_left) old[i] = *reinterpret_cast<uint2*>(first + i * step);
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      float4 sum = sum_of(i);
      if (out.add) {
        add_to(sum, {widen_16(old[i].x, fp16), widen_16(old[i].x >> 16, fp16), widen_16(old[i].y, fp16),
                     widen_16(old[i].y >> 16, fp16)});
      }
      const uint2 bits = {narrow_pair(sum.x, sum.y, fp16), narrow_pair(sum.z, sum.w, fp16)};
      if (i * kRowsPerPass < rows_left) *reinterpret_cast<uint2*>(first + i * step) = bits;
    }
  }

  // One column a lane, four rows in flight.
  __device__ void write_elements(const Output& out, int top, int left) const {
    const int rows = min(16, out.rows - top);
#pragma unroll 1
    for (int col = threadIdx.x % 32; col < min(kCols, out.cols - left); col += 32) {
      const float bias = out.bias_at(left + col);
#pragma unroll 1
      for (int row = 0; row < rows; row += 4) {
        char* const first = out.at(top + row, left + col);
        float old[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          old[i] = out.add && row + i < rows ? load_element(first + i * out.pitch, out.type) : -0.0f;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float sum = (values_[index(row + i, col)] + bias) + old[i];
          if (row + i < rows) store_element(first + i * out.pitch, out.type, sum);
        }
      }
    }
  }

  const float* values_;
};
