// Widens `width` columns of a quantised matrix, from `first_column` on. A thread takes one run of one row.
//
// The host defines BITS, the size of a code.

extern "C" __global__ void dequantise(const unsigned char* weights, Element* output, long long num_rows,
                                      long long row_bytes, long long depth, long long first_column, long long width) {
  __shared__ float table[16];
  fill_nf4_table(table);

  const long long runs_per_row = width / (2 * PACK);
  const long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  const long long row = index / runs_per_row;
  if (row >= num_rows) return;
  const long long run = first_column / (2 * PACK) + index % runs_per_row;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Pack<float> values = decode_run<BITS>(weights + row * row_bytes, depth, run, half, table);
    store_pack(output + row * width + run_column(run, half) - first_column, values);
  }
}
