//! Plain data to and from tensors, and loops over it on libtorch's threads.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tch::kind::Element;
use tch::{Device, Tensor};
use tidepool_unwind::{Panic, quietly};

use crate::matrix::piece;
use crate::{operators, shim};

/// The f32 elements of a cache line.
pub(crate) const CACHE_LINE: usize = 16;

/// A vector of indices on `device`.
pub fn indices(values: impl IntoIterator<Item = impl TryInto<i64>>, device: Device) -> Tensor {
    let values: Vec<i64> = values.into_iter().map(|value| value.try_into().unwrap_or(i64::MAX)).collect();
    upload(&Tensor::from_slice(&values), device)
}

/// A small CPU tensor on `device`. Unlike `to_device`, this does not wait for the work that a GPU has queued.
pub fn upload(source: &Tensor, device: Device) -> Tensor {
    if !device.is_cuda() {
        return source.to_device(device);
    }
    let target = Tensor::empty(source.size(), (source.kind(), device));
    upload_into(&target, source);
    target
}

/// Like [`upload`], into a `target` that is on a GPU already. `source` may be changed as soon as this returns.
pub fn upload_into(target: &Tensor, source: &Tensor) {
    if source.numel() > 0 {
        // SAFETY: both tensors outlive the call.
        unsafe { operators::tidepool_upload(target.as_ptr(), source.as_ptr()) }.into_result().unwrap();
    }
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
///
/// A panic in `body` becomes one of the calling thread, once every range has ended.
pub fn parallel_for(count: usize, grain: usize, body: impl Fn(Range<usize>) + Sync) {
    // A panic that reached libtorch's C++ would abort the process.
    let first_panic = OnceLock::new();
    for_ranges(count, grain, |range| {
        if let Err(panic) = quietly(|| body(range)) {
            let _ = first_panic.set(panic);
        }
    });
    if let Some(Panic { message, location }) = first_panic.into_inner() {
        panic!("{message}, in a parallel kernel at {location}");
    }
}

fn for_ranges<F: Fn(Range<usize>) + Sync>(count: usize, grain: usize, body: F) {
    unsafe extern "C" fn call<F: Fn(Range<usize>)>(state: *const c_void, start: i64, end: i64) {
        // SAFETY: `state` is the `body` below, which outlives the loop.
        unsafe { (*state.cast::<F>())(start as usize..end as usize) }
    }
    // SAFETY: `body` is `Sync`, and the shim returns only when every call has.
    unsafe { shim::tidepool_parallel_for(count as i64, grain as i64, (&raw const body).cast(), call::<F>) }
}

/// Calls `body` on each of libtorch's threads with the tasks of `0..count` that it claims. A thread starts on a run of
/// neighbouring tasks, whose memory is mostly neighbouring too, and then helps slower threads with theirs. No result
/// may depend on which thread takes a task.
pub(crate) fn share_tasks(count: usize, body: impl Fn(&mut dyn Iterator<Item = usize>) + Sync) {
    let num_runs = count.min(num_threads());
    let runs = Vec::from_iter((0..num_runs).map(|index| Run::new(piece(count, 1, index, num_runs))));
    parallel_for(num_runs, 1, |own| {
        let (before, after) = runs.split_at(own.start);
        body(&mut after.iter().chain(before).flat_map(|run| std::iter::from_fn(|| run.claim())));
    });
}

/// Tasks that are claimed in order. Processors fetch cache lines in pairs, so no two runs share a pair.
#[repr(align(128))]
struct Run {
    next: AtomicUsize,
    end: usize,
}

impl Run {
    fn new(tasks: Range<usize>) -> Self {
        Self { next: AtomicUsize::new(tasks.start), end: tasks.end }
    }

    fn claim(&self) -> Option<usize> {
        self.next.try_update(Relaxed, Relaxed, |task| (task < self.end).then_some(task + 1)).ok()
    }
}

pub(crate) fn num_threads() -> usize {
    tch::get_num_threads().max(1) as usize
}

/// The fewest pieces into which to cut each of `count` tasks, for every thread to get as many as the others.
pub(crate) fn pieces_for_balance(count: usize) -> usize {
    let threads = num_threads();
    (1..threads).find(|pieces| (count * pieces).is_multiple_of(threads)).unwrap_or(threads)
}

/// Calls `body` with this thread's working memory, which starts at a cache line and holds stale numbers.
pub(crate) fn with_workspace<T>(len: usize, body: impl FnOnce(&mut [f32]) -> T) -> T {
    thread_local!(static WORKSPACE: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });
    WORKSPACE.with_borrow_mut(|workspace| {
        if workspace.len() < len + CACHE_LINE {
            // The old one goes first, since a plan counts only one.
            *workspace = Vec::new();
            *workspace = vec![0.0; len + CACHE_LINE];
        }
        let start = workspace.as_ptr().addr().wrapping_neg() / size_of::<f32>() % CACHE_LINE;
        body(&mut workspace[start..][..len])
    })
}
