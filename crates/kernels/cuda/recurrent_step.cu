// Takes the state of each sequence through one token of a linear recurrence: Gated DeltaNet, or else Mamba-2.
// The grid is tokens by value heads. A state is [KEY_DIM, value_dim], and the host defines KEY_DIM.
//
// A thread keeps one column of the state in registers, so the state is read once and written once. A token whose slot
// is negative gives zeros.

__device__ __forceinline__ float softplus(float value) { return value > 20.0f ? value : log1pf(expf(value)); }

extern "C" __global__ void recurrent_step(const long long* slots, float* states, const Element* channels,
                                          const Element* gates, const Element* log_rates, const Element* step_biases,
                                          const Element* skips, float* output, long long first_query,
                                          long long first_key, long long first_value, long long num_channels,
                                          long long heads_per_key, long long value_dim, long long is_delta,
                                          double length_eps) {
  const long long token = blockIdx.x;
  const long long head = blockIdx.y;
  const long long num_heads = gridDim.y;
  const long long slot = slots[token];
  float* own_output = output + (token * num_heads + head) * value_dim;
  if (slot < 0) {
    for (long long column = threadIdx.x; column < value_dim; column += blockDim.x) own_output[column] = 0.0f;
    return;
  }

  __shared__ float query[KEY_DIM];
  __shared__ float key[KEY_DIM];
  const Element* own_channels = channels + token * num_channels;
  const long long key_start = head / heads_per_key * KEY_DIM;
  float query_squares = 0.0f;
  float key_squares = 0.0f;
  for (int row = threadIdx.x; row < KEY_DIM; row += blockDim.x) {
    query[row] = widen(own_channels[first_query + key_start + row]);
    key[row] = widen(own_channels[first_key + key_start + row]);
    query_squares += query[row] * query[row];
    key_squares += key[row] * key[row];
  }
  // These sums also make every thread wait for the whole query and key.
  query_squares = across_block<Sum>(query_squares);
  key_squares = across_block<Sum>(key_squares);
  const float query_scale = is_delta ? rsqrtf((query_squares + (float)length_eps) * KEY_DIM) : 1.0f;
  const float key_scale = is_delta ? rsqrtf(key_squares + (float)length_eps) : 1.0f;

  const Element* own_gates = gates + token * num_heads * (is_delta ? 2 : 1);
  const float step = softplus(widen(own_gates[is_delta ? num_heads + head : head]) + widen(step_biases[head]));
  const float decay = expf(-step * expf(widen(log_rates[head])));
  const float strength = is_delta ? sigmoid(widen(own_gates[head])) : step;
  const float skip = skips ? widen(skips[head]) : 0.0f;

  float* state = states + (slot * num_heads + head) * KEY_DIM * value_dim;
  for (long long column = threadIdx.x; column < value_dim; column += blockDim.x) {
    float decayed[KEY_DIM];
    float recalled = 0.0f;
#pragma unroll
    for (int row = 0; row < KEY_DIM; ++row) {
      decayed[row] = decay * state[row * value_dim + column];
      recalled += decayed[row] * key[row];
    }
    const float value = widen(own_channels[first_value + head * value_dim + column]);
    const float update = key_scale * strength * (is_delta ? value - key_scale * recalled : value);
    float read = 0.0f;
#pragma unroll
    for (int row = 0; row < KEY_DIM; ++row) {
      const float written = decayed[row] + key[row] * update;
      state[row * value_dim + column] = written;
      read += written * query[row];
    }
    own_output[column] = query_scale * read + skip * value;
  }
}
