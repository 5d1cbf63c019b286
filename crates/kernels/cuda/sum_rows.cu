// Gives each token the sum of its `per_token` rows, whose numbers lie together in `chosen`.
// A thread takes one pack. The grid is tokens by runs of columns.

extern "C" __global__ void sum_rows(const Element* rows, const long long* chosen, Element* sums, long long width,
                                    long long per_token) {
  const long long token = blockIdx.x;
  const long long column = ((long long)blockIdx.y * blockDim.x + threadIdx.x) * PACK;
  if (column >= width) return;

  Pack<float> total = {};
  for (long long place = token * per_token; place < (token + 1) * per_token; ++place) {
    const Pack<float> values = load_pack(rows + chosen[place] * width + column);
#pragma unroll
    for (int i = 0; i < PACK; ++i) total.at[i] += values.at[i];
  }
  store_pack(sums + token * width + column, total);
}
