#include "torch/attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

namespace mock {
namespace {

// Scores are held for this many queries at a time.
constexpr int64_t QUERIES_PER_RUN = 256;
constexpr int64_t VECTOR_BYTES = 16;

// From [tokens, heads, D] to f32 [Q, tokens, D], where each key-value head is repeated for its group of query heads.
Tensor by_query_head(const Tensor& tensor, const Attention& attention) {
  const Tensor heads = tensor.transpose(0, 1).to(at::kFloat);
  const int64_t group_size = attention.queries.size(1) / tensor.size(1);
  return group_size == 1 ? heads : heads.repeat_interleave(group_size, 0);
}

// The kernels feed probabilities and their gradients to the matrix units in the type of the inputs.
Tensor rounded_for(const Attention& attention, const Tensor& tensor) {
  return tensor.to(attention.queries.scalar_type()).to(at::kFloat);
}

// Takes the run of queries that starts at `first` from a tensor with queries along its second dimension.
Tensor run_of(const Tensor& tensor, int64_t first) { return tensor.slice(1, first, first + QUERIES_PER_RUN); }

Tensor scores_of(const Attention& attention, const Tensor& queries, const Tensor& keys, int64_t first) {
  const Tensor scores = run_of(queries, first).bmm(keys.mT()).mul_(attention.scale);
  if (attention.bias.defined()) scores.add_(run_of(attention.bias, first));
  if (!attention.diagonal) return scores;
  const Tensor all = at::ones({scores.size(1), scores.size(2)}, at::kBool);
  const int64_t diagonal = first + *attention.diagonal;
  const Tensor hidden = all.triu(diagonal + 1);
  if (attention.keys_before) hidden.logical_or_(all.tril(diagonal - *attention.keys_before - 1));
  return scores.masked_fill_(hidden, -INFINITY);
}

// Each query head's share is rounded before its group is summed.
void store_grouped(const Attention& attention, const Tensor& by_head, const Tensor& gradient) {
  const Tensor by_group = rounded_for(attention, by_head).unflatten(0, {gradient.size(1), -1});
  gradient.copy_(by_group.sum(1).transpose(0, 1));
}

}  // namespace

void attend(const Attention& attention, const AttentionResult& result, double empty_log_total) {
  const Tensor queries = by_query_head(attention.queries, attention);
  const Tensor keys = by_query_head(attention.keys, attention);
  const Tensor values = by_query_head(attention.values, attention);
  for (int64_t first = 0; first < queries.size(1); first += QUERIES_PER_RUN) {
    const Tensor scores = scores_of(attention, queries, keys, first);
    const Tensor log_totals = scores.logsumexp(-1);
    const Tensor sees_nothing = log_totals.isneginf();
    const Tensor shares = scores.sub_(log_totals.masked_fill(sees_nothing, 0).unsqueeze(-1)).exp_();
    run_of(result.output.transpose(0, 1), first).copy_(rounded_for(attention, shares).bmm(values));
    run_of(result.log_totals, first).copy_(log_totals.masked_fill_(sees_nothing, empty_log_total));
  }
}

void attend_backward(const Attention& attention, const AttentionResult& result, const Tensor& d_output,
                     const AttentionGradients& gradients) {
  const Tensor queries = by_query_head(attention.queries, attention);
  const Tensor keys = by_query_head(attention.keys, attention);
  const Tensor values = by_query_head(attention.values, attention);
  const Tensor d_outputs = by_query_head(d_output, attention);
  // The kernels take this and the log totals from the caller's results, which may cover more keys than these.
  const Tensor mean_d_shares = (d_outputs * by_query_head(result.output, attention)).sum(-1, /*keepdim=*/true);

  const Tensor d_keys = at::zeros_like(keys);
  const Tensor d_values = at::zeros_like(values);
  for (int64_t first = 0; first < queries.size(1); first += QUERIES_PER_RUN) {
    const Tensor log_totals = run_of(result.log_totals, first).unsqueeze(-1);
    const Tensor shares = scores_of(attention, queries, keys, first).sub_(log_totals).exp_();
    const Tensor d_shares = run_of(d_outputs, first).bmm(values.mT());
    const Tensor d_scores = rounded_for(attention, d_shares.sub_(run_of(mean_d_shares, first)).mul_(shares));
    run_of(gradients.queries.transpose(0, 1), first).copy_(d_scores.bmm(keys).mul_(attention.scale));
    d_keys.add_(d_scores.mT().bmm(run_of(queries, first)), attention.scale);
    d_values.add_(rounded_for(attention, shares).mT().bmm(run_of(d_outputs, first)));
  }
  store_grouped(attention, d_keys, gradients.keys);
  store_grouped(attention, d_values, gradients.values);
}

double scale_or_default(std::optional<double> scale, const Tensor& queries) {
  return scale.value_or(1 / std::sqrt(queries.size(-1)));
}

void check_vector_loads(const Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.stride(-1) == 1, name, " must have a contiguous last dimension");
  bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % VECTOR_BYTES == 0;
  for (int64_t dimension = 0; dimension < tensor.dim() - 1; dimension++) {
    is_aligned &= tensor.size(dimension) <= 1 || tensor.stride(dimension) * tensor.itemsize() % VECTOR_BYTES == 0;
  }
  TORCH_CHECK(is_aligned, "CUDA error: misaligned address: ", name, " is not correctly aligned");
}

}  // namespace mock
