// What every kernel starts with. There are no includes, because NVRTC ships without headers.
//
// The host defines ELEMENT, the type of the model's weights and products, and PACK, how many elements a thread moves in
// one access. All arithmetic is in f32.

// The upper half of an f32.
struct Bf16 {
  unsigned short bits;
};

using Element = ELEMENT;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// Stands in for minus infinity. Unlike infinity, it gives no NaN when it is subtracted from itself or multiplied by 0.
constexpr float VERY_LOW = -1e30f;

__device__ __forceinline__ float widen(float value) { return value; }

__device__ __forceinline__ float widen(Bf16 value) { return __uint_as_float((unsigned)value.bits << 16); }

__device__ __forceinline__ void store(float& place, float value) { place = value; }

// Rounds to the nearest, and ties to even.
__device__ __forceinline__ void store(Bf16& place, float value) {
  const unsigned bits = __float_as_uint(value);
  const unsigned rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  // Rounding could carry a NaN's payload into its sign, and leave a number.
  const bool is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
  place.bits = (unsigned short)(is_nan ? 0x7fc0u : rounded);
}

// Neighbouring elements, aligned so that they move in accesses of up to 16 bytes.
template <typename T>
struct alignas(sizeof(T) * PACK < 16 ? sizeof(T) * PACK : 16) Pack {
  T at[PACK];
};

template <typename T>
__device__ __forceinline__ Pack<float> load_pack(const T* first) {
  const Pack<T> stored = *reinterpret_cast<const Pack<T>*>(first);
  Pack<float> values;
#pragma unroll
  for (int i = 0; i < PACK; ++i) values.at[i] = widen(stored.at[i]);
  return values;
}

template <typename T>
__device__ __forceinline__ void store_pack(T* first, const Pack<float>& values) {
  Pack<T> stored;
#pragma unroll
  for (int i = 0; i < PACK; ++i) store(stored.at[i], values.at[i]);
  *reinterpret_cast<Pack<T>*>(first) = stored;
}

struct Sum {
  __device__ __forceinline__ static float of(float a, float b) { return a + b; }
};

struct Max {
  __device__ __forceinline__ static float of(float a, float b) { return fmaxf(a, b); }
};

// Combines the values of each WIDTH neighbouring lanes, and gives the result to all of them.
// Every lane of the warp must call it.
template <typename Operation, int WIDTH = WARP>
__device__ __forceinline__ float across_lanes(float value) {
#pragma unroll
  for (int distance = WIDTH / 2; distance > 0; distance /= 2) {
    value = Operation::of(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Combines the values of a whole block, and gives the same bits to every thread. Every thread must call it.
template <typename Operation>
__device__ __forceinline__ float across_block(float value) {
  __shared__ float by_warp[WARP];
  value = across_lanes<Operation>(value);
  if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  float result = by_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / WARP; ++warp) result = Operation::of(result, by_warp[warp]);
  // The next call overwrites the array.
  __syncthreads();
  return result;
}

__device__ __forceinline__ float inverse_rms(float sum_of_squares, long long count, double eps) {
  return rsqrtf(sum_of_squares / (float)count + (float)eps);
}

__device__ __forceinline__ float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }

// The gate of an MLP is x sigmoid(f(x)). For SiLU f is x itself, and for GELU's approximation by tanh it is a cubic.
struct GateInner {
  float value;
  // x times the slope of f.
  float scaled_slope;
};

__device__ __forceinline__ GateInner gate_inner(float x, bool is_gelu) {
  if (!is_gelu) return {x, x};
  const float linear = 1.5957691f;
  const float cubic = 0.044715f * linear;
  return {x * (linear + cubic * x * x), x * (linear + 3.0f * cubic * x * x)};
}

// Two dimensions of a head that rotate together, and their angle.
struct RotaryPair {
  long long first;
  long long second;
  float cosine;
  float sine;
};

// Pair `i` of a head whose first `rotary_dim` dimensions rotate. The others are paired too, with an angle of 0.
__device__ __forceinline__ RotaryPair rotary_pair(long long i, const float* cosines, const float* sines,
                                                  long long rotary_dim) {
  const long long half = rotary_dim / 2;
  if (i >= half) return {2 * i, 2 * i + 1, 1.0f, 0.0f};
  // The second half of the sines is the one that is not negated.
  return {i, half + i, cosines[half + i], sines[half + i]};
}
