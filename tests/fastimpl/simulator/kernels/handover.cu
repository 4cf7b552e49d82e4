// Forms that no compiler at hand emits, written from the PTX ISA apart from the shipped kernels.
#include "test.cuh"

// The second warp prefetches a box and hands values to the first, without waiting for it.
KERNEL handover(const __grid_constant__ TensorMap map, const int* values, int* out) {
  __shared__ int slots[32];
  if (threadIdx.x >= 32) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, 0, 0, 0}];" ::"l"(&map) : "memory");
    slots[63 - threadIdx.x] = values[threadIdx.x - 32];
    asm volatile("bar.arrive 1, 64;" ::: "memory");
  } else {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    out[threadIdx.x] = slots[threadIdx.x];
  }
}
