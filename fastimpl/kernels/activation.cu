// out = f(a), or f(a) * b where a and b are the two halves of a row. All in fp32, and rounded once.
//
// The backward pass also sums the columns of its rounded result, in the order of bias_grad.cu.
// The sigmoid uses ex2.approx and rcp.approx, because exact ones would not keep up with memory. Its absolute
// error stays within a few fp32 ulps of 1, but a GPU's bits are then not the simulator's. Any alignment
// works.
#include "fp8.cuh"
#include "slab.cuh"

enum Kind : int { kSigmoid, kSigmoidTimesX, kRelu, kSquaredRelu };  // As in activation.py.

struct Activation {
  Kind kind;
  int gated;
  // The sigmoid's argument is x * (linear + cubic * x^2) * ln 2. GELU's tanh form is one of these.
  float linear, cubic;
  float limit, offset;  // Of the clamped form; infinity and -0 change nothing.
};

// Unlike fminf and fmaxf, these keep NaN.
__device__ inline float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
__device__ inline float at_least(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

__device__ inline float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
__device__ inline float reciprocal_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// f(x) and f'(x). The forward pass leaves the slope for the compiler to drop.
struct Point {
  float value, slope;
};

__device__ inline Point sigmoid_family(const Activation& f, float x) {
  // The cap is far into saturation, and keeps 0 * inf out of the result for a huge x.
  const float square = fminf(x * x, 1e8f), exponent = x * fmaf(f.cubic, square, f.linear);
  // Working from the small side keeps 1 - sigmoid free of cancellation.
  const float ratio = exp2_approx(-fabsf(exponent)), large = reciprocal_approx(1 + ratio),
              small = ratio * large;
  const float sigmoid = exponent < 0 ? small : large;
  const float slope = small * large * (fmaf(3 * f.cubic, square, f.linear) * 0.693147181f);
  if (f.kind == kSigmoid) return {sigmoid, slope};
  return {x * sigmoid, fmaf(x, slope, sigmoid)};
}

__device__ inline Point relu_family(const Activation& f, float x) {
  const float relu = at_least(x, 0);
  if (f.kind == kSquaredRelu) return {relu * relu, 2 * relu};
  return {relu, x <= 0 ? 0.f : 1.f};
}

template <int N>
__device__ inline void evaluate(const Activation& f, const Floats<N>& x, Point (&points)[N]) {
  if (f.kind >= kRelu) {
#pragma unroll
    for (int i = 0; i < N; ++i) points[i] = relu_family(f, x[i]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) points[i] = sigmoid_family(f, x[i]);
  }
}

template <int N>
__device__ inline Floats<N> capped(Floats<N> a, float limit) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] = at_most(a[i], limit);
  return a;
}

__device__ inline float gate(const Activation& f, float b) {
  return at_least(at_most(b, f.limit), -f.limit) + f.offset;
}

// `width` is the output's. With a sink, `out` may be null.
template <class T>
__global__ void __launch_bounds__(kSlabThreads, 4)
    activation_forward(const T* h, long long stride, T* out, long long rows, int width,
                       const __grid_constant__ Activation f, const __grid_constant__ Fp8Sink::Target fp8) {
  constexpr int kForwardRows = 64;
  Slab<T> slab(width);
  const long long top = 1ll * slab.band * kForwardRows;
  slab.cover(top, min(rows - top, 1ll * kForwardRows));
  const Column<const T> a_in = slab.in(h, stride), b_in = slab.in(h + width, stride);
  const Column<T> result = slab.in(out, width);
  Fp8Sink sink(fp8);

  const auto stage = [&](int step, Pack* slot) {
    a_in[step].stage(slot);
    if (f.gated) b_in[step].stage(slot + kNextInput);
  };
  slab.stream(stage, [&](int step, const Pack* slot) {
    Values<T> values = unpack<T>(*slot);
    if (f.gated) values = capped(values, f.limit);
    Point points[kPackSize<T>];
    evaluate(f, values, points);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values[i] = points[i].value;
    if (f.gated) {
      const Values<T> b = unpack<T>(slot[kNextInput]);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) values[i] *= gate(f, b[i]);
    }
    const Pack pack = round_to_pack<T>(values);
    if (out) result[step].store(pack);
    sink.put<T>(pack, (slab.row + step * kSlabWarps) * width + slab.column);
  });
  sink.finish(threadIdx.x);
}

// `width` is that of `dout`. `sums` gets one row for each band of 128 rows; it may be null, as may `dh`.
template <class T>
__global__ void __launch_bounds__(kSlabThreads, 2)
    activation_backward(const T* dout, long long dout_stride, const T* h, long long h_stride, T* dh,
                        void* sums, Dtype sums_dtype, long long rows, int width,
                        const __grid_constant__ Activation f, const __grid_constant__ Fp8Sink::Target fp8) {
  Slab<T> slab(width);
  const long long top = 1ll * slab.band * kSummedRows, dh_width = f.gated ? 2ll * width : width;
  slab.cover(top, min(rows - top, 1ll * kSummedRows));
  const Column<const T> dout_in = slab.in(dout, dout_stride);
  const Column<const T> a_in = slab.in(h, h_stride), b_in = slab.in(h + width, h_stride);
  Fp8Sink sink(fp8);
  const Column<T> da_out = slab.in(dh, dh_width), db_out = slab.in(dh + width, dh_width);
  Values<T> a_sums = {}, b_sums = {};

  const auto stage = [&](int step, Pack* slot) {
    dout_in[step].stage(slot);
    a_in[step].stage(slot + kNextInput);
    if (f.gated) b_in[step].stage(slot + 2 * kNextInput);
  };
  const auto emit = [&](int step, bool second_half, const Values<T>& gradient, Values<T>& column_sums) {
    const Pack pack = round_to_pack<T>(gradient);
    if (dh) (second_half ? db_out : da_out)[step].store(pack);
    sink.put<T>(pack, (slab.row + step * kSlabWarps) * dh_width + second_half * width + slab.column);
    const Values<T> rounded = unpack<T>(pack);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) column_sums[i] += rounded[i];
  };
  slab.stream(stage, [&](int step, const Pack* slot) {
    const Values<T> incoming = unpack<T>(*slot), a = unpack<T>(slot[kNextInput]);
    Point points[kPackSize<T>];
    evaluate(f, capped(a, f.limit), points);
    Values<T> da;
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) da[i] = incoming[i] * points[i].slope;
    if (f.gated) {
      const Values<T> b = unpack<T>(slot[2 * kNextInput]);
      Values<T> db;
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        da[i] *= gate(f, b[i]), db[i] = incoming[i] * points[i].value;
        if (a[i] > f.limit) da[i] = 0;
        if (fabsf(b[i]) > f.limit) db[i] = 0;
      }
      emit(step, true, db, b_sums);
    }
    emit(step, false, da, a_sums);
  });
  sink.finish(threadIdx.x);

  if (!sums) return;
  slab.write_sums(a_sums, sums, sums_dtype, slab.band * dh_width);
  if (!f.gated) return;
  __syncthreads();
  slab.write_sums(b_sums, sums, sums_dtype, slab.band * dh_width + width);
}
