// Splits the fused projection into attention's inputs. Queries and keys are normalised if there are weights for that,
// and then rotated. A warp takes one head of one token.
//
// With `pages`, `keys` and `values` are a KV cache, and each token is written to its page. Without, keys are written in
// the tokens' order, and values are left where they are.

extern "C" __global__ void rotate(const Element* qkv, const float* cosines, const float* sines,
                                  const Element* query_norm, const Element* key_norm, const long long* pages,
                                  Element* queries, Element* keys, Element* values, long long num_tokens,
                                  long long query_heads, long long kv_heads, long long head_dim,
                                  long long rotary_dim, double eps) {
  const int lane = threadIdx.x % WARP;
  const long long all_heads = query_heads + 2 * kv_heads;
  const long long task = (long long)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  const long long token = task / all_heads;
  const long long head = task % all_heads;
  if (token >= num_tokens) return;

  const Element* source = qkv + task * head_dim;
  const long long page = pages ? pages[token] : token;

  if (head >= query_heads + kv_heads) {
    if (!pages) return;
    Element* target = values + (page * kv_heads + head - query_heads - kv_heads) * head_dim;
    for (long long i = lane; i < head_dim; i += WARP) target[i] = source[i];
    return;
  }

  const bool is_query = head < query_heads;
  const Element* norm = is_query ? query_norm : key_norm;
  Element* target = is_query ? queries + (token * query_heads + head) * head_dim
                             : keys + (page * kv_heads + head - query_heads) * head_dim;

  float scale = 1.0f;
  if (norm) {
    float squares = 0.0f;
    for (long long i = lane; i < head_dim; i += WARP) squares += widen(source[i]) * widen(source[i]);
    scale = inverse_rms(across_lanes<Sum>(squares), head_dim, eps);
  }

  for (long long i = lane; i < head_dim / 2; i += WARP) {
    const RotaryPair pair = rotary_pair(i, cosines + token * rotary_dim, sines + token * rotary_dim, rotary_dim);
    float first = widen(source[pair.first]);
    float second = widen(source[pair.second]);
    if (norm) {
      first *= scale * widen(norm[pair.first]);
      second *= scale * widen(norm[pair.second]);
    }
    store(target[pair.first], first * pair.cosine - second * pair.sine);
    store(target[pair.second], second * pair.cosine + first * pair.sine);
  }
}
