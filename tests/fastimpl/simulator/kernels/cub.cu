// NVIDIA's CUB library as a witness, for the votes and shuffles that Triton does not emit.
#include <cub/warp/warp_reduce.cuh>

#include "test.cuh"

KERNEL segmented_sums(const int* values, const int* heads, int* sums) {
  __shared__ cub::WarpReduce<int>::TempStorage storage;
  sums[threadIdx.x] = cub::WarpReduce<int>(storage).HeadSegmentedSum(values[threadIdx.x], heads[threadIdx.x]);
}
