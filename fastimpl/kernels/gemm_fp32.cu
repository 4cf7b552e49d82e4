// The fp32 GEMM, in true fp32: no tensor cores, no TF32, and subnormals are kept. Defines: LAYOUT.
//
// Tile: 128 x 128 x 8, eight warps of 32 x 64, 8 x 8 sums a thread, four stages of cp.async.
// Order of summation: one fused multiply-add after another along K.
// Alignment: none. Elements are copied one by one, which also turns a K-major operand round.

#include "gemm_epilogue.cuh"

constexpr int kTileN = 128, kTileK = 8, kStages = 4, kThreads = 256;
constexpr int kPitch = 128 + 4;  // Spreads 8 values of K from each of 4 rows over all banks.

using OperandTile = float[kTileK][kPitch];

// Copies one operand, four elements a thread. Consecutive lanes read consecutive addresses.
template <bool kKMajor>
class Operand {
 public:
  // `first` and `extent` run along M or N.
  __device__ Operand(const float* matrix, long long ld, int first, int extent, int k_start)
      : from_(matrix + (kKMajor ? (first + down()) * ld + k_start + along()
                                : (k_start + along()) * ld + first + down())),
        ld_(ld),
        extent_(extent) {}

  // Loads the next 8 values of K, of which `k_left` exist. What lies outside the matrix becomes zero.
  __device__ void load_next(OperandTile& tile, int k_left) {
    const unsigned to = shared_address(&tile[along()][down()]);
#pragma unroll
    for (int i = 0; i < 128; i += 32) {
      copy_async_4(to + 4 * i, from_ + (kKMajor ? i * ld_ : i),
                   along() < k_left && down() + i < extent_ ? 4 : 0);
    }
    from_ += kKMajor ? kTileK : kTileK * ld_;
  }

 private:
  __device__ static int down() { return kKMajor ? threadIdx.x / kTileK : threadIdx.x % 32; }
  __device__ static int along() { return kKMajor ? threadIdx.x % kTileK : threadIdx.x / 32; }

  const float* from_;
  const long long ld_;
  const int extent_;
};

// A thread has 2 x 2 blocks of 4 x 4 sums, 16 rows and 32 columns apart, from (row, col) on.
__device__ inline void multiply(float (&sums)[4][4][4], const OperandTile& a, const OperandTile& b, int row,
                                int col) {
#pragma unroll
  for (int k = 0; k < kTileK; ++k) {
    __align__(16) float x[2][4], y[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      *reinterpret_cast<float4*>(x[half]) = *reinterpret_cast<const float4*>(&a[k][row + 16 * half]);
      *reinterpret_cast<float4*>(y[half]) = *reinterpret_cast<const float4*>(&b[k][col + 32 * half]);
    }
#pragma unroll
    for (int n = 0; n < 64; ++n) {
      const int block = n / 16, i = n / 4 % 4, j = n % 4;
      sums[block][i][j] = __fmaf_rn(x[block / 2][i], y[block % 2][j], sums[block][i][j]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) gemm_fp32(const __grid_constant__ Problem p) {
  __shared__ __align__(128) OperandTile stages[kStages][2];
  static_assert(sizeof(stages) >= kThreads / 32 * Patch<32>::kBytes, "the patches reuse the stages");
  __shared__ Tile saved_tile;  // Two blocks an SM leave no registers to carry it through the main loop.
  Tile tile;
  if (!TileWalk(p, LAYOUT == kWgrad, kTileN).next(tile)) return;
  if (threadIdx.x == 0) saved_tile = tile;

  Operand<LAYOUT != kWgrad> a(p.a.at<float>(tile.group), p.lda, tile.row, tile.rows, tile.k_start);
  Operand<LAYOUT == kFprop> b(p.b.at<float>(tile.group), p.ldb, tile.col, tile.cols, tile.k_start);
  const int steps = (tile.k + kTileK - 1) / kTileK;
  const auto load = [&](int step) {
    if (step < steps) {
      a.load_next(stages[unsigned(step) % kStages][0], tile.k - step * kTileK);
      b.load_next(stages[unsigned(step) % kStages][1], tile.k - step * kTileK);
    }
    commit_copies();
  };

  const int warp = threadIdx.x / 32, row = warp / 2 * 32, col = warp % 2 * 64;
  const int lane_row = threadIdx.x % 32 / 8 * 4, lane_col = threadIdx.x % 8 * 4;
  const bool inside = row < tile.rows && col < tile.cols;
  float sums[4][4][4] = {};

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) load(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    load(step + kStages - 1);  // Into the stage that the previous step read.
    const auto& stage = stages[unsigned(step) % kStages];
    if (inside) multiply(sums, stage[0], stage[1], row + lane_row, col + lane_col);
  }
  __syncthreads();

  const Patch<32> patch(reinterpret_cast<char*>(stages), warp);
  patch.write<2, 2>(Output(p, saved_tile), row, col, [&](int block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float (&four)[4] = sums[block][i];
      store_shared(patch.address(lane_row + i, lane_col), four[0], four[1], four[2], four[3]);
    }
  });
}
