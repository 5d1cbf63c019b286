//! CUDA streams and events, by which collectives and compute wait for each other without the host.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::result::{event, stream};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUevent_wait_flags, CUresult, CUstream};
use cudarc::driver::{CudaContext, DriverError};

/// Collectives run ahead of compute. A collective that queues behind a long product on one rank holds up all the
/// others.
const PRIORITY: i32 = -1;

unsafe extern "C" {
    fn tidepool_current_cuda_stream(gpu: i8, stream: *mut *mut c_void) -> *const c_char;
}

/// One GPU. Each method makes its context current, so any thread may call it.
#[derive(Clone)]
pub struct Gpu(Arc<CudaContext>);

/// A stream that lasts as long as the process: libtorch's do, and so do those of communicators.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub CUstream);

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: the driver lets any thread use a stream.
unsafe impl Sync for Stream {}

impl Gpu {
    pub fn open(index: usize) -> Result<Self> {
        CudaContext::new(index).map(Self).map_err(|error| describe(index, error))
    }

    pub fn index(&self) -> usize {
        self.0.ordinal()
    }

    /// Makes it the calling thread's GPU.
    pub fn make_current(&self) -> Result<()> {
        self.call(|| Ok(()))
    }

    /// A stream that runs beside every other, the default one included.
    pub fn new_stream(&self) -> Result<Stream> {
        self.call(|| stream::create_with_priority(StreamKind::NonBlocking, PRIORITY)).map(Stream)
    }

    /// The stream on which libtorch queues the calling thread's work.
    pub fn current_stream(&self) -> Result<Stream> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: `handle` outlives the call.
        crate::c10d::check(unsafe { tidepool_current_cuda_stream(self.index() as i8, &raw mut handle) })?;
        Ok(Stream(handle.cast()))
    }

    /// An event that happens once all that `stream` holds now has run.
    pub fn record(&self, stream: Stream) -> Result<Event> {
        let handle = self.call(|| event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING))?;
        let recorded = Event { gpu: self.clone(), handle };
        // SAFETY: the event and the stream are alive, and of this GPU.
        self.call(|| unsafe { event::record(handle, stream.0) })?;
        Ok(recorded)
    }

    fn call<T>(&self, function: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        self.0.bind_to_thread().and_then(|()| function()).map_err(|error| describe(self.index(), error))
    }
}

/// A point in a stream.
pub struct Event {
    gpu: Gpu,
    handle: CUevent,
}

// SAFETY: the driver lets any thread use an event, and this one is never recorded again.
unsafe impl Send for Event {}
// SAFETY: the driver lets any thread use an event, and this one is never recorded again.
unsafe impl Sync for Event {}

impl Event {
    /// Has the later work of `waiting` run after it. The host does not wait.
    pub fn hold_back(&self, waiting: Stream) -> Result<()> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event and the stream are alive.
        self.gpu.call(|| unsafe { stream::wait_event(waiting.0, self.handle, flags) })
    }

    /// Whether its stream has got there. After a fault it never will, so that is an error.
    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.gpu.call(|| match unsafe { event::query(self.handle) } {
            Ok(()) => Ok(true),
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            Err(fault) => Err(fault),
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The driver keeps the event for the streams that still wait for it.
        let _ = self.gpu.call(|| unsafe { event::destroy(self.handle) });
    }
}

fn describe(gpu: usize, error: DriverError) -> anyhow::Error {
    let meaning = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    anyhow!("CUDA error on GPU {gpu}: {meaning} ({:?})", error.0)
}
