// The parts of libtorch that the kernels need and tch does not bind. shim.rs declares these functions.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/record_function.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "guarded.h"

namespace {

using PoolId = std::pair<unsigned long long, unsigned long long>;

// at::cuda::CUDAGraph is found at run time, because its header needs the CUDA toolkit and a CPU build of libtorch must
// still link. Its size is not known here, so it gets far more room than its few fields need.
struct alignas(64) GraphStorage {
  unsigned char bytes[4096];
};

constexpr int CAPTURE_MODE_THREAD_LOCAL = 1;

template <typename Signature>
Signature* find_function(const char* symbol) {
  void* address = dlsym(RTLD_DEFAULT, symbol);
  TORCH_CHECK(address, "this libtorch has no CUDA graphs: ", symbol, " is missing");
  return reinterpret_cast<Signature*>(address);
}

// A graph cannot be captured on the default stream. Each thread keeps one other, since cuBLAS keeps a workspace for
// every stream that it has seen.
c10::Stream side_stream(c10::Device device) {
  thread_local std::optional<c10::Stream> stream;
  if (!stream || stream->device() != device) {
    stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(device);
  }
  return *stream;
}

thread_local std::optional<c10::Stream> stream_to_restore;

}  // namespace

extern "C" {

const char* tidepool_kernels_stream(int8_t index, void** handle) {
  return guarded([&] {
    *handle = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(c10::Device(c10::kCUDA, index)).native_handle();
  });
}

const char* tidepool_kernels_enter_side_stream(int8_t index) {
  return guarded([&] {
    const c10::Stream stream = side_stream(c10::Device(c10::kCUDA, index));
    stream_to_restore = c10::impl::VirtualGuardImpl(c10::kCUDA).exchangeStream(stream);
  });
}

const char* tidepool_kernels_leave_side_stream() {
  return guarded([] { c10::impl::VirtualGuardImpl(c10::kCUDA).exchangeStream(stream_to_restore.value()); });
}

// Gives null if no profiler is listening.
at::RecordFunction* tidepool_kernels_open_range(const char* name, const at::Tensor* const* tensors, int64_t count) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  if (!callbacks) return nullptr;
  std::vector<c10::IValue> inputs;
  for (int64_t index = 0; index < count; ++index) inputs.emplace_back(*tensors[index]);
  auto* range = new at::RecordFunction(std::move(*callbacks));
  range->before(name, c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  return range;
}

void tidepool_kernels_close_range(at::RecordFunction* range) { delete range; }

const char* tidepool_kernels_flash_forward(const at::Tensor* queries, const at::Tensor* keys, const at::Tensor* values,
                                           const at::Tensor* query_starts, const at::Tensor* key_starts,
                                           int64_t most_queries, int64_t most_keys, bool is_causal,
                                           int64_t keys_before, at::Tensor** output, at::Tensor** log_totals) {
  return guarded([&] {
    // A negative `keys_before` means that there is no sliding window.
    std::optional<int64_t> window_left;
    std::optional<int64_t> window_right;
    if (keys_before >= 0) {
      window_left = keys_before;
      window_right = 0;
    }
    auto results = at::_flash_attention_forward(*queries, *keys, *values, *query_starts, *key_starts, most_queries,
                                                most_keys, /*dropout_p=*/0.0, is_causal, /*return_debug_mask=*/false,
                                                /*scale=*/std::nullopt, window_left, window_right);
    *output = new at::Tensor(std::get<0>(results));
    *log_totals = new at::Tensor(std::get<1>(results));
  });
}

const char* tidepool_kernels_new_pool(unsigned long long* id) {
  return guarded([&] { std::tie(id[0], id[1]) = find_function<PoolId()>("_ZN2at4cuda17graph_pool_handleEv")(); });
}

const char* tidepool_kernels_new_graph(GraphStorage** graph) {
  return guarded([&] {
    auto storage = std::make_unique<GraphStorage>();
    find_function<void(void*, bool)>("_ZN2at4cuda9CUDAGraphC1Eb")(storage.get(), /*keep_graph=*/false);
    *graph = storage.release();
  });
}

const char* tidepool_kernels_begin_capture(GraphStorage* graph, const unsigned long long* pool) {
  return guarded([&] {
    const char* symbol = "_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode";
    find_function<void(void*, PoolId, int)>(symbol)(graph, {pool[0], pool[1]}, CAPTURE_MODE_THREAD_LOCAL);
  });
}

const char* tidepool_kernels_end_capture(GraphStorage* graph) {
  return guarded([&] { find_function<void(void*)>("_ZN2at4cuda9CUDAGraph11capture_endEv")(graph); });
}

const char* tidepool_kernels_replay(GraphStorage* graph) {
  return guarded([&] {
    static const auto replay = find_function<void(void*)>("_ZN2at4cuda9CUDAGraph6replayEv");
    replay(graph);
  });
}

const char* tidepool_kernels_delete_graph(GraphStorage* graph) {
  return guarded([&] {
    const std::unique_ptr<GraphStorage> storage(graph);
    find_function<void(void*)>("_ZN2at4cuda9CUDAGraphD1Ev")(graph);
  });
}
}
