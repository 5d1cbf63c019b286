// What every kernel starts with. There are no includes, because NVRTC ships without headers.
//
// The host defines ELEMENT, the type of the model's weights and products, and PACK, how many elements a thread moves in
// one access. All arithmetic is in f32.

// The upper half of an f32.
struct Bf16 {
  unsigned short bits;
};

// IEEE's half precision.
struct F16 {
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

#ifdef __CUDACC_RTC__
// These stand for the functions of cuda_fp16.h.
__device__ __forceinline__ float half_bits_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ unsigned short float_to_half_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

__device__ __forceinline__ float widen(F16 value) { return half_bits_to_float(value.bits); }
__device__ __forceinline__ void store(F16& place, float value) { place.bits = float_to_half_bits(value); }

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

// A row of a quantised matrix holds its codes and then its scales, as crates/torch/src/quantised lays them out.
constexpr int QUANTISED_BLOCK = 64;
constexpr int HALF_BLOCK = QUANTISED_BLOCK / 2;
// A run is what one thread decodes: a pack from each half of a block. In NF4 those two packs share their bytes.
constexpr int RUNS_PER_BLOCK = HALF_BLOCK / PACK;

// Fills a table in shared memory with the values of NF4's codes. Every thread of the block must call it.
__device__ __forceinline__ void fill_nf4_table(float* table) {
  if (threadIdx.x == 0) {
    const float values[16] = {-1.0f,        -0.6961928f,  -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f,
                              -0.091050036f, 0.0f,         0.0795803f,   0.1609302f,  0.2461123f,   0.33791524f,
                              0.44070983f,  0.562617f,    0.72295684f,  1.0f};
#pragma unroll
    for (int i = 0; i < 16; ++i) table[i] = values[i];
  }
  __syncthreads();
}

// The first column of one `half` of the weights of `run`.
__device__ __forceinline__ long long run_column(long long run, int half) {
  return run / RUNS_PER_BLOCK * QUANTISED_BLOCK + half * HALF_BLOCK + run % RUNS_PER_BLOCK * PACK;
}

// One `half` of the weights of `run`, in a `row` of `depth` columns whose codes have CODE_BITS bits.
template <int CODE_BITS>
__device__ __forceinline__ Pack<float> decode_run(const unsigned char* row, long long depth, long long run, int half,
                                                  const float* table) {
  const float* scales = reinterpret_cast<const float*>(row + depth * CODE_BITS / 8);
  const float scale = scales[CODE_BITS == 4 ? run / RUNS_PER_BLOCK : 0];
  const long long first_byte = CODE_BITS == 4 ? run * PACK : run_column(run, half);
  const Pack<unsigned char> codes = *reinterpret_cast<const Pack<unsigned char>*>(row + first_byte);
  Pack<float> weights;
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    weights.at[i] = scale * (CODE_BITS == 4 ? table[(codes.at[i] >> (4 * half)) & 15] : (float)(signed char)codes.at[i]);
  }
  return weights;
}

// Adds one pack of each of up to ROWS rows, which are `depth` apart, times the weights of each of COLUMNS columns.
template <int ROWS, int COLUMNS>
__device__ __forceinline__ void add_products(float (&sums)[ROWS][COLUMNS], const Pack<float> (&weights)[COLUMNS],
                                             const Element* first, long long depth, long long num_rows) {
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (r >= num_rows) break;
    const Pack<float> values = load_pack(first + r * depth);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
#pragma unroll
      for (int i = 0; i < PACK; ++i) sums[r][c] += values.at[i] * weights[c].at[i];
    }
  }
}

// Adds up a warp's `sums`, and stores those that lie within the output. Every lane of the warp must call it.
template <int ROWS, int COLUMNS>
__device__ __forceinline__ void store_sums(Element* first, long long width, const float (&sums)[ROWS][COLUMNS],
                                           long long num_rows, long long num_columns) {
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (r >= num_rows) break;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const float total = across_lanes<Sum>(sums[r][c]);
      if (threadIdx.x % WARP == 0 && c < num_columns) store(first[r * width + c], total);
    }
  }
}
