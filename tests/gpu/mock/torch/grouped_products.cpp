// libtorch's product of groups of rows, as a card that has the kernel runs it: with the groups' ends left on the device.

#include <ATen/native/GroupedMMUtils.h>
#include <c10/core/DeviceGuard.h>

#include "device/settings.h"
#include "torch/operators.h"
#include "torch/tensors.h"

namespace mock {
namespace {

// All the tensors are on the CPU. With two matrices, the groups divide the depth, and each has a result of its own.
void compute_groups(const Tensor& left, const Tensor& right, const Tensor& ends, const Tensor& result) {
  const Tensor wide_left = left.to(at::kFloat);
  const Tensor wide_right = right.to(at::kFloat);
  int64_t start = 0;
  for (int64_t group = 0; group < ends.size(0); group++) {
    const int64_t end = ends[group].item<int64_t>();
    if (right.dim() == 3) {
      result.slice(0, start, end).copy_(wide_left.slice(0, start, end).mm(wide_right[group]));
    } else {
      result[group].copy_(wide_left.slice(1, start, end).mm(wide_right.slice(0, start, end)));
    }
    start = end;
  }
}

Tensor grouped_product(const Tensor& left, const Tensor& right, const OptionalTensor& ends, const OptionalTensor& bias,
                       std::optional<at::ScalarType> result_type) {
  at::native::_grouped_mm_validate_inputs(left, right, ends, bias, result_type);
  const int generation = settings().capability / 10;
  const bool is_bf16 = left.scalar_type() == at::kBFloat16 && right.scalar_type() == at::kBFloat16;
  TORCH_CHECK(is_bf16 && left.dim() == 2 && (generation == 9 || generation == 10),
              "the mock GPU has _grouped_mm only for a left matrix in bf16, on compute capability 9 or 10");
  check_same_device("_grouped_mm", left.device(), {right, *ends});

  const c10::DeviceGuard guard(left.device());
  const at::ScalarType type = at::native::_resolve_grouped_mm_out_dtype(left, right, result_type);
  const Tensor result = at::native::create_grouped_gemm_output_tensor(left, right, ends, type);
  queue_kernel("grouped_products", {left, right, *ends}, {result},
               [left = host_view(left), right = host_view(right), ends = host_view(*ends), view = host_view(result)] {
                 compute_groups(left, right, ends, view);
               });
  return result;
}

}  // namespace

void register_grouped_products(torch::Library& library) { library.impl("_grouped_mm", grouped_product); }

}  // namespace mock
