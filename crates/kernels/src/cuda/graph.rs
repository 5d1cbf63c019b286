//! CUDA graphs: work that is recorded once, and then launched as a whole.

use std::ffi::c_void;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_torch::catch;

use super::shim;

/// The memory in which some graphs keep their temporary tensors. They share it, so only one may run at a time.
#[derive(Debug)]
pub struct GraphPool {
    id: [u64; 2],
    gpu: usize,
}

/// Recorded work. It reads and writes the addresses that its tensors had then, so they must outlive it.
#[derive(Debug)]
pub struct Graph(*mut c_void);

impl GraphPool {
    /// A pool on `gpu`, for graphs whose matrix products are in `kind`.
    pub fn new(gpu: usize, kind: Kind) -> Result<Self> {
        let mut id = [0; 2];
        // SAFETY: the call writes two numbers.
        unsafe { shim::tidepool_kernels_new_pool(&raw mut id) }.into_result()?;
        // cuBLAS allocates a workspace at its first product on a stream, and keeps it. That must not lie in the pool.
        on_side_stream(gpu, || {
            let square = Tensor::zeros([16, 16], (kind, Device::Cuda(gpu)));
            drop(square.mm(&square));
            drop(square.get(0).addmm(&square, &square));
            Ok(())
        })?;
        Ok(Self { id, gpu })
    }

    /// Records the work that `body` queues, and runs none of it.
    ///
    /// `body` must not wait for the GPU or copy from the host. It should have run once before, so that its kernels are
    /// loaded already.
    pub fn capture(&self, body: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the call makes a graph, which `Graph` then owns.
        unsafe { shim::tidepool_kernels_new_graph(&raw mut handle) }.into_result()?;
        let graph = Graph(handle);
        on_side_stream(self.gpu, || {
            // SAFETY: the graph is alive, and its capture ends below, whatever `body` does.
            unsafe { shim::tidepool_kernels_begin_capture(graph.0, &raw const self.id) }.into_result()?;
            let recorded = catch(body);
            // SAFETY: the graph is alive.
            let ended = unsafe { shim::tidepool_kernels_end_capture(graph.0) }.into_result();
            recorded?;
            Ok(ended?)
        })?;
        Ok(graph)
    }
}

impl Graph {
    /// Queues the recorded work on the current stream.
    pub fn replay(&self) -> Result<()> {
        // SAFETY: the graph is alive, and its capture has ended.
        Ok(unsafe { shim::tidepool_kernels_replay(self.0) }.into_result()?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is alive, and is deleted only here.
        let _ = unsafe { shim::tidepool_kernels_delete_graph(self.0) };
    }
}

fn on_side_stream(gpu: usize, body: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: these calls only change which stream is current on this thread.
    unsafe { shim::tidepool_kernels_enter_side_stream(gpu as i8) }.into_result()?;
    let outcome = catch(body);
    // SAFETY: as above.
    let left = unsafe { shim::tidepool_kernels_leave_side_stream() }.into_result();
    outcome?;
    Ok(left?)
}
