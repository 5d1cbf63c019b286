// Convolves one new token of each sequence with those that its slot remembers, applies SiLU, and remembers the token.
// The grid is tokens by runs of channels, and a thread takes one channel.
//
// A history is [width - 1, channels], oldest first. A token whose slot is negative gives zeros.

extern "C" __global__ void convolution_step(const long long* slots, Element* histories, const Element* input,
                                            const Element* taps, const Element* bias, Element* output,
                                            long long channels, long long width) {
  const long long channel = (long long)blockIdx.y * blockDim.x + threadIdx.x;
  if (channel >= channels) return;
  const long long place = blockIdx.x * channels + channel;
  const long long slot = slots[blockIdx.x];
  if (slot < 0) {
    store(output[place], 0.0f);
    return;
  }

  Element* history = histories + slot * (width - 1) * channels + channel;
  float sum = bias ? widen(bias[channel]) : 0.0f;
  for (long long tap = 0; tap < width; ++tap) {
    const Element seen = tap < width - 1 ? history[tap * channels] : input[place];
    sum += widen(seen) * widen(taps[channel * width + tap]);
    if (tap > 0) history[(tap - 1) * channels] = seen;
  }
  store(output[place], sum * sigmoid(sum));
}
