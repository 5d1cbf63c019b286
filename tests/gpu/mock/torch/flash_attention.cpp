// Flash attention over segments of different lengths, with the restrictions of the real kernels.
//
// Shapes: M queries, N keys, B segments, Q query heads, K key-value heads, D head size.

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "device/report.h"
#include "device/settings.h"
#include "torch/attention.h"
#include "torch/operators.h"

namespace mock {
namespace {

constexpr int64_t MOST_FLASH_HEAD_DIM = 256;
// CUDA's limit on a grid's second and third dimensions, which count segments and heads.
constexpr int64_t MOST_FLASH_SEGMENTS = 65535;
// The backward pass pads each segment's workspace by one block of queries.
constexpr int64_t FLASH_BLOCK_QUERIES = 128;

// The rows of one segment.
struct Rows {
  int64_t first;
  int64_t count;

  Tensor of(const Tensor& tensor, int64_t dimension = 0) const { return tensor.narrow(dimension, first, count); }
};

struct FlashCall {
  Tensor queries;
  Tensor keys;
  Tensor values;
  // [B + 1], in i32.
  Tensor query_starts;
  Tensor key_starts;
  // [B], or undefined: how many of each segment's keys are in use.
  Tensor key_counts;
  int64_t most_queries;
  int64_t most_keys;
  bool is_causal;
  double scale;
  // With a sliding window, how many keys before its own a query sees.
  std::optional<int64_t> keys_before;

  std::vector<Tensor> inputs() const { return {queries, keys, values, query_starts, key_starts, key_counts}; }

  int64_t num_segments() const { return query_starts.numel() - 1; }

