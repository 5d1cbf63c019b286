// The parts of libtorch that tch does not bind. shim.rs declares these functions.

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdlib>
#include <optional>

#include "guarded.h"

namespace {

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

// A thread makes the transfers of one device.
c10::Stream transfer_stream(c10::Device device) {
  thread_local std::optional<c10::Stream> stream;
  if (!stream) stream = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  return *stream;
}

// oneDNN keeps compiled kernels for 1,024 shapes, twice over. Every micro-batch has new shapes, so that would grow the
// process by hundreds of megabytes. This runs before main, while setenv is safe.
__attribute__((constructor)) void bound_onednn_caches() {
  setenv("LRU_CACHE_CAPACITY", "64", 0);
  setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64", 0);
}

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

const char* tidepool_accelerator_bytes(int8_t index, int64_t* bytes) {
  return guarded([&] { *bytes = at::accelerator::getDeviceStats(index).allocated_bytes[0].current; });
}

const char* tidepool_empty_accelerator_cache() {
  return guarded([] { at::accelerator::emptyCache(); });
}

const char* tidepool_pinned_bytes(int64_t count, at::Tensor** tensor) {
  return guarded([&] { *tensor = new at::Tensor(at::empty({count}, at::TensorOptions(at::kByte).pinned_memory(true))); });
}

const char* tidepool_follow_compute_stream(int8_t index) {
  return guarded([&] {
    const c10::Device device(c10::kCUDA, index);
    c10::Event queued(device.type());
    queued.record(c10::impl::VirtualGuardImpl(device.type()).getDefaultStream(device));
    queued.block(transfer_stream(device));
  });
}

const char* tidepool_copy_on_transfer_stream(const at::Tensor* target, const at::Tensor* source) {
  return guarded([&] {
    const c10::Stream stream = transfer_stream(target->is_cpu() ? source->device() : target->device());
    const c10::StreamGuard guard(stream);
    target->copy_(*source, /*non_blocking=*/true);
    stream.synchronize();
  });
}

void tidepool_parallel_for(int64_t count, int64_t grain, const void* state, void (*body)(const void*, int64_t, int64_t)) {
  at::parallel_for(0, count, grain, [&](int64_t start, int64_t end) { body(state, start, end); });
}
}
