// The costs of Tidepool's own kernels. A launch lists its tensors in the order of the kernel's parameters in
// crates/kernels/cuda, without those that are null. Each counts once, except as the functions here say.
//
// A second pass over a row of logits counts, since the rows in flight are more than the card's cache holds. A second
// pass over a row of the residual stream does not.

#include <algorithm>
#include <map>

#include "costs.h"
#include "shadow.h"

namespace null_gpu {
namespace {

using Tensors = std::vector<const TensorView*>;

/// Attention makes two products for each query-key pair.
constexpr int ATTENTION_FLOPS = 4;
/// Sampling reads a row for its highest logit, for its total, and to invert its distribution.
constexpr int SAMPLING_PASSES = 3;
/// Top-k and top-p each find a threshold of 32 bits, four at a time.
constexpr int THRESHOLD_PASSES = 8;

/// A tile of `attend_pages`: some rows, and a run of keys that is read once for all of them.
struct Tile {
  int64_t first_row;
  int64_t num_rows;
  int64_t slot;
  int64_t key_start;
  int64_t key_end;
  int64_t part;
};

/// A draw of `sample_tokens`.
struct Request {
  /// Negative if the draw is not wanted.
  double row;
  double uniform;
  double temperature;
  double top_k;
  double top_p;
  double min_p;
};

int64_t row_bytes(const TensorView& tensor) { return tensor.bytes() / tensor.size(0); }

Cost moving(int64_t bytes) {
  Cost cost;
  cost.bytes = bytes;
  return cost;
}

Cost moving_at_most(int64_t bytes) {
  Cost cost = moving(bytes);
  cost.is_upper_bound = true;
  return cost;
}

/// Each block of a tile reads one head of each of its keys and values. Each row of a tile reads its query, and writes
/// a part.
Cost attend_pages_cost(const Operator& call, const Tensors& tensors) {
  const TensorView& queries = *tensors.at(0);
  const TensorView& keys = *tensors.at(1);
  const TensorView& page_table = *tensors.at(3);
  const auto tiles = shadow::contents<Tile>(*tensors.at(4));
  const auto lengths = shadow::contents<int64_t>(*tensors.at(5));
  if (!tiles || !lengths) return moving_at_most(call.input_bytes());

  int64_t keys_read = 0;
  int64_t num_pairs = 0;
  int64_t num_parts = 0;
  std::map<int64_t, int64_t> length_of_row;
  for (const Tile& tile : *tiles) {
    if (tile.num_rows == 0) continue;
    const auto keys_seen_by = [&](int64_t row) {
      return std::max<int64_t>(std::min(tile.key_end, lengths->at(row)) - tile.key_start, 0);
    };
    const int64_t end_row = tile.first_row + tile.num_rows;
    keys_read += keys_seen_by(end_row - 1);
    num_parts += tile.num_rows;
    for (int64_t row = tile.first_row; row < end_row; ++row) {
      num_pairs += keys_seen_by(row);
      length_of_row[row] = lengths->at(row);
    }
  }

  const int64_t table_bytes = tensors.at(4)->bytes() + tensors.at(5)->bytes() + tensors.at(6)->bytes();
  const int64_t bytes_per_key = call.grid_y * (2 * keys.size(-1) * keys.element_bytes + page_table.element_bytes);
  const int64_t bytes_per_part = row_bytes(queries) + row_bytes(*tensors.at(7)) + row_bytes(*tensors.at(8));
  Cost cost = moving(table_bytes + keys_read * bytes_per_key + num_parts * bytes_per_part);
  // It uses no matrix units.
  cost.rate = "f32";
  cost.flops = ATTENTION_FLOPS * num_pairs * queries.size(1) * queries.size(2);
  cost.rows = static_cast<int64_t>(length_of_row.size());
  for (const auto& [row, length] : length_of_row) cost.context_tokens += length;
  return cost;
}

/// It reads only the parts that were written. The last of the rows' starts is their number.
Cost merge_parts_cost(const Operator& call, const Tensors& tensors) {
  const auto part_starts = shadow::contents<int64_t>(*tensors.at(2));
  if (!part_starts) return moving_at_most(call.input_bytes());
  const int64_t num_unused = tensors.at(0)->size(0) - part_starts->back();
  return moving(call.input_bytes() - num_unused * (row_bytes(*tensors.at(0)) + row_bytes(*tensors.at(1))));
}

int passes_for(const Request& request) {
  if (request.temperature == 0) return SAMPLING_PASSES;
  // After top-k, one more pass finds the total that is left.
  const int top_k_passes = request.top_k > 0 ? THRESHOLD_PASSES + 1 : 0;
  const int top_p_passes = request.top_p < 1 ? THRESHOLD_PASSES : 0;
  return SAMPLING_PASSES + top_k_passes + top_p_passes;
}

Cost sample_tokens_cost(const Operator& call, const Tensors& tensors) {
  const int64_t logit_bytes = tensors.at(0)->bytes();
  const int64_t other_bytes = call.input_bytes() - logit_bytes;
  const auto requests = shadow::contents<Request>(*tensors.at(1));
  if (!requests) return moving_at_most(other_bytes + (SAMPLING_PASSES + 2 * THRESHOLD_PASSES + 1) * logit_bytes);

  int64_t num_passes = 0;
  int64_t num_rows = 1;
  for (const Request& request : *requests) {
    if (request.row < 0) continue;
    num_passes += passes_for(request);
    num_rows = std::max(num_rows, static_cast<int64_t>(request.row) + 1);
  }
  // The logits come flat. Rows that only pad the batch therefore count as part of the others.
  return moving(other_bytes + num_passes * logit_bytes / num_rows);
}

/// It takes a layer's whole KV cache, and writes a row of it for each token. Its first tensor has a row for each.
Cost rotate_cost(const Tensors& tensors) {
  const int64_t num_tokens = tensors.at(0)->size(0);
  int64_t bytes = 0;
  for (const TensorView* tensor : tensors) {
    const bool is_cache = tensor->sizes.size() == 3 && tensor->size(0) > num_tokens;
    bytes += is_cache ? row_bytes(*tensor) * num_tokens : tensor->bytes();
  }
  return moving(bytes);
}

/// It counts every expert's weights, though it reads none of an expert that has no row.
Cost grouped_cost(const Operator& call, const Tensors& tensors) {
  Cost cost = moving(call.input_bytes());
  cost.rate = "f32";
  cost.flops = 2 * tensors.at(0)->num_elements() * tensors.at(3)->size(1);
  return cost;
}

/// Like `grouped_cost`, it counts every group's weights.
Cost quantised_cost(const Operator& call, const Tensors& tensors) {
  Cost cost = moving(call.input_bytes());
  cost.rate = "f32";
  cost.flops = 2 * tensors.at(0)->num_elements() * tensors.at(2)->size(1);
  return cost;
}

/// Its first tensor has each row's slot, which is negative for padding. Its second is a layer's whole pool of states or
/// histories, of which it reads and writes those slots.
Cost state_step_cost(const Operator& call, const Tensors& tensors) {
  const TensorView& pool = *tensors.at(1);
  const int64_t other_bytes = call.input_bytes() - pool.bytes();
  const auto slots = shadow::contents<int64_t>(*tensors.at(0));
  if (!slots) return moving_at_most(other_bytes + 2 * tensors.at(0)->size(0) * row_bytes(pool));
  const int64_t num_used = std::count_if(slots->begin(), slots->end(), [](int64_t slot) { return slot >= 0; });
  return moving(other_bytes + 2 * num_used * row_bytes(pool));
}

}  // namespace

Cost own_kernel_cost(const Operator& call) {
  const Tensors tensors = call.inputs();
  if (call.name == "tidepool::attend_pages") return attend_pages_cost(call, tensors);
  if (call.name == "tidepool::merge_parts") return merge_parts_cost(call, tensors);
  if (call.name == "tidepool::sample_tokens") return sample_tokens_cost(call, tensors);
  if (call.name == "tidepool::grouped_linear") return grouped_cost(call, tensors);
  if (call.name == "tidepool::grouped_matmul") return grouped_cost(call, tensors);
  if (call.name == "tidepool::quantised_linear") return quantised_cost(call, tensors);
  if (call.name == "tidepool::convolution_step") return state_step_cost(call, tensors);
  if (call.name == "tidepool::recurrent_step") return state_step_cost(call, tensors);
  if (call.name == "tidepool::rotate") return rotate_cost(tensors);
  // It reads each row of logits for its highest, and again for its sums.
  if (call.name == "tidepool::head_statistics") return moving(call.input_bytes() + tensors.at(0)->bytes());
  // It adds to the input's gradient, which it therefore reads as well as writes.
  if (call.name == "tidepool::rms_norm_backward") return moving(call.input_bytes() + tensors.at(3)->bytes());
  return moving(call.input_bytes());
}

}  // namespace null_gpu
