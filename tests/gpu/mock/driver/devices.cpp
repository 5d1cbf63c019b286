// The driver's functions for devices, contexts and errors.

#include <unistd.h>

#include <cstdio>

#include "device/memory.h"
#include "device/settings.h"
#include "driver/calls.h"

using namespace mock;

namespace {

// A context's handle is the address of its device's entry.
char contexts[MAX_DEVICES];

// The values of CUdevice_attribute that the mock knows.
enum class Attribute {
  num_multiprocessors = 16,
  capability_major = 75,
  capability_minor = 76,
  can_map_pages = 102,
  has_memory_pools = 115,
};

int attribute_value(Attribute attribute) {
  switch (attribute) {
    case Attribute::num_multiprocessors:
      return 132;
    case Attribute::capability_major:
      return settings().capability / 10;
    case Attribute::capability_minor:
      return settings().capability % 10;
    case Attribute::can_map_pages:
    case Attribute::has_memory_pools:
      return 1;
  }
  fail(text("the device attribute ", static_cast<int>(attribute), " is not modelled"));
}

struct ErrorWords {
  Status status;
  const char* name;
  const char* meaning;
};

constexpr ErrorWords ERROR_WORDS[] = {
    {Status::success, "CUDA_SUCCESS", "no error"},
    {Status::invalid_value, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {Status::no_device, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {Status::invalid_device, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {Status::invalid_image, "CUDA_ERROR_INVALID_IMAGE", "device kernel image is invalid"},
    {Status::invalid_context, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {Status::no_binary_for_gpu, "CUDA_ERROR_NO_BINARY_FOR_GPU", "no kernel image is available for the device"},
    {Status::invalid_handle, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {Status::not_found, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {Status::not_ready, "CUDA_ERROR_NOT_READY", "device not ready"},
    {Status::illegal_address, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"},
    {Status::capture_unsupported, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "not permitted when stream is capturing"},
    {Status::capture_invalidated, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", "a previous error during capture"},
};

const ErrorWords& words_for(Status status) {
  for (const ErrorWords& words : ERROR_WORDS) {
    if (words.status == status) return words;
  }
  throw CudaError(Status::invalid_value, text("there is no error ", static_cast<int>(status)));
}

// Runs a call that names a device.
template <typename Body>
Status device_call(int device, Body body) {
  return driver_call([&] {
    check_device(device);
    body();
  });
}

}  // namespace

extern "C" {

Status cuInit(unsigned) { return settings().num_devices > 0 ? Status::success : Status::no_device; }

Status cuDriverGetVersion(int* version) {
  return driver_call([&] { *version = CUDA_VERSION_NUMBER; });
}

Status cuGetErrorName(Status status, const char** name) {
  return driver_call([&] { *name = words_for(status).name; });
}

Status cuGetErrorString(Status status, const char** meaning) {
  return driver_call([&] { *meaning = words_for(status).meaning; });
}

Status cuDeviceGetCount(int* count) {
  return driver_call([&] { *count = settings().num_devices; });
}

Status cuDeviceGet(int* device, int ordinal) {
  return device_call(ordinal, [&] { *device = ordinal; });
}

Status cuDeviceGetName(char* name, int capacity, int device) {
  return device_call(device, [&] { std::snprintf(name, capacity, "Mock GPU sm_%d", settings().capability); });
}

// Each process has memory of its own, so it shares no GPU with another.
Status cuDeviceGetUuid_v2(char* uuid, int device) {
  return device_call(device, [&] { std::snprintf(uuid, 16, "%011d-%03d", getpid(), device % 1000); });
}

Status cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return device_call(device, [&] { *bytes = settings().total_bytes; });
}

Status cuDeviceGetAttribute(int* value, Attribute attribute, int device) {
  return device_call(device, [&] { *value = attribute_value(attribute); });
}

Status cuDevicePrimaryCtxRetain(char** context, int device) {
  return device_call(device, [&] {
    trace("context", device, -1, "retained");
    *context = &contexts[device];
  });
}

Status cuDevicePrimaryCtxRelease_v2(int device) {
  return device_call(device, [&] { trace("context", device, -1, "released"); });
}

Status cuCtxGetCurrent(char** context) {
  return driver_call([&] { *context = current_context() ? &contexts[*current_context()] : nullptr; });
}

Status cuCtxSetCurrent(char* context) {
  if (!context) return driver_call([] { set_current_context(std::nullopt); });
  const int device = context - contexts;
  return device_call(device, [&] { set_current_context(device); });
}

Status cuCtxSynchronize() {
  return driver_call([] { synchronize_device(require_context(), "a wait for the device"); });
}

Status cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
  return driver_call([&] {
    *free_bytes = DeviceMemory::of(require_context()).free_bytes();
    *total_bytes = settings().total_bytes;
  });
}
}
