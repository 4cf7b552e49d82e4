// FP8 casts: q = cast(x * scale), rowwise and transposed, from one reading of x.
//
// A block stages a tile of 128 x 128 in shared memory and passes over it twice, by rows and by columns.
// Either way a thread casts a run of 16 elements along a line and stores them at once, and 8 lanes share a
// line, so every recipe's block is a group of neighbouring lanes. x may have any alignment. FP8 lines are
// padded to multiples of 16 bytes, and the padding of bytes and of scales is written as zeros.
#include "fp8.cuh"
#include "groups.cuh"

constexpr int kTile = 128;
constexpr int kThreads = 256;
constexpr int kRunSize = 16;
constexpr int kRunsPerLine = kTile / kRunSize;

// As in quantize.py.
enum Scaling : int { kGivenScale, kGivenAmax, kPerLine, kPerTile, kMx };

// Either `count` matrices of `splits.rows` rows each, or one matrix that `splits` cuts into groups.
struct Matrices {
  PerGroup data;
  Splits splits;
  long long stride;  // In elements.
  int columns;
  int count;
  long long cut;
};

// The rowwise or the columnwise form. A line is a row of its data.
struct Form {
  Byte* data;  // Null if this form is not wanted.
  long long line_stride, group_stride;
  void* scales;  // Of blocks, with these strides and extents, in elements.
  long long scale_line_stride, scale_block_stride, scale_group_stride;
  int scale_lines, scale_blocks;
};

// One float for each group.
struct GroupFloats {
  float* data;
  long long stride;
  __device__ float& operator[](int group) const { return data[group * stride]; }
};

// One direction of a tile.
struct Span {
  int start;
  int padded_start;  // Where each group of a cut matrix begins a new block of 128.
  int left;          // To the end of the group or matrix: maybe more than a tile, maybe nothing.
};

struct Tile {
  int group;
  Span rows, columns;

  __device__ explicit Tile(const Matrices& matrices) : group(0), rows{}, columns{} {
    const unsigned across = max(ceil_div(matrices.columns, kTile), 1);
    const int band = blockIdx.x / across, column = blockIdx.x % across * kTile;
    columns = {column, column, matrices.columns - column};
    if (!matrices.cut) {
      const unsigned down = max(ceil_div(matrices.splits.rows, kTile), 1);
      const int row = band % down * kTile;
      group = band / down;
      rows = {row, row, matrices.splits.rows - row};
    } else if (splits_valid(matrices.splits)) {
      const Group found = GroupCursor(matrices.splits, kTile).seek_tile(band);
      if (found.index == matrices.splits.count) return;
      const int above = (band - found.first_tile) * kTile;
      group = found.index;
      rows = {found.start + above, padded_start(found.start, group) + above, found.rows - above};
    }
  }

  __device__ bool empty() const { return rows.left <= 0 || columns.left <= 0; }
};

// The tile in shared memory, swizzled so that neither kind of run meets a bank conflict.
template <class T>
class StagedTile {
 public:
  static constexpr int kPacksPerRow = kTile / kPackSize<T>;
  static constexpr int kRowsPerStep = kThreads / kPacksPerRow;

  // Returns once this thread's packs are there. The others' need a barrier.
  __device__ StagedTile(Pack* packs, const Matrices& matrices, const Tile& tile) : packs_(packs) {
    const int pack = threadIdx.x % kPacksPerRow, column = pack * kPackSize<T>;
    const T* const corner = matrices.data.at<const T>(tile.group) + tile.rows.start * matrices.stride;
    const Column<const T> source(corner + tile.columns.start + column, matrices.stride,
                                 tile.columns.left - column);
    const int rows = column < tile.columns.left ? tile.rows.left : 0;
#pragma unroll 2
    for (int step = 0; step < kTile / kRowsPerStep; ++step) {
      const int row = step * kRowsPerStep + threadIdx.x / kPacksPerRow;
      if (row < rows) {
        source[row].stage(at(row, pack));
      } else {
        *at(row, pack) = {};
      }
    }
    commit_copies();
    wait_for_copies<0>();
  }

  __device__ float amax_of_own_packs(int rows) const {
    float amax = 0;
#pragma unroll 2
    for (int row = threadIdx.x / kPacksPerRow; row < min(rows, kTile); row += kRowsPerStep) {
      amax = fold_amax(amax, unpack<T>(*at(row, threadIdx.x % kPacksPerRow)));
    }
    return amax;
  }

