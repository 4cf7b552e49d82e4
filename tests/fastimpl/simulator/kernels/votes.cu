// CUDA's own intrinsics as a witness, for the votes that neither Triton nor CUB emits. NVRTC chooses the
// instructions, and the answers are those of the programming guide.
#include "test.cuh"

KERNEL votes(const int* flags, int* answers) {
  const int flag = flags[threadIdx.x];
  int* const mine = answers + 5 * threadIdx.x;
  mine[0] = __syncthreads_count(flag);
  mine[1] = __syncthreads_or(flag) != 0;
  mine[2] = __syncthreads_and(flag) != 0;
  mine[3] = __any_sync(~0u, flag) != 0;
  mine[4] = __all_sync(~0u, flag) != 0;
}

// Likewise for a counter in global memory, flags in shared memory, and a warp's maximum.
KERNEL tallies(const u32* values, u32* total, u32* answers) {
  __shared__ u32 flags;
  const u32 value = values[threadIdx.x];
  if (threadIdx.x == 0) flags = 0;
  __syncthreads();
  atomicAdd(total, value);
  atomicOr(&flags, 1u << value % 32);
  __syncthreads();
  answers[2 * threadIdx.x] = flags;
  answers[2 * threadIdx.x + 1] = __reduce_max_sync(~0u, value);
}
