// Column sums, in fp32 and in an order that depends only on a group's own number of rows.
//
// sum_bands adds each band of 128 rows of a group: every eighth row in order, then those 8 sums in order.
// sum_partials adds the bands in the same way, 16 at a stride, and rounds once. Any alignment works.
#include "groups.cuh"
#include "slab.cuh"

template <class T>
__global__ void __launch_bounds__(kSlabThreads)
    sum_bands(const T* dy, long long stride, int width, const __grid_constant__ Splits splits, void* out,
              Dtype out_dtype) {
  if (!splits_valid(splits)) return;
  Slab<T> slab(width);
  const Group group = GroupCursor(splits, kSummedRows).seek_tile(slab.band);
  const int above = (slab.band - group.first_tile) * kSummedRows;
  slab.cover(group.start + above, group.index < splits.count ? min(group.rows - above, kSummedRows) : 0);

  const Column<const T> source = slab.in(dy, stride);
  Values<T> sums = {};
  slab.stream([&](int step, Pack* slot) { source[step].stage(slot); },
              [&](int, const Pack* slot) {
                const Values<T> values = unpack<T>(*slot);
#pragma unroll
                for (int i = 0; i < kPackSize<T>; ++i) sums[i] += values[i];
              });
  slab.write_sums(sums, out, out_dtype, 1ll * slab.band * width);
}

constexpr int kPartialWarps = 16;

// Each row of `partials` stands for `band_rows` rows of a group, and holds `width` sums for `out`, then as
// many for `second_out` if there is one. Bad splits give NaN.
template <int = 0>
__global__ void __launch_bounds__(32 * kPartialWarps)
    sum_partials(const float* partials, int width, const __grid_constant__ Splits splits, int band_rows,
                 void* out, void* second_out, Dtype out_dtype) {
  __shared__ float exchange[kPartialWarps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const unsigned columns = second_out ? 2 * width : width, across = ceil_div(columns, 32);
  const int index = blockIdx.x / across, column = blockIdx.x % across * 32 + lane;

  float sum = __uint_as_float(0x7fffffff);
  if (splits_valid(splits)) {
    const Group group = GroupCursor(splits, band_rows).seek_group(index);
    const int bands = column < columns ? ceil_div(group.rows, band_rows) : 0;
    const float* const top = partials + 1ll * group.first_tile * columns + column;
    sum = 0;
#pragma unroll 4
    for (int band = warp; band < bands; band += kPartialWarps) sum += top[1ll * band * columns];
  }
  exchange[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || column >= columns) return;
#pragma unroll
  for (int other = 1; other < kPartialWarps; ++other) sum += exchange[other][lane];
  const bool second = column >= width;
  store_as(out_dtype, second ? second_out : out, 1ll * index * width + column - (second ? width : 0), sum);
}
