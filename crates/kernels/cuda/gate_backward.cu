// The backward pass of `gate`, on the same grid.

extern "C" __global__ void gate_backward(const Element* gate_up, const Element* d_gated, Element* d_gate_up,
                                         long long width, long long is_gelu) {
  const long long row = blockIdx.x;
  const long long column = ((long long)blockIdx.y * blockDim.x + threadIdx.x) * PACK;
  if (column >= width) return;

  const long long gate_place = 2 * row * width + column;
  const long long up_place = gate_place + width;
  const Pack<float> gates = load_pack(gate_up + gate_place);
  const Pack<float> ups = load_pack(gate_up + up_place);
  const Pack<float> gradients = load_pack(d_gated + row * width + column);

  Pack<float> d_gates;
  Pack<float> d_ups;
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const GateInner inner = gate_inner(gates.at[i], is_gelu);
    const float share = sigmoid(inner.value);
    const float passed = gradients.at[i] * share;
    d_gates.at[i] = passed * ups.at[i] * (1.0f + inner.scaled_slope * (1.0f - share));
    d_ups.at[i] = passed * gates.at[i];
  }
  store_pack(d_gate_up + gate_place, d_gates);
  store_pack(d_gate_up + up_place, d_ups);
}
