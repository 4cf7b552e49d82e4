// The smallest kernel that proves the way from source to result: compiler, cache, launch and simulator.
extern "C" __global__ void count_up(int* out) { out[threadIdx.x] = threadIdx.x; }
