//! Collectives on GPUs.
//!
//! Each process group has a stream of its own. A collective there waits for the work that the caller's stream held when
//! it started, and the caller's stream waits for it only once it is awaited. What is queued in between overlaps it, and
//! the host waits for neither. A [`watchdog`] finds a collective that fails.

mod communicator;
mod library;
mod stream;
mod watchdog;

use std::sync::Arc;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};

use self::communicator::Communicator;
pub use self::communicator::new_id;
use self::stream::{Event, Gpu, Stream};
use self::watchdog::Watchdog;
use crate::backend::{Backend, Collective, Work};
use crate::health::Health;

/// NCCL chooses its algorithm by size, so each collective is warmed up with a few numbers and with about this many.
const WARM_UP_ELEMENTS: i64 = 1 << 20;

pub struct Nccl(Watchdog);

impl Nccl {
    /// Blocks, with no timeout of its own, until all members have called it. `index` is this member's.
    pub fn open(id: &[u8], index: usize, num_members: usize, gpu: usize, health: Arc<Health>) -> Result<Self> {
        let communicator = Communicator::open(id, index, num_members, Gpu::open(gpu)?)?;
        let nccl = Self(Watchdog::start(communicator, health)?);
        nccl.warm_up()?;
        Ok(nccl)
    }

    /// NCCL connects to peers and allocates its buffers when an algorithm is first used, and blocks while it does.
    /// Later the run may have left it no memory.
    fn warm_up(&self) -> Result<()> {
        let Communicator { gpu, num_members, .. } = self.0.communicator();
        let num_rows = *num_members as i64;
        for row_length in [1, WARM_UP_ELEMENTS / num_rows] {
            let sent = Tensor::f_zeros([num_rows, row_length], (Kind::Float, Device::Cuda(gpu.index())))?;
            let buffer = || sent.shallow_clone();
            let collectives = [
                ("all-reduce", Collective::AllReduce(buffer())),
                ("reduce", Collective::Reduce { tensor: buffer(), root: 0 }),
                ("broadcast", Collective::Broadcast { tensor: buffer(), root: 0 }),
                ("reduce-scatter", Collective::ReduceScatter(buffer())),
                ("all-gather", Collective::AllGather(buffer())),
                ("all-to-all", Collective::AllToAll { sent: buffer(), received: sent.f_empty_like()? }),
            ];
            for (name, collective) in collectives {
                self.start(collective, &format!("the first {name} failed"))?.wait()?;
            }
        }
        self.0.wait_until_idle()
    }
}

impl Backend for Nccl {
    fn start(&self, collective: Collective, label: &str) -> Result<Box<dyn Work>> {
        let communicator = self.0.communicator();
        let gpu = communicator.gpu.clone();
        let origin = gpu.current_stream().with_context(|| label.to_owned())?;
        let end = self.0.launch(label, || {
            gpu.record(origin)?.hold_back(communicator.stream)?;
            // SAFETY: the watchdog vouches for the communicator, the process group has checked that the tensors are
            // contiguous, and the work keeps them until the stream that would reuse their memory is behind the
            // collective.
            unsafe { communicator.queue(&collective) }?;
            gpu.record(communicator.stream)
        })?;
        Ok(Box::new(NcclWork { gpu, end, origin: Some(origin), label: label.into(), _collective: collective }))
    }
}

struct NcclWork {
    gpu: Gpu,
    end: Arc<Event>,
    /// The stream that started it, until that has been made to wait for it.
    origin: Option<Stream>,
    label: String,
    _collective: Collective,
}

impl Work for NcclWork {
    fn wait(mut self: Box<Self>) -> Result<()> {
        let current = self.gpu.current_stream().with_context(|| self.label.clone())?;
        self.end.hold_back(current).with_context(|| self.label.clone())?;
        self.origin.take_if(|origin| *origin == current);
        Ok(())
    }
}

/// libtorch hands a freed tensor's memory straight to the next work on its stream, so that must wait in any case.
impl Drop for NcclWork {
    fn drop(&mut self) {
        if let Some(origin) = self.origin {
            // This fails only on a GPU that has faulted, which runs nothing more.
            let _ = self.end.hold_back(origin);
        }
    }
}
