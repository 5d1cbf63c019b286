// The parts of libtorch that tch does not bind. shim.rs declares these functions.

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <string>

namespace at::native {
// Exported by libtorch, but its header is not shipped.
void mkldnn_matmul(const Tensor& left, const Tensor& right, const Tensor& result, float beta, float alpha);
}  // namespace at::native

namespace {

// Runs `body`. Returns null, or a message that is valid until this thread's next failure.
template <typename Body>
const char* guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

struct ForwardingAllocator final : c10::Allocator {
  void* (*acquire)(size_t);
  void (*release)(void*);

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes == 0 ? nullptr : acquire(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data || bytes == 0, "out of memory: could not allocate ", bytes, " bytes");
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

extern "C" {

void tidepool_set_cpu_allocator(void* (*acquire)(size_t), void (*release)(void*)) {
  // Never deleted: tensors in libtorch's own statics outlive ours.
  auto* allocator = new ForwardingAllocator;
  allocator->acquire = acquire;
  allocator->release = release;
  c10::SetCPUAllocator(allocator, 1);
}

const char* tidepool_take_accelerator_peak(int8_t index, int64_t* bytes) {
  return guarded([&] {
    *bytes = at::accelerator::getDeviceStats(index).allocated_bytes[0].peak;
    at::accelerator::resetPeakStats(index);
  });
}

void tidepool_parallel_for(int64_t count, int64_t grain, const void* state, void (*body)(const void*, int64_t, int64_t)) {
  at::parallel_for(0, count, grain, [&](int64_t start, int64_t end) { body(state, start, end); });
}

const char* tidepool_onednn_matmul(const at::Tensor* left, const at::Tensor* right, const at::Tensor* result, float beta) {
  return guarded([&] { at::native::mkldnn_matmul(*left, *right, *result, beta, 1); });
}
}
