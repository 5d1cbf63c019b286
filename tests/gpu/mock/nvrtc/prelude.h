// CUDA's keywords and built-in functions for a host compiler. This text goes before every kernel's source.
// Like NVRTC, it offers no headers. Add a built-in here when a kernel first needs it.
#pragma once

#include "kernels/interface.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// One block runs at a time, so a static variable is shared by exactly its threads.
#define __shared__ static
#define __syncthreads() ::mock::wait_at_barrier(__LINE__)

#define threadIdx (::mock::position.thread)
#define blockIdx (::mock::position.block)
#define blockDim (::mock::position.block_size)
#define gridDim (::mock::position.grid_size)

// The linker defines these.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

namespace mock {

// These read and write nothing of the kernel's, so their accesses need no check.
#define MOCK_UNCHECKED __attribute__((no_sanitize_address))

template <typename T>
__forceinline__ unsigned long long to_word(T value) {
  static_assert(sizeof(T) <= 8, "the mock GPU passes at most eight bytes at once");
  unsigned long long word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return word;
}

template <typename T>
__forceinline__ T from_word(unsigned long long word) {
  static_assert(sizeof(T) <= 8, "the mock GPU passes at most eight bytes at once");
  T value;
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}

__forceinline__ unsigned lane() { return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % 32; }

template <typename T>
__forceinline__ T shuffle(unsigned mask, T value, unsigned source_lane) {
  return from_word<T>(exchange_in_warp(mask, to_word(value), source_lane % 32));
}

MOCK_UNCHECKED __forceinline__ bool lies_within(const Bounds& bounds, const void* address, unsigned long bytes) {
  const char* start = static_cast<const char*>(address);
  return bounds.start <= start && start + bytes <= bounds.end;
}

// Most accesses are to the same memory as the last, so this spares them a search.
MOCK_UNCHECKED __forceinline__ void check_quickly(const void* address, unsigned long bytes, bool writes) {
  if (lies_within(last_permitted[writes], address, bytes) || lies_within({__bss_start, _end}, address, bytes)) return;
  check_access(address, bytes, writes);
}

// A pointer counts as written unless it is to const.
template <typename T>
constexpr ParameterKind KIND_OF = ParameterKind::value;
template <typename T>
constexpr ParameterKind KIND_OF<T*> = ParameterKind::written_pointer;
template <typename T>
constexpr ParameterKind KIND_OF<const T*> = ParameterKind::read_pointer;

template <auto KERNEL>
struct Wrapper;

template <typename... Types, void (*KERNEL)(Types...)>
struct Wrapper<KERNEL> {
  static constexpr Parameter PARAMETERS[] = {{KIND_OF<Types>, sizeof(Types)}...};

  template <int... INDICES>
  MOCK_UNCHECKED static void run_thread(const unsigned long long* arguments) {
    KERNEL(from_word<Types>(arguments[INDICES])...);
  }

  static constexpr KernelEntry ENTRY = {
      sizeof...(Types), PARAMETERS, run_thread<__integer_pack(int(sizeof...(Types)))...>,
      __bss_start,      _end,       __ehdr_start,
  };
};

}  // namespace mock

#define MOCK_EXPORT_KERNEL(name)                                                                 \
  extern "C" __attribute__((visibility("default"))) const mock::KernelEntry mock_kernel_##name = \
      mock::Wrapper<name>::ENTRY;

// The compiler's sanitizers call these at each access through a pointer.
#define MOCK_CHECK_ACCESSES(suffix, bytes, ...)                                                 \
  extern "C" MOCK_UNCHECKED void __asan_load##suffix##_noabort(void* address, ##__VA_ARGS__) {  \
    mock::check_quickly(address, bytes, false);                                                 \
  }                                                                                             \
  extern "C" MOCK_UNCHECKED void __asan_store##suffix##_noabort(void* address, ##__VA_ARGS__) { \
    mock::check_quickly(address, bytes, true);                                                  \
  }
MOCK_CHECK_ACCESSES(1, 1)
MOCK_CHECK_ACCESSES(2, 2)
MOCK_CHECK_ACCESSES(4, 4)
MOCK_CHECK_ACCESSES(8, 8)
MOCK_CHECK_ACCESSES(16, 16)
MOCK_CHECK_ACCESSES(N, count, long count)
extern "C" void __asan_handle_no_return() {}
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void*) { mock::fail_misaligned(); }

template <typename T>
__forceinline__ T __shfl_sync(unsigned mask, T value, int source_lane) {
  return mock::shuffle(mask, value, source_lane);
}

template <typename T>
__forceinline__ T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return mock::shuffle(mask, value, mock::lane() ^ distance);
}

template <typename T>
__forceinline__ T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  return mock::shuffle(mask, value, mock::lane() + distance < 32 ? mock::lane() + distance : mock::lane());
}

template <typename T>
__forceinline__ T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return mock::shuffle(mask, value, mock::lane() >= distance ? mock::lane() - distance : mock::lane());
}

__forceinline__ void __syncwarp(unsigned mask = 0xffffffffu) { mock::shuffle(mask, 0, 0); }

// Threads take turns only at barriers and shuffles, so every statement is atomic.
template <typename T>
__forceinline__ T atomicAdd(T* place, T value) {
  const T previous = *place;
  *place = previous + value;
  return previous;
}

__forceinline__ unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
__forceinline__ float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// On a GPU these two are instructions of PTX.
__forceinline__ float half_bits_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
__forceinline__ unsigned short float_to_half_bits(float value) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
}

#define MOCK_MIN_AND_MAX(T)                                 \
  __forceinline__ T min(T a, T b) { return b < a ? b : a; } \
  __forceinline__ T max(T a, T b) { return a < b ? b : a; }
MOCK_MIN_AND_MAX(int)
MOCK_MIN_AND_MAX(unsigned)
MOCK_MIN_AND_MAX(long long)
MOCK_MIN_AND_MAX(unsigned long long)

extern "C" {
float expf(float);
float logf(float);
float log1pf(float);
float sqrtf(float);
float fabsf(float);
float tanhf(float);
double exp(double);
double log(double);
double sqrt(double);
}

// These ignore a NaN, as CUDA's do. The C library's would be a call each.
#define fmaxf mock_fmaxf
#define fminf mock_fminf
__forceinline__ float fmaxf(float a, float b) { return a < b || a != a ? b : a; }
__forceinline__ float fminf(float a, float b) { return b < a || a != a ? b : a; }

// The C library is slow to report an underflow, and masked scores give many.
__forceinline__ float __expf(float value) { return value < -104.0f ? 0.0f : expf(value); }
__forceinline__ float __logf(float value) { return logf(value); }
__forceinline__ float rsqrtf(float value) { return 1.0f / sqrtf(value); }
