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
