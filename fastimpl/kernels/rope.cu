// Rotary position embeddings: y = x cos(angle) + partner(x) (-+sin(angle)), in fp32 and rounded once.
//
// One block takes one token. It puts the token's sines and cosines into shared memory, for all its heads.
// A thread moves two *units* at a time, which are whole packs if the launcher has found that all is aligned,
// and otherwise single elements. Bad cu_seqlens, and a position that has no angles, give NaN.
#include "pack.cuh"

constexpr int kMostThreads = 256;

struct Strided {  // [batch, token, head, column], in elements.
  void* data;
  long long batch, token, head, column;

  template <class T>
  __device__ T* at(int batch_index, int token_index, int head_index, int column_index) const {
    return static_cast<T*>(data) + batch_index * batch + token_index * token + head_index * head +
           column_index * column;
  }
};

struct Rotation {       // As in rope.py.
  const float* angles;  // [positions, rotated]
  const int* offsets;   // Of packed sequences, or null.
  const void* starts;   // Each sequence's first position, or null.
  long long positions;
  int long_starts, sequences, tokens, heads, width, rotated, interleaved, rank, ranks;

  __device__ long long start(int sequence) const {
    if (!starts) return 0;
    return long_starts ? static_cast<const long long*>(starts)[sequence]
                       : static_cast<const int*>(starts)[sequence];
  }

  // The position in its sequence of one of this rank's `rows`.
  __device__ long long position(int row, int rows) const {
    const long long chunk = rows / 2;
    return row + (row < chunk ? rank * chunk : (2 * ranks - 2 - rank) * chunk);
  }

  __device__ bool leads(int column) const { return interleaved ? column % 2 == 0 : column < rotated / 2; }
  __device__ int partner(int column) const {
    return interleaved ? column ^ 1 : column + (leads(column) ? rotated / 2 : -rotated / 2);
  }

  __device__ bool is_bad(int sequence) const {
    const int begin = offsets[sequence], end = offsets[sequence + 1];
    return (sequence == 0 && begin != 0) || end < begin || end > 1ll * tokens * ranks ||
           (ranks > 1 && end % (2 * ranks) != 0);
  }
};

__device__ inline float not_a_number() { return __uint_as_float(0x7fffffff); }

// {cosine, sine}. The angle is reduced in fp64, since sincosf would do it with an array on the stack.
__device__ inline float2 turn_by(float angle) {
  constexpr double kInversePi = 0.3183098861837907, kInversePiRest = -1.9678676675182486e-17;
  const double quarters = rint(2 * kInversePi * angle);
  float sine, cosine;
  sincospif(fma(double(angle), kInversePiRest, fma(double(angle), kInversePi, -0.5 * quarters)), &sine,
            &cosine);
  const int quadrant = static_cast<long long>(quarters) & 3;
  const float2 turn = quadrant % 2 ? float2{-sine, cosine} : float2{cosine, sine};
  return quadrant < 2 ? turn : float2{-turn.x, -turn.y};
}

struct Place {
  long long position;  // Negative if there is none.
  bool rotates;        // The rows after the last packed sequence do not.
};

// All threads of the block call it with the same arguments.
__device__ inline Place place_of(const Rotation& rotation, int batch, int token) {
  int sequence = batch, rows = rotation.tokens;
  if (rotation.offsets) {
    bool bad = false;
    for (int first = 0; first < rotation.sequences; first += blockDim.x) {
      const int other = first + threadIdx.x;
      const bool exists = other < rotation.sequences;
      bad |= exists && rotation.is_bad(other);
      sequence += __syncthreads_count(exists && rotation.offsets[other + 1] <= 1ll * token * rotation.ranks);
    }
    if (__syncthreads_or(bad)) return {-1, true};
    if (sequence == rotation.sequences) return {-1, false};
    token -= rotation.offsets[sequence] / rotation.ranks;
    rows = (rotation.offsets[sequence + 1] - rotation.offsets[sequence]) / rotation.ranks;
  }
  const long long position = rotation.start(sequence) + rotation.position(token, rows);
  return {position < rotation.positions ? position : -1, true};
}

template <class T, bool kPacks>
struct Unit {
  static constexpr int kSize = kPacks ? kPackSize<T> : 1;

  __device__ static Floats<kSize> load(const T* from) {
    if constexpr (kPacks) return unpack<T>(load_global(from));
    if constexpr (!kPacks) return {widen(*from)};
  }
  __device__ static void store(T* to, const Floats<kSize>& values) {
    if constexpr (kPacks) store_global(to, round_to_pack<T>(values));
    if constexpr (!kPacks) *to = narrow<T>(values[0]);
  }
};

template <int kSize>
struct alignas(kSize > 1 ? 16 : 4) Factors : Floats<kSize> {};

