//! A GPU's streams, and the events that order work between them.

use std::ffi::c_void;
use std::time::Duration;

use anyhow::{Result, bail};
use tch::{Device, Tensor};

use crate::shim;

/// Makes `device` this thread's own. Every thread that touches a GPU calls it first.
///
/// A thread starts on GPU 0, and CUDA opens a context of about half a gibibyte wherever a thread happens to be.
pub fn use_device(device: Device) -> Result<()> {
    let Device::Cuda(index) = device else { return Ok(()) };
    // SAFETY: the call takes no pointer.
    Ok(unsafe { shim::tidepool_use_gpu(index.try_into()?) }.into_result()?)
}

/// Whether `tensor` fills its memory and is the only handle to it, so that overwriting it affects nothing else.
pub fn is_sole_owner(tensor: &Tensor) -> bool {
    // SAFETY: the pointer is a live tensor, and one that is defined has storage.
    tensor.defined() && unsafe { shim::tidepool_is_sole_owner(tensor.as_ptr()) }
}

/// A queue of work on a GPU. libtorch owns it for the life of the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuStream {
    gpu: i8,
    id: i64,
}

impl GpuStream {
    /// The stream on which this thread's operators run.
    pub fn current(device: Device) -> Result<Self> {
        let mut stream = Self { gpu: gpu_index(device)?, id: 0 };
        // SAFETY: the id outlives the call.
        unsafe { shim::tidepool_current_stream(stream.gpu, &mut stream.id) }.into_result()?;
        Ok(stream)
    }

    /// A stream for copies beside compute.
    ///
    /// libtorch hands out the streams of a pool in rotation. Graphs are captured on those of normal priority, so this
    /// comes from the other pool, and a copy can never be caught in a capture.
    pub fn for_transfers(device: Device) -> Result<Self> {
        let mut stream = Self { gpu: gpu_index(device)?, id: 0 };
        // SAFETY: the id outlives the call.
        unsafe { shim::tidepool_high_priority_stream(stream.gpu, &mut stream.id) }.into_result()?;
        Ok(stream)
    }

    /// Has this thread's later operators run on it.
    pub fn make_current(self) -> Result<()> {
        // SAFETY: the call takes no pointer.
        Ok(unsafe { shim::tidepool_use_stream(self.gpu, self.id) }.into_result()?)
    }

    /// An event that happens when all that has been queued so far has run.
    pub fn record(self) -> Result<GpuEvent> {
        self.record_event(false)
    }

    /// Like [`record`](Self::record), for an event that notes when it happened.
    pub fn record_timed(self) -> Result<GpuEvent> {
        self.record_event(true)
    }

    /// Holds back the work that is queued from now on until `event` has happened. The host does not wait.
    pub fn wait(self, event: &GpuEvent) -> Result<()> {
        // SAFETY: the event is alive.
        Ok(unsafe { shim::tidepool_stream_wait(self.gpu, self.id, event.0) }.into_result()?)
    }

    /// Blocks this thread until all that has been queued has run.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the call takes no pointer.
        Ok(unsafe { shim::tidepool_synchronize_stream(self.gpu, self.id) }.into_result()?)
    }

    fn record_event(self, is_timed: bool) -> Result<GpuEvent> {
        let mut event = std::ptr::null_mut();
        // SAFETY: on success the shim leaves a new event that nothing else owns.
        unsafe { shim::tidepool_record_event(self.gpu, self.id, is_timed, &mut event) }.into_result()?;
        Ok(GpuEvent(event))
    }
}

/// A point in a stream's work.
#[derive(Debug)]
pub struct GpuEvent(*mut c_void);

// SAFETY: CUDA lets any thread use an event.
unsafe impl Send for GpuEvent {}

impl GpuEvent {
    /// Blocks this thread until it has happened.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        Ok(unsafe { shim::tidepool_synchronize_event(self.0) }.into_result()?)
    }

    /// The time from `start` to this event. Both must be timed, and must have happened.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the number outlives the call.
        unsafe { shim::tidepool_milliseconds_between(start.0, self.0, &mut milliseconds) }.into_result()?;
        Ok(Duration::try_from_secs_f64(milliseconds.max(0.0) / 1e3)?)
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours alone. CUDA keeps what a waiting stream still needs of it.
        unsafe { shim::tidepool_delete_event(self.0) }
    }
}

fn gpu_index(device: Device) -> Result<i8> {
    let Device::Cuda(index) = device else { bail!("{device:?} has no streams") };
    Ok(index.try_into()?)
}
