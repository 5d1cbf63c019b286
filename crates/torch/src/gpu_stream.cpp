// A GPU's streams and events, through the interface that every build of libtorch has.
// shim.rs declares these functions.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "guarded.h"

namespace {

c10::impl::VirtualGuardImpl cuda() { return c10::impl::VirtualGuardImpl(c10::kCUDA); }

c10::Device gpu(int8_t index) { return c10::Device(c10::kCUDA, index); }

c10::Stream stream_of(int8_t index, int64_t id) { return c10::Stream::unpack3(id, index, c10::kCUDA); }

}  // namespace

extern "C" {

const char* tidepool_use_gpu(int8_t index) {
  return guarded([&] {
    // The device comes first, so that nothing libtorch does as it starts can open a context on GPU 0.
    cuda().setDevice(gpu(index));
    at::globalContext().lazyInitDevice(c10::kCUDA);
  });
}

const char* tidepool_current_stream(int8_t index, int64_t* id) {
  return guarded([&] { *id = cuda().getStream(gpu(index)).id(); });
}

const char* tidepool_high_priority_stream(int8_t index, int64_t* id) {
  return guarded([&] { *id = cuda().getStreamFromGlobalPool(gpu(index), /*isHighPriority=*/true).id(); });
}

const char* tidepool_use_stream(int8_t index, int64_t id) {
  return guarded([&] { cuda().exchangeStream(stream_of(index, id)); });
}

const char* tidepool_synchronize_stream(int8_t index, int64_t id) {
  return guarded([&] { stream_of(index, id).synchronize(); });
}

const char* tidepool_record_event(int8_t index, int64_t id, bool is_timed, c10::Event** event) {
  return guarded([&] {
    c10::Event recorded(c10::kCUDA, is_timed ? c10::EventFlag::BACKEND_DEFAULT : c10::EventFlag::PYTORCH_DEFAULT);
    recorded.record(stream_of(index, id));
    *event = new c10::Event(std::move(recorded));
  });
}

const char* tidepool_stream_wait(int8_t index, int64_t id, const c10::Event* event) {
  return guarded([&] { event->block(stream_of(index, id)); });
}

const char* tidepool_synchronize_event(const c10::Event* event) {
  return guarded([&] { event->synchronize(); });
}

const char* tidepool_milliseconds_between(const c10::Event* start, const c10::Event* end, double* milliseconds) {
  return guarded([&] { *milliseconds = start->elapsedTime(*end); });
}

void tidepool_delete_event(c10::Event* event) { delete event; }

const char* tidepool_pinned_bytes(int64_t count, at::Tensor** tensor) {
  const auto options = at::TensorOptions(at::kByte).pinned_memory(true);
  return guarded([&] { *tensor = new at::Tensor(at::empty({count}, options)); });
}

const char* tidepool_queue_copy(const at::Tensor* target, const at::Tensor* source) {
  return guarded([&] { target->copy_(*source, /*non_blocking=*/true); });
}

bool tidepool_is_sole_owner(const at::Tensor* tensor) {
  const c10::Storage& storage = tensor->storage();
  return tensor->use_count() == 1 && storage.use_count() == 1 && storage.nbytes() == tensor->nbytes();
}
}
