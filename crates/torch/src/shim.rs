//! The functions of shim.cpp, gpu_allocator.cpp and gpu_stream.cpp.

use std::ffi::{CStr, c_char, c_void};

use torch_sys::C_tensor;

unsafe extern "C" {
    pub fn tidepool_set_cpu_allocator(acquire: extern "C" fn(usize) -> *mut u8, release: unsafe extern "C" fn(*mut u8));
    pub fn tidepool_parallel_for(
        count: i64,
        grain: i64,
        state: *const c_void,
        body: unsafe extern "C" fn(*const c_void, i64, i64),
    );
    pub safe fn tidepool_start_pool(count: i32);
    pub safe fn omp_get_num_procs() -> i32;

    pub fn tidepool_prefer_expandable_segments() -> Status;
    pub fn tidepool_cap_reserved_bytes(index: i8, bytes: i64) -> Status;
    pub fn tidepool_gpu_bytes(index: i8, bytes: *mut AllocatorBytes) -> Status;
    pub fn tidepool_take_gpu_peaks(index: i8, bytes: *mut AllocatorBytes) -> Status;
    pub fn tidepool_empty_gpu_cache() -> Status;

    pub fn tidepool_use_gpu(index: i8) -> Status;
    pub fn tidepool_current_stream(index: i8, id: *mut i64) -> Status;
    pub fn tidepool_high_priority_stream(index: i8, id: *mut i64) -> Status;
    pub fn tidepool_use_stream(index: i8, id: i64) -> Status;
    pub fn tidepool_synchronize_stream(index: i8, id: i64) -> Status;
    pub fn tidepool_record_event(index: i8, id: i64, is_timed: bool, event: *mut *mut c_void) -> Status;
    pub fn tidepool_stream_wait(index: i8, id: i64, event: *const c_void) -> Status;
    pub fn tidepool_synchronize_event(event: *const c_void) -> Status;
    pub fn tidepool_milliseconds_between(start: *const c_void, end: *const c_void, milliseconds: *mut f64) -> Status;
    pub fn tidepool_delete_event(event: *mut c_void);
    pub fn tidepool_pinned_bytes(count: i64, tensor: *mut *mut C_tensor) -> Status;
    pub fn tidepool_queue_copy(target: *const C_tensor, source: *const C_tensor) -> Status;
    pub fn tidepool_is_sole_owner(tensor: *const C_tensor) -> bool;
}

/// Two of the CUDA allocator's counts.
#[repr(C)]
#[derive(Default)]
pub struct AllocatorBytes {
    pub allocated: i64,
    pub reserved: i64,
}

/// Null, or the message of a C++ exception.
#[repr(transparent)]
#[must_use]
pub struct Status(*const c_char);

impl Status {
    /// An error, if there was an exception.
    pub fn into_result(self) -> Result<(), tch::TchError> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: only the shim makes a status, from a C string that it keeps alive on this thread.
        Err(tch::TchError::Torch(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned()))
    }
}
