// Attention over one sequence, on the CPU. It rounds where the fused kernels do, and is otherwise in f32.
//
// Shapes: M queries, N keys, Q query heads, K key-value heads, D head size.
#pragma once

#include "torch/tensors.h"

namespace mock {

struct Attention {
  // [M, Q, D]
  Tensor queries;
  // [N, K, D]
  Tensor keys;
  Tensor values;
  // [Q, M, N], or undefined.
  Tensor bias;
  // If it is causal, query i sees the keys up to i + diagonal.
  std::optional<int64_t> diagonal;
  double scale;
  // If it also has a sliding window, a query sees only this many keys before the last one that it sees.
  std::optional<int64_t> keys_before = std::nullopt;
};

struct AttentionResult {
  // [M, Q, D]
  Tensor output;
  // [Q, M], in f32.
  Tensor log_totals;
};

struct AttentionGradients {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

// A query that sees no key gets an output of zero, and `empty_log_total`.
void attend(const Attention& attention, const AttentionResult& result, double empty_log_total);

void attend_backward(const Attention& attention, const AttentionResult& result, const Tensor& d_output,
                     const AttentionGradients& gradients);

double scale_or_default(std::optional<double> scale, const Tensor& queries);

// Throws unless each row of `tensor` is contiguous and starts on a multiple of 16 bytes, as vector loads need.
void check_vector_loads(const Tensor& tensor, const char* name);

}  // namespace mock
