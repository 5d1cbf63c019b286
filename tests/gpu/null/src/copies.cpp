// Copies and fills.

#include "contexts.h"
#include "invention.h"
#include "log.h"
#include "shadow.h"
#include "streams.h"

using namespace null_gpu;

namespace {

Cost moving(size_t bytes) {
  Cost cost;
  cost.bytes = static_cast<int64_t>(bytes);
  return cost;
}

Work upload(Span target, const void* values) {
  Work work;
  work.kind = "upload";
  work.spans = {target};
  work.run = [=] {
    shadow::write(target, values);
    return moving(target.bytes);
  };
  return work;
}

Work download(void* values, Span source) {
  Work work;
  work.kind = "download";
  work.spans = {source};
  work.run = [=, type = downloaded_type(source)] {
    if (!type) {
      invent_scratch(values, source.bytes);
    } else if (!shadow::read(source, values)) {
      invent_elements(values, source.bytes, *type);
      // This restores any known bytes at the start, such as the draws that come before a step's routes.
      shadow::read(source, values);
    }
    return moving(source.bytes);
  };
  return work;
}

Work copy_on_device(Span target, Span source) {
  Work work;
  work.spans = {target, source};
  work.run = [=] {
    std::vector<char> values(source.bytes <= shadow::MOST_BYTES ? source.bytes : 0);
    if (!values.empty() && shadow::read(source, values.data())) {
      shadow::write(target, values.data());
    } else {
      shadow::forget(target);
    }
    return moving(2 * source.bytes);
  };
  return work;
}

cudaError_t submit_checked(cudaStream_t stream, Work work, const char* call) {
  work.name = operator_name_or(call);
  for (const Span& span : work.spans) {
    if (!is_device_memory(span)) return fail(cudaErrorInvalidValue, work.name + " reached outside device memory");
  }
  submit(stream, std::move(work));
  return cudaSuccess;
}

/// CUDA copies pageable memory through a buffer of its own, and may wait for the stream to do so.
cudaError_t copy_with_host(cudaStream_t stream, Work work, Span on_host) {
  const char* const call = "a copy of pageable memory";
  const bool is_pageable = !is_pinned(on_host);
  if (CUgraph_st* capture = capture_on(stream); capture && is_pageable) return spoil(*capture, call);
  if (const cudaError_t error = submit_checked(stream, std::move(work), "cudaMemcpyAsync")) return error;
  if (is_pageable) count_blocking_copy(call);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  use_context(__func__);
  if (bytes == 0) return cudaSuccess;
  const Span to(target, bytes);
  const Span from(source, bytes);
  switch (kind) {
    case cudaMemcpyHostToDevice: return copy_with_host(stream, upload(to, source), from);
    case cudaMemcpyDeviceToHost: return copy_with_host(stream, download(target, from), to);
    case cudaMemcpyDeviceToDevice: return submit_checked(stream, copy_on_device(to, from), __func__);
    default: return fail(cudaErrorNotSupported, "the null GPU has no copy of kind " + std::to_string(kind) + " yet");
  }
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = cudaMemcpyAsync(target, source, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* pointer, int, size_t bytes, cudaStream_t stream) {
  use_context(__func__);
  if (bytes == 0) return cudaSuccess;
  const Span target(pointer, bytes);
  Work work;
  work.spans = {target};
  work.run = [=] {
    shadow::forget(target);
    return moving(bytes);
  };
  return submit_checked(stream, std::move(work), __func__);
}

cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return cudaMemsetAsync(pointer, value, bytes, nullptr);
}
}