  __device__ Floats<kRunSize> run_of_row(int row, int run) const {
    Floats<kRunSize> x;
#pragma unroll
    for (int first = 0; first < kRunSize; first += kPackSize<T>) {
      const Values<T> values = unpack<T>(*at(row, (run * kRunSize + first) / kPackSize<T>));
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) x[first + i] = values[i];
    }
    return x;
  }

  // The run's elements are kTile apart.
  __device__ const T* run_of_column(unsigned column, int run) const {
    return reinterpret_cast<const T*>(at(run * kRunSize, column / kPackSize<T>)) + column % kPackSize<T>;
  }

 private:
  __device__ Pack* at(unsigned row, unsigned pack) const {
    return packs_ + row * kPacksPerRow + (pack ^ pack / 8 ^ row / kRunSize);
  }

  Pack* const packs_;
};

// A tile as one form sees it: `lines` across, and `along` in the direction in which blocks run.
struct View {
  const Form& form;
  int group;
  Span lines, along;
  int extent;  // How far along a line bytes are written.
  bool cut;

  __device__ View(const Form& form, const Tile& tile, bool transposed, bool cut)
      : form(form),
        group(tile.group),
        lines(transposed ? tile.columns : tile.rows),
        along(transposed ? tile.rows : tile.columns),
        extent(transposed && cut ? kTile : along.left),
        cut(cut) {}

  __device__ Pack* run_at(int line, int run) const {
    const long long offset = group * form.group_stride + (lines.start + line) * form.line_stride;
    return reinterpret_cast<Pack*>(form.data + offset + along.padded_start) + run;
  }
  __device__ bool has_run(int line, int run) const { return line < lines.left && run * kRunSize < extent; }

  template <class Scale>
  __device__ Scale& scale_at(int line, int block) const {
    const long long offset = line * form.scale_line_stride + block * form.scale_block_stride;
    return static_cast<Scale*>(form.scales)[group * form.scale_group_stride + offset];
  }

  // For blocks of one line by kBlock. Below a group of a cut matrix lies the next group, not padding.
  template <int kBlock, class Scale>
  __device__ void write_line_scale(int line, int run, Scale scale) const {
    const bool real = line < lines.left;
    const bool padding = !real && !cut && lines.start + line < form.scale_lines;
    if (run * kRunSize % kBlock || !(real || padding)) return;
    scale_at<Scale>(lines.start + line, (along.padded_start + run * kRunSize) / kBlock) = real ? scale : 0;
  }

  __device__ void write_tile_scale(float scale_inv) const {
    const int block = along.padded_start / kTile + threadIdx.x;
    if (threadIdx.x == 0 || (!cut && along.left <= kTile && block < form.scale_blocks)) {
      scale_at<float>(lines.padded_start / kTile, block) = threadIdx.x == 0 ? scale_inv : 0;
    }
  }
};

// Also the barrier after which the whole tile can be read.
__device__ inline float max_over_block(float x) {
  __shared__ float exchange[kThreads / 32];
  x = max_over_lanes(x, 32);
  if (threadIdx.x % 32 == 0) exchange[threadIdx.x / 32] = x;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kThreads / 32; ++warp) x = fmaxf(x, exchange[warp]);
  return x;
}

// `scale` is the tile's, and unused where lines have their own.
template <class T, bool kTransposed>
__device__ inline void write_form(const StagedTile<T>& staged, const View& view, Scaling scaling,
                                  const ScaleRule& rule, float scale) {
  if (scaling == kPerTile) view.write_tile_scale(1 / scale);
  // A warp takes 4 lines, which is also the multiple to which fp32 scales are padded. MXFP8's fill the tile.
  const int lines = scaling == kMx && !view.cut ? kTile : min(ceil_div(view.lines.left, 4) * 4, kTile);
  const int run = threadIdx.x % kRunsPerLine;
#pragma unroll 1
  for (int line = threadIdx.x / kRunsPerLine; line < lines; line += kThreads / kRunsPerLine) {
    Floats<kRunSize> x;
    if constexpr (kTransposed) {
      const T* const top = staged.run_of_column(line, run);
#pragma unroll
      for (int i = 0; i < kRunSize; ++i) x[i] = widen(top[i * kTile]);
    } else {
      x = staged.run_of_row(line, run);
    }
    if (scaling == kPerLine) {
      scale = rule.scale_for(max_over_lanes(fold_amax(0, x), kRunsPerLine));
      view.write_line_scale<kTile>(line, run, 1 / scale);
    } else if (scaling == kMx) {
      const unsigned exponent = mx_exponent(max_over_lanes(fold_amax(0, x), 2), rule.e5m2);
      scale = decode_e8m0(254 - exponent);
      view.write_line_scale<32>(line, run, Byte(exponent));
    }
    unsigned words[4];
    cast_scaled(x, scale, rule.e5m2, words);
    if (view.has_run(line, run))
      store_global(view.run_at(line, run), {words[0], words[1], words[2], words[3]});
  }
}

