//! One process group's NCCL communicator, and the calls that queue each collective on its stream.

use std::ffi::{c_char, c_int};

use anyhow::{Result, bail, ensure};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use tch::{Device, Kind, Tensor};

use super::library::{Functions, IN_PROGRESS, check, functions};
use super::stream::{Gpu, Stream};
use crate::backend::{Collective, filled_shares, shares};

const ID_BYTES: usize = size_of::<ncclUniqueId>();
const SUM: ncclRedOp_t = ncclRedOp_t::ncclSum;

/// What the members of a new process group must share.
pub fn new_id() -> Result<Vec<u8>> {
    let mut id = ncclUniqueId { internal: [0; ID_BYTES] };
    // SAFETY: `id` outlives the call.
    check(unsafe { (functions()?.unique_id)(&raw mut id) })?;
    Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]).into())
}

/// It is never destroyed, since that would wait for peers that may be dead.
pub struct Communicator {
    pub gpu: Gpu,
    pub stream: Stream,
    pub num_members: usize,
    index: usize,
    nccl: &'static Functions,
    handle: ncclComm_t,
}

// SAFETY: a communicator may move between threads.
unsafe impl Send for Communicator {}
// SAFETY: NCCL lets one thread ask for errors while another queues work, and the other methods are unsafe.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Blocks, with no timeout of its own, until all members have called it.
    pub fn open(id: &[u8], index: usize, num_members: usize, gpu: Gpu) -> Result<Self> {
        ensure!(id.len() == ID_BYTES, "the first member sent no NCCL id");
        let id = ncclUniqueId { internal: std::array::from_fn(|at| c_char::from_ne_bytes([id[at]])) };
        let nccl = functions()?;
        let stream = gpu.new_stream()?;
        let mut handle = std::ptr::null_mut();
        gpu.make_current()?;
        // SAFETY: the GPU's context is current, and `handle` outlives the call.
        check(unsafe { (nccl.init_rank)(&raw mut handle, num_members as c_int, id, index as c_int) })?;
        Ok(Self { gpu, stream, num_members, index, nccl, handle })
    }

    /// Queues `collective` on the communicator's stream.
    ///
    /// # Safety
    ///
    /// The communicator has not been aborted, and no other thread is queuing on it. The tensors are contiguous, and
    /// their memory is put to no other use until the collective has run.
    pub unsafe fn queue(&self, collective: &Collective) -> Result<()> {
        let output = collective.output();
        ensure!(output.device() == Device::Cuda(self.gpu.index()), "the tensor is on another device");
        let kind = match output.kind() {
            Kind::Float => ncclDataType_t::ncclFloat32,
            Kind::Double => ncclDataType_t::ncclFloat64,
            Kind::BFloat16 => ncclDataType_t::ncclBfloat16,
            Kind::Half => ncclDataType_t::ncclFloat16,
            Kind::Uint8 => ncclDataType_t::ncclUint8,
            other => bail!("no collective takes {other:?}"),
        };
        self.gpu.make_current()?;
        // SAFETY: the caller's promises are passed on, and the group is ended whatever happens within it.
        unsafe {
            check((self.nccl.group_start)())?;
            let added = self.add_to_group(collective, kind);
            let launched = check((self.nccl.group_end)());
            added.and(launched)
        }
    }

    /// NCCL's reduce-scatter and all-gather take only equal shares. Unequal ones are a call each, launched together.
    unsafe fn add_to_group(&self, collective: &Collective, kind: ncclDataType_t) -> Result<()> {
        let Self { nccl, handle, stream: Stream(stream), num_members, .. } = *self;
        let divides_evenly = |whole: &Tensor| whole.size()[0] % num_members as i64 == 0;
        let own_share = |whole: &Tensor| shares(whole, num_members).swap_remove(self.index);
        let data = collective.output().data_ptr();
        let count = collective.output().numel();
        // SAFETY: every pointer and count lies within the collective's tensors, for which `queue`'s caller vouches.
        unsafe {
            match collective {
                Collective::AllReduce(_) => check((nccl.all_reduce)(data, data, count, kind, SUM, handle, stream)),
                Collective::Reduce { root, .. } => {
                    check((nccl.reduce)(data, data, count, kind, SUM, *root as c_int, handle, stream))
                }
                Collective::Broadcast { root, .. } => {
                    check((nccl.broadcast)(data, data, count, kind, *root as c_int, handle, stream))
                }
                Collective::ReduceScatter(whole) if divides_evenly(whole) => {
                    let own = own_share(whole);
                    check((nccl.reduce_scatter)(data, own.data_ptr(), own.numel(), kind, SUM, handle, stream))
                }
                Collective::AllGather(whole) if divides_evenly(whole) => {
                    let own = own_share(whole);
                    check((nccl.all_gather)(own.data_ptr(), data, own.numel(), kind, handle, stream))
                }
                Collective::ReduceScatter(whole) => filled_shares(whole, num_members)
                    .try_for_each(|(root, tensor)| self.add_to_group(&Collective::Reduce { tensor, root }, kind)),
                Collective::AllGather(whole) => filled_shares(whole, num_members)
                    .try_for_each(|(root, tensor)| self.add_to_group(&Collective::Broadcast { tensor, root }, kind)),
                Collective::AllToAll { sent, received } => (0..num_members as c_int).try_for_each(|peer| {
                    let row = |tensor: &Tensor| tensor.get(peer.into()).data_ptr();
                    check((nccl.send)(row(sent), count / num_members, kind, peer, handle, stream))?;
                    check((nccl.receive)(row(received), count / num_members, kind, peer, handle, stream))
                }),
            }
        }
    }

    /// Fails if NCCL has met an error of its own, such as a lost connection.
    ///
    /// # Safety
    ///
    /// The communicator has not been aborted.
    pub unsafe fn check_network(&self) -> Result<()> {
        let mut status = 0;
        // SAFETY: the handle is alive, and `status` outlives the call.
        check(unsafe { (self.nccl.async_error)(self.handle, &raw mut status) })?;
        if status == IN_PROGRESS { Ok(()) } else { check(status) }
    }

    /// Ends every kernel of the communicator, leaving their tensors undefined.
    ///
    /// # Safety
    ///
    /// No call on the communicator begins after this one.
    pub unsafe fn abort(&self) {
        // SAFETY: the handle is alive until this returns.
        unsafe { (self.nccl.abort)(self.handle) };
    }
}
