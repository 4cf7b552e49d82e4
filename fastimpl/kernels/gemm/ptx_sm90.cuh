// The inline PTX of the Hopper GEMM kernels: mbarrier, TMA and wgmma. Shared addresses are 32-bit.
#pragma once

// The driver's opaque description of a tensor. It must be a __grid_constant__ kernel parameter.
struct alignas(64) TensorMap {
  unsigned long long words[16];
};

// True in one lane of a converged warp.
__device__ inline bool elect_one() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int kRegisters>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

__device__ inline void barrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
__device__ inline void fence_for_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void barrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void barrier_arrive_expecting(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
__device__ inline void barrier_wait(unsigned barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred p;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Copies the box at `corner`. Elements outside the tensor, on either side, arrive as zeros and are counted.
__device__ inline void copy_box(unsigned to, const TensorMap& map, int4 corner, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier)
      : "memory");
}

// Writes the box at `corner`, but for the elements that lie outside the tensor.
__device__ inline void store_box(const TensorMap& map, int4 corner, unsigned from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(from)
      : "memory");
}

// Likewise, but L2 adds the box to what is there, in the map's type.
__device__ inline void add_box(const TensorMap& map, int4 corner, unsigned from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(from)
      : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but this thread's last kPending groups of stores have read their shared memory.
template <int kPending>
__device__ inline void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ inline void store_matrices(unsigned to, const unsigned (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

// Describes to wgmma a matrix in rows of 128 bytes with the 128-byte swizzle, whose pattern repeats every
// 1,024 bytes. `box_stride` is the distance to the next 64 values of M or N, and counts only if those are
// the contiguous dimension.
__device__ inline unsigned long long matrix_descriptor(unsigned address, unsigned offset,
                                                       unsigned box_stride) {
  const unsigned low = ((address & 0x3ffff) >> 4 | box_stride >> 4 << 16) + offset / 16,
                 high = 1024 >> 4 | 1u << 30;
  return static_cast<unsigned long long>(high) << 32 | low;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving a read or a write of
// these accumulators across the neighbouring fence or wait.
template <int kCount>
__device__ inline void pin_registers(float* d) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

#define WGMMA_NAMES_32                                                     \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_64                                                               \
  WGMMA_NAMES_32                                                                     \
  ", "                                                                               \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES_128                                                                          \
  WGMMA_NAMES_64                                                                                 \
  ", "                                                                                           \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "             \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "             \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_16(i) WGMMA_4(i), WGMMA_4(i + 4), WGMMA_4(i + 8), WGMMA_4(i + 12)
#define WGMMA_32(i) WGMMA_16(i), WGMMA_16(i + 16)
#define WGMMA_64(i) WGMMA_32(i), WGMMA_32(i + 32)
#define WGMMA_128(i) WGMMA_64(i), WGMMA_64(i + 64)

// The inputs are numbered on from the `count` accumulators, so each width spells them differently.
#define WGMMA(form, count, descriptors, adds, transposes)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds                                                     \
               ", 0;\n"                                                                                   \
               "wgmma.mma_async.sync.aligned." form " {" WGMMA_NAMES_##count "}, " descriptors            \
                                                                             ", p, 1, 1" transposes "; }" \
               : WGMMA_##count(0)                                                                         \
               : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(kTransposeA)), "n"(int(kTransposeB))       \
               : "memory")
#define WGMMA_16_BIT(type)                                                                              \
  if constexpr (kN == 64) WGMMA("m64n64k16.f32." type "." type, 32, "%32, %33", "%34", ", %35, %36");   \
  if constexpr (kN == 128) WGMMA("m64n128k16.f32." type "." type, 64, "%64, %65", "%66", ", %67, %68"); \
  if constexpr (kN == 256) WGMMA("m64n256k16.f32." type "." type, 128, "%128, %129", "%130", ", %131, %132");
#define WGMMA_FP8(a_type)                                                                      \
  if constexpr (kN == 64) WGMMA("m64n64k32.f32." a_type ".e4m3", 32, "%32, %33", "%34", "");   \
  if constexpr (kN == 128) WGMMA("m64n128k32.f32." a_type ".e4m3", 64, "%64, %65", "%66", ""); \
  if constexpr (kN == 256) WGMMA("m64n256k32.f32." a_type ".e4m3", 128, "%128, %129", "%130", "");

// d[64 x kN] (+)= a[64 x 16] * b[kN x 16]^T. An operand is transposed if K is not its contiguous dimension.
template <int kN, bool kFp16, bool kTransposeA, bool kTransposeB>
__device__ inline void wgmma(float* d, unsigned long long a, unsigned long long b, bool accumulate) {
  static_assert(kN == 64 || kN == 128 || kN == 256);
  if constexpr (kFp16) {
    WGMMA_16_BIT("f16")
  } else {
    WGMMA_16_BIT("bf16")
  }
}

// d[64 x kN] (+)= a[64 x 32] * b[kN x 32]^T, where b is E4M3 and both are K-major.
template <int kN, bool kE5m2>
__device__ inline void wgmma_fp8(float* d, unsigned long long a, unsigned long long b, bool accumulate) {
  static_assert(kN == 64 || kN == 128 || kN == 256);
  constexpr bool kTransposeA = false, kTransposeB = false;
  if constexpr (kE5m2) {
    WGMMA_FP8("e5m2")
  } else {
    WGMMA_FP8("e4m3")
  }
}
