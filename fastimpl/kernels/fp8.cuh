// FP8 arithmetic: the saturating cast, the scale rules, and the cast that other kernels fuse into their
// output.
#pragma once

#include "pack.cuh"

__device__ inline float fp8_max(bool e5m2) { return e5m2 ? 57344.f : 448.f; }

// Two values rounded to nearest even. Anything too large, infinity too, saturates, and NaN becomes 0x7f.
#if __CUDA_ARCH__ >= 890
__device__ inline unsigned cast_pair(float low, float high, bool e5m2) {
  unsigned short pair;
  if (e5m2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
#else
// Ampere has no such instruction. Adding a power of two whose ulp is the FP8 step lets the adder do the
// rounding, and leaves the number of steps in the low bits.
__device__ inline unsigned cast_one(float x, bool e5m2) {
  const unsigned dropped_bits = e5m2 ? 21 : 20, smallest_normal = (e5m2 ? 127 - 14 : 127 - 6) << 23;
  const float size = fminf(fabsf(x), fp8_max(e5m2));
  const unsigned exponent = max(__float_as_uint(size) & 0x7f800000, smallest_normal);
  const unsigned big = exponent + (dropped_bits << 23);
  const unsigned steps = __float_as_uint(size + __uint_as_float(big)) - big;
  const unsigned code = ((exponent - smallest_normal) >> dropped_bits) + steps;
  return x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
}
__device__ inline unsigned cast_pair(float low, float high, bool e5m2) {
  return cast_one(low, e5m2) | cast_one(high, e5m2) << 8;
}
#endif

template <int N>
__device__ inline void cast_scaled(const Floats<N>& x, float scale, bool e5m2, unsigned (&words)[N / 4]) {
  const auto cast_all = [&](bool format) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      words[i / 4] = __byte_perm(cast_pair(x[i] * scale, x[i + 1] * scale, format),
                                 cast_pair(x[i + 2] * scale, x[i + 3] * scale, format), 0x5410);
    }
  };
#if __CUDA_ARCH__ >= 890
  if (e5m2) return cast_all(true);  // One branch for all, where the formats are different instructions.
  cast_all(false);
#else
  cast_all(e5m2);
#endif
}

__device__ inline float decode_fp8(unsigned code, bool e5m2) {
  if (e5m2) return widen(Fp16{static_cast<unsigned short>(code << 8)});
  if ((code & 0x7f) == 0x7f) return __uint_as_float(0x7fffffff);
  return widen(Fp16{static_cast<unsigned short>((code & 0x80) << 8 | (code & 0x7f) << 7)}) * 256.f;
}

// NaN never counts towards an amax.
template <int N>
__device__ inline float fold_amax(float amax, const Floats<N>& x) {
#pragma unroll
  for (int i = 0; i < N; ++i) amax = fmaxf(amax, fabsf(x[i]));
  return amax;
}

// Over each aligned run of `lanes` lanes.
__device__ inline float max_over_lanes(float x, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

// Floats that are not negative order as their bits do, and a maximum is the same in any order.
__device__ inline void publish_amax(float* total, float amax) {
  atomicMax(reinterpret_cast<unsigned*>(total), __float_as_uint(amax));
}

// The scale of current and of blockwise scaling.
struct ScaleRule {
  float epsilon;
  float largest;  // Stands in for an infinite quotient.
  int power_of_2;
  int e5m2;

  __device__ float scale_for(float amax) const {
    if (amax < epsilon) amax = epsilon;
    if (amax == 0 || !isfinite(amax)) return 1;
    const float quotient = fp8_max(e5m2) / amax, scale = isinf(quotient) ? largest : quotient;
    return power_of_2 ? __uint_as_float(__float_as_uint(scale) & 0xff800000) : scale;
  }
};

// MXFP8's shared exponent: that of amax / fp8_max, rounded up.
__device__ inline unsigned mx_exponent(float amax, bool e5m2) {
  const unsigned bits = __float_as_uint(amax * (e5m2 ? 1.f / 57344.f : 1.f / 448.f));
  return bits <= 0x00400000 ? 0 : min((bits + 0x007fffff) >> 23, 254u);
}

// 2^(code - 127). The smallest is a subnormal, and 255 is NaN.
__device__ inline float decode_e8m0(unsigned code) {
  return __uint_as_float(code == 0 ? 0x00400000 : code == 255 ? 0x7fffffff : code << 23);
}

// Lets a kernel record the amax of its output, and cast it with a per-tensor scale that is known beforehand.
// It sees the values after their rounding to T, so fusing changes no bit. Rows must be whole packs.
class Fp8Sink {
 public:
  struct Target {
    Byte* data;  // Null: only the amax is wanted.
    const float* scale;
    float* scale_inv;
    float* amax;  // Null: nothing is wanted.
    long long e5m2;
  };

  __device__ explicit Fp8Sink(const Target& target)
      : target_(target), scale_(target.data ? *target.scale : 1) {}

  template <class T>
  __device__ void put(Pack pack, long long offset) {
    if (!target_.amax) return;
    const Values<T> values = unpack<T>(pack);
    amax_ = fold_amax(amax_, values);
    if (!target_.data) return;
    unsigned words[kPackSize<T> / 4];
    cast_scaled(values, scale_, target_.e5m2, words);
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<unsigned*>(target_.data + offset) = words[0];
    } else {
      *reinterpret_cast<uint2*>(target_.data + offset) = {words[0], words[1]};
    }
  }

  // Whole warps call it.
  __device__ void finish(int thread) const {
    if (!target_.amax) return;
    const float amax = max_over_lanes(amax_, 32);
    if (thread % 32 == 0) publish_amax(target_.amax, amax);
    if (target_.data && thread == 0 && blockIdx.x == 0) *target_.scale_inv = 1.f / scale_;
  }

 private:
  const Target& target_;
  const float scale_;
  float amax_ = 0;
};
