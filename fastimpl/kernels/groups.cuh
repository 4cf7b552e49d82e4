// How a kernel finds its group: the rows that it covers, and its pointers. groups.py packs these structs.
#pragma once

// One 64-bit value for each group: from a table in device memory, or else base + group * stride.
struct PerGroup {
  const unsigned long long* table;
  unsigned long long base;  // Beside a table, its smallest entry.
  unsigned long long stride;

  __device__ unsigned long long value(int group) const {
    return table ? table[group] : base + group * stride;
  }

  template <class T>
  __device__ T* at(int group) const {
    return static_cast<T*>(__cvta_global_to_generic(value(group)));
  }
};

// `rows` rows, cut into `count` consecutive groups.
struct Splits {
  const char* sizes;  // Null: every group has `even` rows, but for a shorter last one.
  long long stride;   // In bytes.
  int count;
  int rows;
  int even;
  short wide;     // Sizes are int64, not int32.
  short trusted;  // The host has checked them.

  __device__ long long size(int group) const {
    if (!sizes) return min(even, rows - group * even);
    const char* entry = sizes + group * stride;
    return wide ? *reinterpret_cast<const long long*>(entry) : *reinterpret_cast<const int*>(entry);
  }
};

struct Group {
  int index;
  int start;  // Its first row.
  int rows;
  int first_tile;  // How many row tiles the groups before it have.
};

// Where a group begins in a columnwise FP8 tensor. Each begins a new block of 128, and this needs no scan.
__device__ inline int padded_start(int start, int group) { return (start / 128 + group) * 128; }

// Whether no size is negative and they add up. Whole warps call this, before they rely on any size.
__device__ inline bool splits_valid(const Splits& splits) {
  if (splits.trusted) return true;
  // Sums saturate just above the right total, so that no sizes can wrap round to it.
  const unsigned too_many = splits.rows + 1u;
  unsigned total = 0;
#pragma unroll 1
  for (int group = threadIdx.x % 32; group < splits.count; group += 32) {
    const unsigned long long size = splits.size(group);
    total = min(total + (size < too_many ? unsigned(size) : too_many), too_many);
  }
#pragma unroll 1
  for (int lanes = 16; lanes; lanes /= 2) total = min(total + __shfl_xor_sync(~0u, total, lanes), too_many);
  return __ballot_sync(~0u, total == splits.rows);  // The vote tells the compiler that the lanes agree.
}

// Walks forward over valid splits, 32 groups a step. Whole warps call it, with targets that never decrease.
class GroupCursor {
 public:
  __device__ GroupCursor(const Splits& splits, int tile_rows)
      : splits_(splits), tile_rows_(tile_rows), group_{0, 0, int(splits.size(0)), 0} {}

  // The group that holds this row tile, where each group begins a new tile. Past the end, index == count.
  __device__ Group seek_tile(int tile) {
    while (group_.index < splits_.count && tile >= group_.first_tile + tiles(group_.rows)) {
      advance([&](int, int end_tile) { return end_tile <= tile; });
    }
    return group_;
  }

  __device__ Group seek_group(int index) {
    while (group_.index < min(index, splits_.count)) {
      advance([&](int candidate, int) { return candidate < index; });
    }
    return group_;
  }

 private:
  __device__ int tiles(int rows) const { return (unsigned(rows) + tile_rows_ - 1) / unsigned(tile_rows_); }

  // Steps over those of the next 31 groups that lie before the target. The 32nd lane only supplies a size.
  template <class Before>
  __device__ void advance(Before before) {
    const int lane = threadIdx.x % 32, index = group_.index + lane;
    const int rows = index < splits_.count ? int(splits_.size(index)) : 0;
    int row_sum = rows, tile_sum = tiles(rows);
#pragma unroll 1
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      const int more_rows = __shfl_up_sync(~0u, row_sum, lanes),
                more_tiles = __shfl_up_sync(~0u, tile_sum, lanes);
      if (lane >= lanes) row_sum += more_rows, tile_sum += more_tiles;
    }
    const bool passed = lane < 31 && index < splits_.count && before(index, group_.first_tile + tile_sum);
    const int steps = __popc(__ballot_sync(~0u, passed));
    group_.index += steps;
    group_.start += __shfl_sync(~0u, row_sum, steps - 1);
    group_.first_tile += __shfl_sync(~0u, tile_sum, steps - 1);
    group_.rows = __shfl_sync(~0u, rows, steps);
  }

  const Splits& splits_;
  const int tile_rows_;
  Group group_;
};
