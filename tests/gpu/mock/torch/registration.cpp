// Registers a kernel for each operator that has one in the real libtorch_cuda.so.
//
// One fallback for the whole backend would not do, because it loses to composite kernels. Some operators would then
// take another path than on a real GPU.

#include <fstream>

#include "device/paths.h"
#include "device/report.h"
#include "torch/operators.h"

namespace mock {
namespace {

void refuse_operator(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK(false, "CUDA has ", op.operator_name(), ", but the mock GPU does not");
}

// The CPU's kernel of a view touches only the shape.
void run_cpu_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

bool is_view(const c10::FunctionSchema& schema) {
  const auto is_read_only_alias = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  const auto& results = schema.returns();
  return schema.name() == "aten::is_set_to" || std::any_of(results.begin(), results.end(), is_read_only_alias);
}

torch::CppFunction general_kernel(const c10::OperatorHandle& op) {
  if (is_view(op.schema())) return torch::CppFunction::makeFromBoxedFunction<run_cpu_view>();
  // `set_` would swap the storage of a host view, and leave the tensor itself as it was.
  const bool can_run = op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) && op.schema().name() != "aten::set_";
  if (can_run) return torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel>();
  return torch::CppFunction::makeFromBoxedFunction<refuse_operator>();
}

// `name` is as in "aten::add.Tensor".
std::optional<c10::OperatorHandle> find_operator(const std::string& name) {
  const size_t dot = name.find('.');
  const std::string overload = dot == name.npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchema({name.substr(0, dot), overload});
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  register_storage_operators(library);
  register_copy(library);
  register_products(library);
  register_grouped_products(library);
  register_flash_attention(library);
  register_efficient_attention(library);

  const std::string path = build_folder() + "/cuda_operators.txt";
  std::ifstream names(path);
  if (!names) fail("cannot read " + path);
  for (std::string name; names >> name;) {
    const auto op = find_operator(name);
    if (op && !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) library.impl(name.c_str(), general_kernel(*op));
  }
}

}  // namespace mock
