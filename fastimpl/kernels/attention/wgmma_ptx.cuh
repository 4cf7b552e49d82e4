// The inline PTX that the Hopper attention kernels need beyond the GEMM's.
#pragma once

#include "gemm/ring.cuh"

using Descriptor = unsigned long long;

__device__ inline void prefetch_box(const TensorMap& map, int4 corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w));
}

// As assembly, so that it is one predicated instruction and not a branch.
__device__ inline void store_pair_if(bool wanted, float* to, float x, float y) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(int(wanted)),
      "l"(__cvta_generic_to_global(to)), "f"(x), "f"(y)
      : "memory");
}

// One arrival for the whole warp. As a branch, it could end up in a loop's back edge, and ptxas would then
// take all of that loop for divergent.
__device__ inline void arrive_as_warp(unsigned barrier) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier)
      : "memory");
}

// A named barrier between two warpgroups, of which one waits and the other does not.
__device__ inline void wait_for_warpgroup(int name) {
  asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory");
}
__device__ inline void signal_warpgroup(int name) {
  asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory");
}

__device__ inline float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// d[64 x kN] (+)= a[64 x 16] * b[kN x 16]^T, with a in shared memory or in registers.
template <int kN>
struct Wgmma;

#if FP16
#define WGMMA_TYPES "k16.f32.f16.f16"
#else
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#endif

#define SUM_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SUM_NAMES_48 SUM_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUM_NAMES_64 WGMMA_NAMES_32
#define SUM_NAMES_96 \
  SUM_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SUM_NAMES_128 WGMMA_NAMES_64
#define SUM_NAMES_192                                                                \
  SUM_NAMES_128                                                                      \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUM_NAMES_256 WGMMA_NAMES_128

#define SUMS_OF_32 WGMMA_16(0)
#define SUMS_OF_48 WGMMA_16(0), WGMMA_4(16), WGMMA_4(20)
#define SUMS_OF_64 WGMMA_32(0)
#define SUMS_OF_96 WGMMA_32(0), WGMMA_16(32)
#define SUMS_OF_128 WGMMA_64(0)
#define SUMS_OF_192 WGMMA_64(0), WGMMA_32(64)
#define SUMS_OF_256 WGMMA_128(0)

#define WGMMA_HEAD(n, accumulate)                \
  "{ .reg .pred p; setp.ne.b32 p, %" #accumulate \
  ", 0;\n"                                       \
  "wgmma.mma_async.sync.aligned.m64n" #n WGMMA_TYPES " {" SUM_NAMES_##n "}, "

// The inputs are numbered on from the sums, so each width is given the next seven numbers.
#define WGMMA_OF_WIDTH(n, i0, i1, i2, i3, i4, i5, i6)                                                       \
  template <>                                                                                               \
  struct Wgmma<n> {                                                                                         \
    template <bool kTransposeB>                                                                             \
    __device__ static void run(float* d, Descriptor a, Descriptor b, bool accumulate) {                     \
      asm volatile(WGMMA_HEAD(n, i0) "%" #i1 ", %" #i2 ", p, 1, 1, 0, %" #i3 "; }"                          \
                   : SUMS_OF_##n                                                                            \
                   : "r"(int(accumulate)), "l"(a), "l"(b), "n"(int(kTransposeB))                            \
                   : "memory");                                                                             \
    }                                                                                                       \
    template <bool kTransposeB>                                                                             \
    __device__ static void run(float* d, const unsigned (&a)[4], Descriptor b, bool accumulate) {           \
      asm volatile(                                                                                         \
          WGMMA_HEAD(n, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, %" #i6 "; }"      \
          : SUMS_OF_##n                                                                                     \
          : "r"(int(accumulate)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kTransposeB)) \
          : "memory");                                                                                      \
    }                                                                                                       \
  };

WGMMA_OF_WIDTH(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_OF_WIDTH(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA_OF_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_OF_WIDTH(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA_OF_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_OF_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA_OF_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)
