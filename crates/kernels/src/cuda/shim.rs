//! The functions of shim.cpp, and safe forms of those that stand alone.
//!
//! Like tch's plain methods, they panic on an error of libtorch's, which [`tidepool_torch::catch`] turns into an error.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use tch::Tensor;
use tidepool_torch::Status;
use torch_sys::C_tensor;

unsafe extern "C" {
    pub fn tidepool_kernels_stream(index: i8, handle: *mut *mut c_void) -> Status;
    pub fn tidepool_kernels_enter_side_stream(index: i8) -> Status;
    pub fn tidepool_kernels_leave_side_stream() -> Status;
    fn tidepool_kernels_open_range(name: *const c_char, tensors: *const *const C_tensor, count: i64) -> *mut c_void;
    fn tidepool_kernels_close_range(range: *mut c_void);
    fn tidepool_kernels_flash_forward(
        queries: *const C_tensor,
        keys: *const C_tensor,
        values: *const C_tensor,
        query_starts: *const C_tensor,
        key_starts: *const C_tensor,
        most_queries: i64,
        most_keys: i64,
        is_causal: bool,
        keys_before: i64,
        output: *mut *mut C_tensor,
        log_totals: *mut *mut C_tensor,
    ) -> Status;
    pub fn tidepool_kernels_new_pool(id: *mut [u64; 2]) -> Status;
    pub fn tidepool_kernels_new_graph(graph: *mut *mut c_void) -> Status;
    pub fn tidepool_kernels_begin_capture(graph: *mut c_void, pool: *const [u64; 2]) -> Status;
    pub fn tidepool_kernels_end_capture(graph: *mut c_void) -> Status;
    pub fn tidepool_kernels_replay(graph: *mut c_void) -> Status;
    pub fn tidepool_kernels_delete_graph(graph: *mut c_void) -> Status;
}

/// Runs `body` as a named range in libtorch's profiler, if one is listening.
pub fn annotate<T>(name: &CStr, body: impl FnOnce() -> T) -> T {
    annotate_with_inputs(name, &[], body)
}

/// Like [`annotate`], for work that libtorch cannot see into, with the `tensors` that it touches.
pub(super) fn annotate_with_inputs<T>(name: &CStr, tensors: &[&Tensor], body: impl FnOnce() -> T) -> T {
    struct Range(*mut c_void);
    impl Drop for Range {
        fn drop(&mut self) {
            // SAFETY: the pointer is null or an open range, which is closed only here.
            unsafe { tidepool_kernels_close_range(self.0) }
        }
    }

    let pointers = Vec::from_iter(tensors.iter().map(|tensor| tensor.as_ptr()));
    // SAFETY: the name and the tensors outlive the range.
    let _range = Range(unsafe { tidepool_kernels_open_range(name.as_ptr(), pointers.as_ptr(), pointers.len() as i64) });
    body()
}

/// The arguments of libtorch's flash attention over segments of different lengths.
pub(crate) struct FlashCall<'a> {
    pub queries: &'a Tensor,
    pub keys: &'a Tensor,
    pub values: &'a Tensor,
    pub query_starts: &'a Tensor,
    pub key_starts: &'a Tensor,
    pub most_queries: i64,
    pub most_keys: i64,
    pub is_causal: bool,
    /// How many keys before its own a query sees, if there is a sliding window.
    pub keys_before: Option<i64>,
}

impl FlashCall<'_> {
    /// The output [queries, heads, head size] and the log-sum-exps [heads, queries].
    pub fn forward(&self) -> (Tensor, Tensor) {
        let mut output = null_mut();
        let mut log_totals = null_mut();
        // SAFETY: the inputs outlive the call. If it succeeds, it has made two new tensors, which are ours to free.
        unsafe {
            let status = tidepool_kernels_flash_forward(
                self.queries.as_ptr(),
                self.keys.as_ptr(),
                self.values.as_ptr(),
                self.query_starts.as_ptr(),
                self.key_starts.as_ptr(),
                self.most_queries,
                self.most_keys,
                self.is_causal,
                self.keys_before.unwrap_or(-1),
                &raw mut output,
                &raw mut log_totals,
            );
            status.into_result().unwrap();
            (Tensor::from_ptr(output), Tensor::from_ptr(log_totals))
        }
    }
}
