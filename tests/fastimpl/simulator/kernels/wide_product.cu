// d[64, N] = a[64, 16] b[N, 16]^T by one wgmma, for an N that is no power of two, as Triton's are.
// Defines: N, FORM, SUMS, which lists the N / 2 registers `sum0`, `sum1` and so on, and STORES, a STORE of
// each.
#include "test.cuh"

#define TEXT(...) #__VA_ARGS__
#define SPELLED(...) TEXT(__VA_ARGS__)

KERNEL wide_product(const u32* a, const u32* b, float* d) {
  __shared__ alignas(128) u32 a_rows[64 * 8], b_rows[N * 8];
  for (int i = threadIdx.x; i < 64 * 8; i += 128) a_rows[word_of(i / 8, i % 8)] = a[i];
  for (int i = threadIdx.x; i < N * 8; i += 128) b_rows[word_of(i / 8, i % 8)] = b[i];
  proxy_fence();
  __syncthreads();
  asm volatile(".reg .f32 " SPELLED(SUMS) ";");
  wgmma_fence();
  asm volatile("wgmma.mma_async.sync.aligned." SPELLED(FORM) " {" SPELLED(
                   SUMS) "}, %0, %1, 0, 1, 1, 0, 0;" ::"l"(descriptor(a_rows)),
               "l"(descriptor(b_rows))
               : "memory");
  wgmma_commit();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#define STORE(i)                                                                                  \
  asm volatile("st.f32 [%0], sum" #i ";" ::"l"(d + (16 * warp + lane / 4 + 8 * (i / 2 % 2)) * N + \
                                               8 * (i / 4) + 2 * (lane % 4) + i % 2)              \
               : "memory");
  STORES
}
