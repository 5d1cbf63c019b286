// Multiplies each group of neighbouring rows by its own matrix [depth, width], as decoding with transposed experts does.
// `ends` has the row at which each group ends. The grid is runs of columns by groups.
//
// A warp takes a few packs of columns, and the lanes of each pack share out the depth. A group with no row reads no
// weight.

constexpr int PACKS = 4;
constexpr int ROWS = 4;

extern "C" __global__ void grouped_matmul(const Element* input, const Element* weights, const int* ends,
                                          Element* output, long long width, long long depth) {
  const long long group = blockIdx.y;
  const long long warp = (long long)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  if (warp * PACKS * PACK >= width) return;

  const int lane = threadIdx.x % WARP;
  const long long column = (warp * PACKS + lane % PACKS) * PACK;
  // A lane past the last column stays, because the whole warp takes part in a shuffle.
  const bool has_columns = column < width;
  const Element* matrix = weights + group * depth * width;
  const long long end_row = ends[group];
  for (long long first_row = group == 0 ? 0 : ends[group - 1]; first_row < end_row; first_row += ROWS) {
    Pack<float> sums[ROWS] = {};
    for (long long at = lane / PACKS; has_columns && at < depth; at += WARP / PACKS) {
      const Pack<float> own_weights = load_pack(matrix + at * width + column);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        if (first_row + r >= end_row) break;
        const float value = widen(input[(first_row + r) * depth + at]);
#pragma unroll
        for (int i = 0; i < PACK; ++i) sums[r].at[i] += value * own_weights.at[i];
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if (first_row + r >= end_row) break;
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        for (int step = PACKS; step < WARP; step *= 2) sums[r].at[i] += __shfl_xor_sync(ALL_LANES, sums[r].at[i], step);
      }
      if (has_columns && lane < PACKS) store_pack(output + (first_row + r) * width + column, sums[r]);
    }
  }
}
