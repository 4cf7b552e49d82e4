// Writes a piece of a table from the kernel's own arguments, which a CUDA graph keeps and replays.

struct Words {
  unsigned long long word[WORDS];
};

extern "C" __global__ void write_table(unsigned long long* table, int count,
                                       const __grid_constant__ Words words) {
  if (threadIdx.x < count) table[threadIdx.x] = words.word[threadIdx.x];
}