  FlashCall on_host() const {
    FlashCall call = *this;
    for (Tensor* tensor : {&call.queries, &call.keys, &call.values}) *tensor = host_view(*tensor);
    for (Tensor* tensor : {&call.query_starts, &call.key_starts, &call.key_counts}) *tensor = host_view(*tensor);
    return call;
  }
};

void check_counts(const Tensor& counts, int64_t length, const char* name) {
  TORCH_CHECK(counts.scalar_type() == at::kInt, name, " must have dtype int32");
  TORCH_CHECK(counts.is_contiguous() && counts.dim() == 1 && counts.numel() == length, name,
              " must be contiguous, of shape (", length, ")");
}

void check_flash_call(const FlashCall& call) {
  TORCH_CHECK(settings().capability >= FIRST_BF16_CAPABILITY, "FlashAttention only supports Ampere GPUs or newer.");
  const at::ScalarType type = call.queries.scalar_type();
  TORCH_CHECK(type == at::kHalf || type == at::kBFloat16, "FlashAttention only support fp16 and bf16 data type");
  for (const Tensor& heads : {call.queries, call.keys, call.values}) {
    TORCH_CHECK(heads.scalar_type() == type, "query, key and value must have the same dtype");
    TORCH_CHECK(heads.dim() == 3 && heads.size(2) == call.queries.size(2), "q, k and v must be (tokens, heads, size)");
    check_vector_loads(heads, "each of q, k and v");
  }
  const int64_t head_dim = call.queries.size(2);
  TORCH_CHECK(head_dim % 8 == 0, "head_size must be a multiple of 8");
  TORCH_CHECK(head_dim <= MOST_FLASH_HEAD_DIM, "FlashAttention only supports head dimension at most 256");
  TORCH_CHECK(call.keys.sizes() == call.values.sizes(), "k and v must have the same shape");
  TORCH_CHECK(call.queries.size(1) % call.keys.size(1) == 0,
              "Number of heads in key/value must divide number of heads in query");
  TORCH_CHECK(call.num_segments() > 0, "batch size must be positive");
  TORCH_CHECK(call.num_segments() <= MOST_FLASH_SEGMENTS, "CUDA error: invalid configuration argument");
  check_counts(call.query_starts, call.num_segments() + 1, "cu_seqlens_q");
  check_counts(call.key_starts, call.num_segments() + 1, "cu_seqlens_k");
  if (call.key_counts.defined()) check_counts(call.key_counts, call.num_segments(), "seqused_k");
}

// The real kernels trust these numbers, and would skip rows or read past the end.
Rows rows_of(const Tensor& starts, const Tensor& counts, int64_t segment, int64_t most, const Tensor& heads) {
  const int* start = starts.const_data_ptr<int>() + segment;
  const Rows rows{start[0], counts.defined() ? counts.const_data_ptr<int>()[segment] : start[1] - start[0]};
  if (rows.first < 0 || rows.count < 0 || rows.count > most || rows.first + rows.count > heads.size(0)) {
    fail(text("flash attention's segment ", segment, " has ", rows.count, " rows from row ", rows.first, ", of ",
              heads.size(0), " rows and with a stated maximum of ", most));
  }
  return rows;
}

// Calls `visit` with each segment's attention, its rows of queries and its rows of keys.
void for_each_segment(const FlashCall& call, const std::function<void(const Attention&, Rows, Rows)>& visit) {
  for (int64_t segment = 0; segment < call.num_segments(); segment++) {
    const Rows queries = rows_of(call.query_starts, {}, segment, call.most_queries, call.queries);
    const Rows keys = rows_of(call.key_starts, call.key_counts, segment, call.most_keys, call.keys);
    // The mask is aligned at the bottom right: the last query sees the last key.
    const auto diagonal = call.is_causal ? std::optional(keys.count - queries.count) : std::nullopt;
    visit({queries.of(call.queries), keys.of(call.keys), keys.of(call.values), {}, diagonal, call.scale, call.keys_before},
          queries, keys);
  }
}

std::optional<int64_t> keys_before(bool is_causal, std::optional<int64_t> left, std::optional<int64_t> right) {
  if (left.value_or(-1) < 0 && right.value_or(-1) < 0) return std::nullopt;
  TORCH_CHECK(is_causal && left.value_or(-1) >= 0 && right == 0, "the mock GPU's sliding windows are all causal");
  return left;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> flash_forward(
    const Tensor& queries, const Tensor& keys, const Tensor& values, const OptionalTensor& query_starts,
    const OptionalTensor& key_starts, int64_t most_queries, int64_t most_keys, double dropout, bool is_causal,
    bool returns_mask, std::optional<double> scale, std::optional<int64_t> window_left,
    std::optional<int64_t> window_right, const OptionalTensor& key_counts, const OptionalTensor& alibi_slopes) {
  TORCH_CHECK(is_given(query_starts) && is_given(key_starts), "the mock GPU's flash attention needs segments");
  TORCH_CHECK(dropout == 0 && !returns_mask && !is_given(alibi_slopes),
              "the mock GPU's flash attention has no dropout, debug mask or ALiBi");
  const FlashCall call{queries,      keys,
                       values,       *query_starts,
                       *key_starts,  key_counts.value_or(Tensor()),
                       most_queries, most_keys,
                       is_causal,    scale_or_default(scale, queries),
                       keys_before(is_causal, window_left, window_right)};
  check_flash_call(call);
  TORCH_CHECK(most_queries > 1 || queries.size(1) == keys.size(1),
              "with grouped queries and a max_q of 1, the real flash attention changes its layout, and the mock GPU's "
              "does not");

  // Rows that are in no segment keep their poison.
  const Tensor output = at::empty_like(queries);
  const Tensor log_totals = at::empty({queries.size(1), queries.size(0)}, queries.options().dtype(at::kFloat));
  const AttentionResult result{host_view(output), host_view(log_totals)};
  queue_kernel("flash_attention", call.inputs(), {output, log_totals}, [call = call.on_host(), result] {
    for_each_segment(call, [&](const Attention& attention, Rows rows, Rows) {
      attend(attention, {rows.of(result.output), rows.of(result.log_totals, 1)}, INFINITY);
    });
  });
  const at::TensorOptions state = queries.options().dtype(at::kUInt64);
  return {output, log_totals, at::empty({2}, state), at::empty({}, state), at::empty({0}, queries.options())};
}

// What the real backward pass takes from the allocator besides its results.
std::vector<Tensor> flash_workspace(const FlashCall& call) {
  const int64_t num_heads = call.queries.size(1);
  const int64_t head_dim = call.queries.size(2);
  const int64_t padded_queries = call.queries.size(0) + FLASH_BLOCK_QUERIES * call.num_segments() / settings().shrink;
  const at::TensorOptions wide = call.queries.options().dtype(at::kFloat);
  std::vector<Tensor> workspace{
      at::empty({num_heads, padded_queries}, wide),
      at::empty({padded_queries, num_heads, static_cast<int64_t>(round_up(head_dim, 32))}, wide),
  };
  // With grouped queries, the gradients of keys and of values are first written for every query head.
  for (int copy = 0; copy < 2 && num_heads != call.keys.size(1); copy++) {
    workspace.push_back(at::empty({call.keys.size(0), num_heads, head_dim}, call.queries.options()));
  }
  return workspace;
}

std::tuple<Tensor, Tensor, Tensor> flash_backward(const Tensor& d_output, const Tensor& queries, const Tensor& keys,
                                                  const Tensor& values, const Tensor& output, const Tensor& log_totals,
                                                  const Tensor& query_starts, const Tensor& key_starts,
                                                  int64_t most_queries, int64_t most_keys, double dropout,
                                                  bool is_causal, const Tensor&, const Tensor&,
                                                  std::optional<double> scale, std::optional<int64_t> window_left,
                                                  std::optional<int64_t> window_right) {
  TORCH_CHECK(query_starts.defined() && key_starts.defined(), "the mock GPU's flash attention needs segments");
  TORCH_CHECK(dropout == 0, "the mock GPU's flash attention has no dropout");
  const FlashCall call{queries, keys,         values,    query_starts, key_starts,
                       {},      most_queries, most_keys, is_causal,    scale_or_default(scale, queries),
                       keys_before(is_causal, window_left, window_right)};
  check_flash_call(call);
  const Tensor dense_output = output.contiguous();
  const Tensor dense_d_output = d_output.contiguous();
  for (const Tensor& tensor : {dense_output, dense_d_output}) {
    TORCH_CHECK(tensor.dtype() == queries.dtype() && tensor.sizes() == queries.sizes(),
                "out and dout must have the dtype and shape of query");
    check_vector_loads(tensor, "each of out and dout");
  }
  // The real kernel does not check this, and reads whatever is there.
  const bool has_shape = log_totals.sizes() == at::IntArrayRef({queries.size(1), queries.size(0)});
  TORCH_CHECK(has_shape && log_totals.is_contiguous() && log_totals.scalar_type() == at::kFloat,
              "logsumexp must be contiguous f32, of shape (heads, queries)");

  const AttentionGradients gradients{at::empty_like(queries), at::empty_like(keys), at::empty_like(values)};
  std::vector<Tensor> read = call.inputs();
  read.insert(read.end(), {dense_output, dense_d_output, log_totals});
  std::vector<Tensor> written = flash_workspace(call);
  written.insert(written.end(), {gradients.queries, gradients.keys, gradients.values});

  const AttentionResult result{host_view(dense_output), host_view(log_totals)};
  const AttentionGradients views{host_view(gradients.queries), host_view(gradients.keys), host_view(gradients.values)};
  const Tensor d_view = host_view(dense_d_output);
  queue_kernel("flash_attention_backward", read, written, [call = call.on_host(), result, views, d_view] {
    for_each_segment(call, [&](const Attention& attention, Rows rows, Rows key_rows) {
      const AttentionResult own_result{rows.of(result.output), rows.of(result.log_totals, 1)};
      const AttentionGradients own{rows.of(views.queries), key_rows.of(views.keys), key_rows.of(views.values)};
      attend_backward(attention, own_result, rows.of(d_view), own);
    });
  });
  return {gradients.queries, gradients.keys, gradients.values};
}

}  // namespace

void register_flash_attention(torch::Library& library) {
  library.impl("_flash_attention_forward", flash_forward);
  library.impl("_flash_attention_backward", flash_backward);
}

}  // namespace mock
