// Copy, cast, add and fill: dst = round(src), or dst = round(dst + src) with the sum in fp32.
//
// A thread moves one run of 8 elements, with 16-byte accesses where the run is dense and aligned. Dtypes are
// run-time switches. Any size, stride and alignment works.
#include "groups.cuh"
#include "pack.cuh"

constexpr int kThreads = 256;
constexpr int kRunSize = 8;
constexpr int kMaxDims = 6;
using Run = Floats<kRunSize>;

struct Place {
  char* address;
  long long stride;  // In bytes.
  Dtype dtype;
};

template <class T>
__device__ inline bool is_dense(const Place& place, int count) {
  return sizeof(T) > 1 && count == kRunSize && place.stride == sizeof(T) && is_aligned(place.address);
}

template <class T>
__device__ inline Run load_run(const Place& place, int count) {
  Run run;
  if constexpr (sizeof(T) > 1) {
    if (is_dense<T>(place, count)) {
#pragma unroll
      for (int first = 0; first < kRunSize; first += kPackSize<T>) {
        const Values<T> values = unpack<T>(load_global(place.address + first * sizeof(T)));
#pragma unroll
        for (int i = 0; i < kPackSize<T>; ++i) run[first + i] = values[i];
      }
      return run;
    }
  }
#pragma unroll
  for (int i = 0; i < kRunSize; ++i) {
    run[i] = widen(i < count ? *reinterpret_cast<const T*>(place.address + i * place.stride) : T{});
  }
  return run;
}

template <class T>
__device__ inline void store_run(const Place& place, int count, const Run& run) {
  if constexpr (sizeof(T) > 1) {
    if (is_dense<T>(place, count)) {
#pragma unroll
      for (int first = 0; first < kRunSize; first += kPackSize<T>) {
        Values<T> values;
#pragma unroll
        for (int i = 0; i < kPackSize<T>; ++i) values[i] = run[first + i];
        store_global(place.address + first * sizeof(T), round_to_pack<T>(values));
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kRunSize; ++i) {
    if (i < count) *reinterpret_cast<T*>(place.address + i * place.stride) = narrow<T>(run[i]);
  }
}

template <class Action>
__device__ inline void with_element_type(Dtype dtype, Action action) {
  if (dtype == kFp32) {
    action(float{});
  } else if (dtype == kBf16) {
    action(Bf16{});
  } else if (dtype == kFp16) {
    action(Fp16{});
  } else {
    action(Byte{});
  }
}

__device__ inline Run load(const Place& place, int count) {
  Run run;
  with_element_type(place.dtype, [&](auto element) { run = load_run<decltype(element)>(place, count); });
  return run;
}

__device__ inline void store(const Place& place, int count, Run run, bool add) {
  if (add) {
    const Run old = load(place, count);
#pragma unroll
    for (int i = 0; i < kRunSize; ++i) run[i] += old[i];
  }
  with_element_type(place.dtype, [&](auto element) { store_run<decltype(element)>(place, count, run); });
}

struct Dim {
  long long size, dst_stride, src_stride;  // Strides are in bytes.
};

struct Layout {
  Dim inner;            // The dimension that is cut into runs.
  Dim outer[kMaxDims];  // Fastest first. One of them steps from run to run.
  long long runs;
  int dims, run_dim;
  Dtype dst_dtype, src_dtype;
};

// With no `src`, every element is `value`.
template <int = 0>
__global__ void __launch_bounds__(kThreads)
    copy_strided(char* dst, char* src, const __grid_constant__ Layout layout, float value, bool add) {
  unsigned long long index = 1ull * blockIdx.x * kThreads + threadIdx.x;
  if (index >= layout.runs) return;
  Place to = {dst, layout.inner.dst_stride, layout.dst_dtype};
  Place from = {src, layout.inner.src_stride, layout.src_dtype};
  int count = 0;
#pragma unroll 1
  for (int dim = 0; dim < layout.dims; ++dim) {
    const Dim& outer = layout.outer[dim];
    long long coordinate = index;
    if (dim + 1 < layout.dims) {
      index /= outer.size;
      coordinate -= index * outer.size;
    }
    to.address += coordinate * outer.dst_stride;
    from.address += coordinate * outer.src_stride;
    if (dim == layout.run_dim) count = min(layout.inner.size - coordinate * kRunSize, 1ll * kRunSize);
  }
  store(to, count, src ? load(from, count) : Run{{value, value, value, value, value, value, value, value}},
        add);
}

__device__ inline Place dense_place(char* data, Dtype dtype, long long first) {
  const int size = dtype == kFp32 ? 4 : 2;
  return {data + first * size, size, dtype};
}

// Contiguous float tensors. Each word of `shapes` is 16 * elements + 4 * the dst's dtype + the src's dtype.
template <int = 0>
__global__ void __launch_bounds__(kThreads)
    copy_many(PerGroup dsts, PerGroup srcs, PerGroup shapes, unsigned blocks_per_tensor, bool add) {
  const int tensor = blockIdx.x / blocks_per_tensor;
  const long long shape = shapes.value(tensor), size = shape >> 4;
  char *const dst = dsts.at<char>(tensor), *const src = srcs.at<char>(tensor);
  const long long step = 1ll * blocks_per_tensor * kThreads * kRunSize;
  long long first = (1ll * (blockIdx.x % blocks_per_tensor) * kThreads + threadIdx.x) * kRunSize;
#pragma unroll 1
  for (; first < size; first += step) {
    const int count = min(size - first, 1ll * kRunSize);
    const Run run = load(dense_place(src, Dtype(shape & 3), first), count);
    store(dense_place(dst, Dtype(shape >> 2 & 3), first), count, run, add);
  }
}
