//! Plain data to and from tensors, and loops over it on libtorch's threads.

use std::ffi::c_void;
use std::ops::Range;

use tch::kind::Element;
use tch::{Device, Tensor};

use crate::shim;

/// A vector of indices on `device`.
pub fn indices(values: impl IntoIterator<Item = impl TryInto<i64>>, device: Device) -> Tensor {
    let values: Vec<i64> = values.into_iter().map(|value| value.try_into().unwrap_or(i64::MAX)).collect();
    Tensor::from_slice(&values).to_device(device)
}

/// A tensor's elements in row-major order, converted to `T`.
pub fn to_vec<T: Element + Copy>(tensor: &Tensor) -> Vec<T> {
    let mut values = vec![T::ZERO; tensor.numel()];
    if !values.is_empty() {
        tensor.to_kind(T::KIND).copy_data(&mut values, tensor.numel());
    }
    values
}

/// The elements of a contiguous CPU tensor, to be shared among threads.
pub(crate) struct Elements<T> {
    start: *mut T,
    len: usize,
}

// SAFETY: the accessors make their callers keep threads apart.
unsafe impl<T: Send + Sync> Sync for Elements<T> {}

impl<T> Elements<T> {
    pub fn of(tensor: &Tensor) -> Self {
        assert!(tensor.device() == Device::Cpu && tensor.is_contiguous(), "a CPU kernel needs contiguous CPU tensors");
        assert_eq!(tensor.kind().elt_size_in_bytes(), size_of::<T>());
        assert!(tensor.numel() > 0);
        Self { start: tensor.data_ptr().cast(), len: tensor.numel() }
    }

    /// # Safety
    /// The tensor is alive, and nothing writes to it while the slice is in use.
    pub unsafe fn all(&self) -> &[T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// The tensor is alive, and nothing else uses `range` while the slice is in use.
    #[expect(clippy::mut_from_ref, reason = "each thread takes its own range")]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start < range.end && range.end <= self.len);
        // SAFETY: the caller's promise, and the check above.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// Calls `body` on disjoint ranges that cover `0..count`. A pool of our own would fight libtorch's spinning threads.
pub(crate) fn parallel_for<F: Fn(Range<usize>) + Sync>(count: usize, grain: usize, body: F) {
    unsafe extern "C" fn call<F: Fn(Range<usize>)>(state: *const c_void, start: i64, end: i64) {
        // SAFETY: `state` is the `body` below, which outlives the loop.
        unsafe { (*state.cast::<F>())(start as usize..end as usize) }
    }
    // SAFETY: `body` is `Sync`, and the shim returns only when every call has.
    unsafe { shim::tidepool_parallel_for(count as i64, grain as i64, (&raw const body).cast(), call::<F>) }
}
