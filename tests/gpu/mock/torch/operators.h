// The groups of operators that the mock registers for CUDA tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace mock {

void register_storage_operators(torch::Library& library);
void register_copy(torch::Library& library);
void register_products(torch::Library& library);
void register_grouped_products(torch::Library& library);
void register_flash_attention(torch::Library& library);
void register_efficient_attention(torch::Library& library);

// The kernel of every other operator: it runs the CPU's kernel on the same bytes, under CUDA's rules.
void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace mock
