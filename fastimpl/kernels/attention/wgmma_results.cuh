// How a consumer warp of the Hopper kernels writes its 16 rows of a result, padding included.
#pragma once

#include "wgmma_block.cuh"

// TMA writes a result of the inputs' type. One in fp32, a part of a sum over ranks, goes out from registers.
struct Result {
  const TensorMap& map;
  const Heads& heads;  // Its data is null unless the result is in fp32.
  int width;
};

// What becomes of a row of sums: it is multiplied by `factor`, or if not `live` replaced by it.
struct RowFactor {
  float factor;
  bool live;

  __device__ float operator()(float sum) const { return live ? sum * factor : factor; }
};

// Whether one of a lane's two rows is real and meets a row of the other side. If not, it has no gradient.
template <bool kKeys>
__device__ inline bool meets_any(const Problem& p, const Ticket& ticket, int warp, int half) {
  const Range met = p.visible<kKeys>(ticket.extent, ticket.first + 16 * warp + lane_row(half));
  return met.begin < met.end;
}

// A buffer for each warp, through which results pass kColumns at a time.
class Staging {
  static constexpr int kColumns = WIDTH == 128 ? 128 : 64;

 public:
  template <int kWidth>
  __device__ void write(const Result& result, const Sums<kWidth>& sums, const RowFactor (&factors)[2],
                        const Ticket& ticket, const Side& side, int warp) const {
    const Rows rows = {ticket.batch, ticket.head, side.start + ticket.first + 16 * warp,
                       side.start + side.rows};
    if (result.heads.data) return write_fp32(result, sums, factors, rows);
    static_assert(kWidth % kColumns == 0);
    const SharedTile<16, kColumns> buffer = buffers_[warp];
#pragma unroll
    for (int column = 0; column < kWidth; column += kColumns) {
      wait_for_stores<0>();
      __syncwarp();
#pragma unroll
      for (int k = 0; k < kColumns / 16; ++k) {
        unsigned words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int i = column / 2 + 8 * k + 2 * j;
          words[j] = narrow_pair(factors[half_of(i)](sums[i]), factors[half_of(i)](sums[i + 1]), FP16);
        }
        store_matrices(buffer.matrices(k), words);
      }
      fence_for_async_proxy();
      __syncwarp();
      if (elect_one()) buffer.store({result.map, result.heads}, rows, column);
      commit_stores();
    }
  }

 private:
  template <int kWidth>
  __device__ static void write_fp32(const Result& result, const Sums<kWidth>& sums,
                                    const RowFactor (&factors)[2], Rows rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = rows.first + lane_row(half), columns = token < rows.end ? result.width : 0;
      float* const row =
          reinterpret_cast<float*>(result.heads.at(rows.batch, token, rows.head)) + lane_column();
#pragma unroll
      for (int i = 2 * half; i < sums.kCount; i += 4)
        store_pair_if(column_of(i) < columns, row + column_of(i), factors[half](sums[i]),
                      factors[half](sums[i + 1]));
    }
  }

  TileSlots<16, kColumns, kConsumerWarps> buffers_;
};
