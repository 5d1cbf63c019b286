// The parts of libtorch that tch does not bind. shim.rs declares these functions.

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include <cstdlib>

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

void tidepool_parallel_for(int64_t count, int64_t grain, const void* state,
                           void (*body)(const void*, int64_t, int64_t)) {
  at::parallel_for(0, count, grain, [&](int64_t start, int64_t end) { body(state, start, end); });
}

// Leaves the calling thread with a pool of `count` OpenMP threads, itself included, until it ends.
void tidepool_start_pool(int count) {
#pragma omp parallel num_threads(count)
  {
    // The compiler would remove an empty region.
#pragma omp barrier
  }
}
}
