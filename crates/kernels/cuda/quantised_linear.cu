// Multiplies a few rows by the transpose of a quantised matrix [width, depth], which it reads where it lies.
//
// With `ends`, each group of neighbouring rows has a matrix of its own, and `ends` has the row at which each group ends.
// The grid is runs of columns by groups. A warp takes a few columns, and its lanes share out the depth. The host defines
// BITS, the size of a code.

constexpr int COLUMNS = 4;
constexpr int ROWS = 8;

extern "C" __global__ void quantised_linear(const Element* input, const unsigned char* weights, Element* output,
                                            const int* ends, long long num_rows, long long width, long long depth,
                                            long long row_bytes) {
  __shared__ float table[16];
  fill_nf4_table(table);

  const long long group = blockIdx.y;
  const long long warp = (long long)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  const long long first_column = warp * COLUMNS;
  if (first_column >= width) return;
  const int lane = threadIdx.x % WARP;
  const unsigned char* matrix = weights + group * width * row_bytes;

  const long long end_row = ends ? ends[group] : num_rows;
  for (long long first_row = group == 0 ? 0 : ends[group - 1]; first_row < end_row; first_row += ROWS) {
    float sums[ROWS][COLUMNS] = {};
    for (long long run = lane; run < depth / (2 * PACK); run += WARP) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Pack<float> own_weights[COLUMNS];
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
          // Past the last column it reads the first again, and drops the result.
          const long long column = first_column + c < width ? first_column + c : first_column;
          own_weights[c] = decode_run<BITS>(matrix + column * row_bytes, depth, run, half, table);
        }
        add_products(sums, own_weights, input + first_row * depth + run_column(run, half), depth, end_row - first_row);
      }
    }
    store_sums(output + first_row * width + first_column, width, sums, end_row - first_row, width - first_column);
  }
}
