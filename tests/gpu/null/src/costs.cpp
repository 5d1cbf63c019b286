#include "costs.h"

#include <algorithm>
#include <initializer_list>

namespace null_gpu {
namespace {

bool is_any_of(const Operator& call, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), call.name) != names.end();
}

int64_t output_bytes(const Operator& call) {
  int64_t bytes = 0;
  for (const TensorView& output : call.outputs) bytes += output.bytes();
  return bytes;
}

/// What the caller passed as `out`. It is among the inputs and among the outputs, but is only written.
int64_t out_argument_bytes(const Operator& call) {
  const bool is_in_place = call.name.back() == '_';
  if (is_in_place) return 0;
  const std::vector<const TensorView*> inputs = call.inputs();
  int64_t bytes = 0;
  for (const TensorView& output : call.outputs) {
    const auto is_same = [&](const TensorView* input) { return input->address == output.address; };
    if (std::any_of(inputs.begin(), inputs.end(), is_same)) bytes += output.bytes();
  }
  return bytes;
}

int64_t bytes_of(const Operator& call) {
  const int64_t given_bytes = call.input_bytes() - out_argument_bytes(call);
  // These write their first argument without reading it.
  if (is_any_of(call, {"aten::copy_", "aten::fill_", "aten::zero_", "aten::normal_", "aten::uniform_"})) {
    return given_bytes;
  }
  // These read only as much of their first argument as they return.
  if (is_any_of(call, {"aten::index_select", "aten::gather", "aten::take", "aten::index"}) && call.tensor(0)) {
    return given_bytes - call.tensor(0)->bytes() + 2 * output_bytes(call);
  }
  // These write only as much of their first argument as their last tensor holds, and read that much too if they add.
  if (is_any_of(call, {"aten::index_copy_", "aten::index_add_"}) && call.tensor(0)) {
    const int64_t touched_bytes = call.inputs().back()->num_elements() * call.tensor(0)->element_bytes;
    const int num_passes = call.name == "aten::index_add_" ? 2 : 1;
    return given_bytes - call.tensor(0)->bytes() + num_passes * touched_bytes;
  }
  return given_bytes + output_bytes(call);
}

/// Each element of the left operand meets one row of a matrix on the right, in whichever group it is.
Cost grouped_product_cost(const Operator& call) {
  Cost cost;
  cost.rate = "product";
  cost.flops = 2 * call.tensor(0)->num_elements() * call.tensor(1)->size(-1);
  return cost;
}

}  // namespace

Cost cost_of(const Operator& call) {
  if (call.name.rfind("tidepool::", 0) == 0) return own_kernel_cost(call);
  Cost cost = call.name == "aten::_grouped_mm" ? grouped_product_cost(call) : fused_attention_cost(call);
  cost.bytes = bytes_of(call);
  return cost;
}

}  // namespace null_gpu
