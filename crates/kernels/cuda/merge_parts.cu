// Joins the parts that `attend_pages` wrote, each weighted by its share of the row's total.
// A thread takes one pack of one head. The grid is rows by runs of packs. A row with no part gets zeros.
// `sinks` is null, or has a score for each head that counts in the total.

extern "C" __global__ void merge_parts(const float* part_outputs, const float* part_log_totals,
                                       const long long* part_starts, Element* output, const float* sinks,
                                       long long query_heads, long long head_dim) {
  const long long row = blockIdx.x;
  const long long width = query_heads * head_dim;
  const long long column = ((long long)blockIdx.y * blockDim.x + threadIdx.x) * PACK;
  if (column >= width) return;

  const long long head = column / head_dim;
  const long long start = part_starts[row];
  const long long end = part_starts[row + 1];

  float highest = sinks ? sinks[head] : VERY_LOW;
  for (long long part = start; part < end; ++part) highest = fmaxf(highest, part_log_totals[part * query_heads + head]);

  float total = sinks ? expf(sinks[head] - highest) : 0.0f;
  Pack<float> merged = {};
  for (long long part = start; part < end; ++part) {
    const float share = expf(part_log_totals[part * query_heads + head] - highest);
    const Pack<float> own = load_pack(part_outputs + part * width + column);
    total += share;
#pragma unroll
    for (int i = 0; i < PACK; ++i) merged.at[i] += share * own.at[i];
  }
  if (start < end) {
#pragma unroll
    for (int i = 0; i < PACK; ++i) merged.at[i] /= total;
  }
  store_pack(output + row * width + column, merged);
}
