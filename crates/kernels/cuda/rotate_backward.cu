// The backward pass of `rotate`: joins the gradients of queries, keys and values into that of the fused projection.
//
// A block takes `tokens_per_block` tokens, and its warps share their heads out. The gradients of the norms' weights are
// summed in shared memory first, [2, head_dim], since every head adds to the same few numbers.

extern __shared__ __align__(16) unsigned char dynamic_shared[];

// The gradients of two dimensions that rotate together, as they were before the rotation.
struct Pair {
  float first;
  float second;
};

template <typename T>
__device__ __forceinline__ Pair rotate_back(const T* gradient, const RotaryPair& pair) {
  const float first = widen(gradient[pair.first]);
  const float second = widen(gradient[pair.second]);
  return {first * pair.cosine + second * pair.sine, second * pair.cosine - first * pair.sine};
}

// One warp's work on a query or a key. `input`, `norm` and `d_norm` matter only if the head was normalised.
template <typename T>
__device__ __forceinline__ void head_backward(const T* gradient, const float* cosines, const float* sines,
                                              const Element* input, const Element* norm, float* d_norm,
                                              Element* d_input, long long head_dim, long long rotary_dim, double eps) {
  const int lane = threadIdx.x % WARP;
  const long long half = head_dim / 2;
  if (!norm) {
    for (long long i = lane; i < half; i += WARP) {
      const RotaryPair pair = rotary_pair(i, cosines, sines, rotary_dim);
      const Pair d = rotate_back(gradient, pair);
      store(d_input[pair.first], d.first);
      store(d_input[pair.second], d.second);
    }
    return;
  }

  float squares = 0.0f;
  float products = 0.0f;
  for (long long i = lane; i < half; i += WARP) {
    const RotaryPair pair = rotary_pair(i, cosines, sines, rotary_dim);
    const Pair d = rotate_back(gradient, pair);
    const float first = widen(input[pair.first]);
    const float second = widen(input[pair.second]);
    squares += first * first + second * second;
    products += first * d.first * widen(norm[pair.first]) + second * d.second * widen(norm[pair.second]);
  }
  const float scale = inverse_rms(across_lanes<Sum>(squares), head_dim, eps);
  const float projection = across_lanes<Sum>(products) * scale / (float)head_dim;

  for (long long i = lane; i < half; i += WARP) {
    const RotaryPair pair = rotary_pair(i, cosines, sines, rotary_dim);
    const Pair d = rotate_back(gradient, pair);
    const float first = widen(input[pair.first]) * scale;
    const float second = widen(input[pair.second]) * scale;
    store(d_input[pair.first], (d.first * widen(norm[pair.first]) - first * projection) * scale);
    store(d_input[pair.second], (d.second * widen(norm[pair.second]) - second * projection) * scale);
    atomicAdd(d_norm + pair.first, d.first * first);
    atomicAdd(d_norm + pair.second, d.second * second);
  }
}

extern "C" __global__ void rotate_backward(const Element* d_queries, const float* d_keys, const float* d_values,
                                           const Element* qkv, const float* cosines, const float* sines,
                                           const Element* query_norm, const Element* key_norm, Element* d_qkv,
                                           float* d_query_norm, float* d_key_norm, long long num_tokens,
                                           long long tokens_per_block, long long query_heads, long long kv_heads,
                                           long long head_dim, long long rotary_dim, double eps) {
  float* d_norms = reinterpret_cast<float*>(dynamic_shared);
  for (long long i = threadIdx.x; i < 2 * head_dim; i += blockDim.x) d_norms[i] = 0.0f;
  __syncthreads();

  const long long all_heads = query_heads + 2 * kv_heads;
  const long long first_token = blockIdx.x * tokens_per_block;
  const long long end_task = min(first_token + tokens_per_block, num_tokens) * all_heads;
  for (long long task = first_token * all_heads + threadIdx.x / WARP; task < end_task; task += blockDim.x / WARP) {
    const long long token = task / all_heads;
    const long long head = task % all_heads;
    const float* own_cosines = cosines + token * rotary_dim;
    const float* own_sines = sines + token * rotary_dim;
    const Element* input = qkv + task * head_dim;
    Element* d_input = d_qkv + task * head_dim;

    if (head < query_heads) {
      const Element* gradient = d_queries + (token * query_heads + head) * head_dim;
      head_backward(gradient, own_cosines, own_sines, input, query_norm, d_norms, d_input, head_dim,
                    rotary_dim, eps);
    } else if (head < query_heads + kv_heads) {
      const float* gradient = d_keys + (token * kv_heads + head - query_heads) * head_dim;
      head_backward(gradient, own_cosines, own_sines, input, key_norm, d_norms + head_dim, d_input, head_dim,
                    rotary_dim, eps);
    } else {
      const float* gradient = d_values + (token * kv_heads + head - query_heads - kv_heads) * head_dim;
      for (long long i = threadIdx.x % WARP; i < head_dim; i += WARP) store(d_input[i], gradient[i]);
    }
  }
  __syncthreads();

  for (long long i = threadIdx.x; i < head_dim; i += blockDim.x) {
    if (d_query_norm) atomicAdd(d_query_norm + i, d_norms[i]);
    if (d_key_norm) atomicAdd(d_key_norm + i, d_norms[head_dim + i]);
  }
}
