// Multiplies each group of neighbouring rows by the transpose of its own matrix [width, depth], as decoding with experts
// does. `ends` has the row at which each group ends. The grid is runs of columns by groups.
//
// A warp takes a few columns of one group, and its lanes share out the depth. A group with no row reads no weight.

constexpr int COLUMNS = 4;
constexpr int ROWS = 8;

extern "C" __global__ void grouped_linear(const Element* input, const Element* weights, const int* ends,
                                          Element* output, long long width, long long depth) {
  const long long group = blockIdx.y;
  const long long warp = (long long)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  const long long first_column = warp * COLUMNS;
  if (first_column >= width) return;

  const int lane = threadIdx.x % WARP;
  const Element* matrix = weights + group * width * depth;
  const long long end_row = ends[group];
  for (long long first_row = group == 0 ? 0 : ends[group - 1]; first_row < end_row; first_row += ROWS) {
    float sums[ROWS][COLUMNS] = {};
    for (long long at = lane * PACK; at < depth; at += WARP * PACK) {
      Pack<float> own_weights[COLUMNS];
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        // Past the last column it reads the first again, and drops the result.
        const long long column = first_column + c < width ? first_column + c : first_column;
        own_weights[c] = load_pack(matrix + column * depth + at);
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        if (first_row + r >= end_row) break;
        const Pack<float> values = load_pack(input + (first_row + r) * depth + at);
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
#pragma unroll
          for (int i = 0; i < PACK; ++i) sums[r][c] += values.at[i] * own_weights[c].at[i];
        }
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if (first_row + r >= end_row) break;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        const float total = across_lanes<Sum>(sums[r][c]);
        if (lane == 0 && first_column + c < width) store(output[(first_row + r) * width + first_column + c], total);
      }
    }
  }
}
