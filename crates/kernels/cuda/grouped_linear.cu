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
      add_products(sums, own_weights, input + first_row * depth + at, depth, end_row - first_row);
    }
    store_sums(output + first_row * width + first_column, width, sums, end_row - first_row, width - first_column);
  }
}