// With `transposed` it is the rotation's adjoint, which takes y's gradient to x's.
template <class T, bool kPacks>
__global__ void __launch_bounds__(kMostThreads)
    rotate(const __grid_constant__ Rotation rotation, const __grid_constant__ Strided x,
           const __grid_constant__ Strided y, int transposed) {
  using Mover = Unit<T, kPacks>;
  constexpr int kSize = Mover::kSize;
  extern __shared__ __align__(16) float cosines[];
  float* const sines = cosines + rotation.rotated;  // With the sign that the partner's term has.
  const int batch = blockIdx.x / rotation.tokens, token = blockIdx.x % rotation.tokens;
  const int per_head = ceil_div(rotation.width, 2 * kSize), items = rotation.heads * per_head;

  int head, columns[2];
  Floats<kSize> units[2];
  const auto load = [&](int item) {
    const int index = item % per_head;
    const bool halves = !rotation.interleaved && 2 * index * kSize < rotation.rotated;
    head = item / per_head;
    columns[0] = (halves ? index : 2 * index) * kSize;
    columns[1] = columns[0] + (halves ? rotation.rotated / 2 : kSize);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (columns[i] < rotation.width) units[i] = Mover::load(x.at<T>(batch, token, head, columns[i]));
    }
  };
  if (threadIdx.x < items) load(threadIdx.x);  // It is under way while the angles are worked out.

  const auto [position, rotates] = place_of(rotation, batch, token);
  for (int column = threadIdx.x; column < rotation.rotated; column += blockDim.x) {
    const float2 turn =
        turn_by(position < 0 ? not_a_number() : rotation.angles[position * rotation.rotated + column]);
    cosines[column] = turn.x;
    sines[transposed ? rotation.partner(column) : column] = rotation.leads(column) ? -turn.y : turn.y;
  }
  __syncthreads();

  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    if (item != threadIdx.x) load(item);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (columns[i] >= rotation.width) break;
      Floats<kSize> result = units[i];
      if (rotates && columns[i] < rotation.rotated) {
        const auto cosine = *reinterpret_cast<const Factors<kSize>*>(cosines + columns[i]);
        const auto sine = *reinterpret_cast<const Factors<kSize>*>(sines + columns[i]);
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          const float partner = kPacks && rotation.interleaved ? units[i][(j ^ 1) % kSize] : units[1 - i][j];
          result[j] = fmaf(units[i][j], cosine[j], partner * sine[j]);
        }
      }
      Mover::store(y.at<T>(batch, token, head, columns[i]), result);
    }
  }
}

// The angles' gradient. One block takes one position, and adds over the sequences, then the heads, in order.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    sum_angle_gradients(const __grid_constant__ Rotation rotation, const __grid_constant__ Strided x,
                        const __grid_constant__ Strided dy, float* dangles) {
  for (int column = threadIdx.x; column < rotation.rotated; column += blockDim.x) {
    const long long place = 1ll * blockIdx.x * rotation.rotated + column;
    const float2 turn = turn_by(rotation.angles[place]);
    const float of_partner = rotation.leads(column) ? -turn.x : turn.x;
    float sum = 0;
    for (int sequence = 0; sequence < rotation.sequences; ++sequence) {
      int batch = sequence, first = 0, rows = rotation.tokens;
      if (rotation.offsets) {
        if (rotation.is_bad(sequence)) {
          sum = not_a_number();
          break;
        }
        batch = 0, first = rotation.offsets[sequence] / rotation.ranks;
        rows = rotation.offsets[sequence + 1] / rotation.ranks - first;
      }
      const long long position = blockIdx.x - rotation.start(sequence),
                      late = rotation.position(rows / 2, rows);
      const long long row =
          position < late ? position - rotation.position(0, rows) : position - late + rows / 2;
      if (row < 0 || row >= (position < late ? rows / 2 : rows)) continue;
      for (int head = 0; head < rotation.heads; ++head) {
        const float own = widen(*x.at<T>(batch, first + row, head, column));
        const float partner = widen(*x.at<T>(batch, first + row, head, rotation.partner(column)));
        sum = fmaf(widen(*dy.at<T>(batch, first + row, head, column)),
                   fmaf(own, -turn.y, partner * of_partner), sum);
      }
    }
    dangles[place] = sum;
  }
}

// angles[p][c] = (first + p) / compression * frequencies[c's pair].
template <int = 0>
__global__ void __launch_bounds__(kMostThreads)
    write_angles(float* angles, const float* frequencies, long long count, int pairs, long long first,
                 float compression, int interleaved) {
  const long long index = 1ll * blockIdx.x * kMostThreads + threadIdx.x;
  if (index >= count) return;
  const int column = index % (2 * pairs);
  const float position = first + index / (2 * pairs);
  angles[index] = position / compression * frequencies[interleaved ? column / 2 : column % pairs];
}
