// What the runtime, the driver and NVML say about the machine. None of these calls opens a context.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <optional>

#include "log.h"
#include "settings.h"

using namespace null_gpu;

namespace {

constexpr int NVML_SUCCESS = 0;
constexpr int NVML_ERROR_NOT_SUPPORTED = 3;

cudaDeviceProp properties_of(int gpu) {
  cudaDeviceProp properties{};
  std::snprintf(properties.name, sizeof properties.name, "%s", card().name);
  properties.pciBusID = settings().visible_gpus[gpu];
  properties.uuid.bytes[0] = static_cast<char>(properties.pciBusID + 1);
  const char* machine = std::getenv("NULL_GPU_MACHINE");
  std::snprintf(properties.uuid.bytes + 1, sizeof properties.uuid.bytes - 1, "%s", machine ? machine : "");
  properties.major = card().capability / 10;
  properties.minor = card().capability % 10;
  properties.totalGlobalMem = card().memory_bytes;
  properties.l2CacheSize = static_cast<int>(card().l2_bytes);
  properties.multiProcessorCount = card().num_multiprocessors;
  properties.maxThreadsPerMultiProcessor = card().threads_per_multiprocessor;
  properties.maxBlocksPerMultiProcessor = card().threads_per_multiprocessor / 64;
  properties.sharedMemPerBlock = DEFAULT_SHARED_BYTES;
  properties.sharedMemPerBlockOptin = card().most_shared_bytes;
  properties.reservedSharedMemPerBlock = card().capability >= 80 ? KIB : 0;
  properties.sharedMemPerMultiprocessor = card().most_shared_bytes + properties.reservedSharedMemPerBlock;
  properties.regsPerBlock = 65536;
  properties.regsPerMultiprocessor = 65536;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = MOST_THREADS_PER_BLOCK;
  properties.maxThreadsDim[0] = MOST_THREADS_PER_BLOCK;
  properties.maxThreadsDim[1] = MOST_THREADS_PER_BLOCK;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = UINT16_MAX;
  properties.maxGridSize[2] = UINT16_MAX;
  properties.unifiedAddressing = 1;
  return properties;
}

/// The runtime and the driver number the attributes alike.
std::optional<size_t> attribute_of(const cudaDeviceProp& properties, int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return properties.major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return properties.minor;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return properties.l2CacheSize;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return properties.multiProcessorCount;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return properties.maxThreadsPerMultiProcessor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return properties.sharedMemPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return properties.sharedMemPerBlockOptin;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return properties.sharedMemPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return properties.warpSize;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return properties.maxThreadsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return properties.maxGridSize[0];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return properties.maxGridSize[1];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return properties.maxGridSize[2];
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: return 0;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: return 0;
    default: return std::nullopt;
  }
}

void* own_function(const std::string& name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(library, name.c_str());
}

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = settings().driver_version;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  if (settings().driver_version / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
  *count = num_gpus();
  return *count > 0 ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  if (!is_gpu(gpu)) return fail(cudaErrorInvalidDevice);
  *properties = properties_of(gpu);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  if (!is_gpu(gpu)) return fail(cudaErrorInvalidDevice);
  const std::optional<size_t> known = attribute_of(properties_of(gpu), attribute);
  if (!known) return fail(cudaErrorNotSupported, "the null GPU has no attribute " + std::to_string(attribute) + " yet");
  *value = static_cast<int>(*known);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = own_function(std::string(name) + "_v2");
  if (!*function) *function = own_function(name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return num_gpus() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

/// NVRTC asks for the driver's private functions, to use its cache of compiled code, and does without them.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDriverGetVersion(int* version) { return static_cast<CUresult>(cudaDriverGetVersion(version)); }

CUresult cuDeviceGetCount(int* count) {
  *count = num_gpus();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int gpu) {
  *device = gpu;
  return is_gpu(gpu) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice) {
  std::snprintf(name, capacity, "%s", card().name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice gpu) {
  *uuid = properties_of(gpu).uuid;
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = card().memory_bytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice gpu) {
  return static_cast<CUresult>(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), gpu));
}

// libtorch's allocator asks NVML about NVLink fabrics and, when memory runs out, about other processes. There are none.

int nvmlInit_v2() { return NVML_SUCCESS; }

int nvmlDeviceGetHandleByPciBusId_v2(const char*, const void** device) {
  *device = &card();
  return NVML_SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return NVML_SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

/// The caller presets the answer to "no fabric".
int nvmlDeviceGetGpuFabricInfoV(void*, void*) { return NVML_SUCCESS; }

int nvmlDeviceGetNvLinkRemoteDeviceType(void*, unsigned, void*) { return NVML_ERROR_NOT_SUPPORTED; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void*, unsigned, void*) { return NVML_ERROR_NOT_SUPPORTED; }
}