struct Job {
  Matrices x;
  Form rowwise, columnwise;
  GroupFloats given;      // The scale or the amax that a per-tensor recipe starts from.
  GroupFloats amax;       // If there is one, max|x| is folded into it.
  GroupFloats scale_inv;  // If there is one, the per-tensor result.
  ScaleRule rule;
};

// With neither form it only records the amax.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) quantize(const __grid_constant__ Job job, Scaling scaling) {
  extern __shared__ Pack shared[];
  const auto tensor_scale = [&](int group) {
    return scaling == kGivenAmax ? job.rule.scale_for(job.given[group]) : job.given[group];
  };
  if (job.scale_inv.data && blockIdx.x == 0) {  // Also for the groups that have no tile.
#pragma unroll 1
    for (int group = threadIdx.x; group < job.x.count; group += kThreads) {
      job.scale_inv[group] = 1 / tensor_scale(group);
    }
  }
  const Tile tile(job.x);
  if (tile.empty()) return;

  float scale = job.scale_inv.data ? tensor_scale(tile.group) : 1;
  const StagedTile<T> staged(shared, job.x, tile);
  if (job.amax.data || scaling == kPerTile) {
    const float amax = max_over_block(staged.amax_of_own_packs(tile.rows.left));
    if (job.amax.data && threadIdx.x == 0) publish_amax(&job.amax[tile.group], amax);
    if (scaling == kPerTile) scale = job.rule.scale_for(amax);
  } else {
    __syncthreads();
  }
  if (job.rowwise.data) {
    write_form<T, false>(staged, View(job.rowwise, tile, false, job.x.cut), scaling, job.rule, scale);
  }
  if (job.columnwise.data) {
    write_form<T, true>(staged, View(job.columnwise, tile, true, job.x.cut), scaling, job.rule, scale);
  }
}

// The columnwise bytes of a recipe whose blocks are the same both ways.
template <int = 0>
__global__ void __launch_bounds__(kThreads)
    transpose_bytes(const __grid_constant__ Matrices rowwise, const __grid_constant__ Form columnwise) {
  extern __shared__ Pack shared[];
  const Tile tile(rowwise);
  if (tile.empty()) return;
  const StagedTile<Byte> staged(shared, rowwise, tile);
  __syncthreads();
  const View view(columnwise, tile, true, rowwise.cut);
  const int run = threadIdx.x % kRunsPerLine;
#pragma unroll 1
  for (int line = threadIdx.x / kRunsPerLine; line < kTile && view.has_run(line, run);
       line += kThreads / kRunsPerLine) {
    const Byte* const top = staged.run_of_column(line, run);
    unsigned words[4] = {};
#pragma unroll
    for (int i = 0; i < kRunSize; ++i) words[i / 4] |= top[i * kTile] << i % 4 * 8;
    store_global(view.run_at(line, run), {words[0], words[1], words[2], words[3]});
  }
}

// out = round(q * scale_inv). `form` gives only the scales, and `out` is contiguous.
template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize(const __grid_constant__ Matrices q, const __grid_constant__ Form form, Scaling scaling,
               bool e5m2, T* out) {
  const Tile tile(q);
  const View view(form, tile, false, q.cut);
  const int run = threadIdx.x % kRunsPerLine, column = tile.columns.start + run * kRunSize;
#pragma unroll 1
  for (int line = threadIdx.x / kRunsPerLine; line < kTile && view.has_run(line, run);
       line += kThreads / kRunsPerLine) {
    const int row = tile.rows.start + line;
    const float scale_inv =
        scaling == kMx ? decode_e8m0(view.scale_at<Byte>(row, column / 32))
                       : view.scale_at<float>(scaling == kPerTile ? tile.rows.padded_start / kTile : row,
                                              column / kTile);
    const Pack pack =
        Row<const Byte>(q.data.at<const Byte>(tile.group) + row * q.stride, q.columns)[column / kRunSize]
            .load();
    const unsigned words[4] = {pack.x, pack.y, pack.z, pack.w};
    const Row<T> result(out + ((q.cut ? 0ll : tile.group) * q.splits.rows + row) * q.columns, q.columns);
#pragma unroll
    for (int first = 0; first < kRunSize; first += kPackSize<T>) {
      Values<T> values;
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        values[i] = decode_fp8(words[(first + i) / 4] >> i % 4 * 8 & 0xff, e5m2) * scale_inv;
      }
      result[(column + first) / kPackSize<T>].store(round_to_pack<T>(values));
    }
  }
}
