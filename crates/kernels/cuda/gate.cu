// The gate of an MLP: activation(gate) * up, where a row of `gate_up` is `width` gates and then `width` ups.
// A thread takes one pack. The grid is rows by runs of columns.

extern "C" __global__ void gate(const Element* gate_up, Element* gated, long long width, long long is_gelu) {
  const long long row = blockIdx.x;
  const long long column = ((long long)blockIdx.y * blockDim.x + threadIdx.x) * PACK;
  if (column >= width) return;

  const Pack<float> gates = load_pack(gate_up + 2 * row * width + column);
  Pack<float> values = load_pack(gate_up + (2 * row + 1) * width + column);
#pragma unroll
  for (int i = 0; i < PACK; ++i) values.at[i] *= gates.at[i] * sigmoid(gate_inner(gates.at[i], is_gelu).value);
  store_pack(gated + row * width + column, values);
}
