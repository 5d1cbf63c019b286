//! NCCL, on a stream of its own so that it overlaps compute.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use cudarc::nccl::sys::{ncclComm_t as Comm, ncclDataType_t as Type, ncclRedOp_t as Reduction, ncclUniqueId};
use tch::{Device, Kind, Tensor};

use crate::{Backend, Operation, Work};

pub const ID_BYTES: usize = size_of::<ncclUniqueId>();
const IN_PROGRESS: c_int = 7;

/// cudarc's own loader never tries `libnccl.so.2`, the only name that PyTorch's wheels ship.
macro_rules! functions {
    ($($field:ident = $symbol:literal: fn($($argument:ty),*) -> $result:ty;)*) => {
        struct Functions {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        // SAFETY: the names are C strings, the types are those of NCCL's header, and the library is never closed.
        static FUNCTIONS: LazyLock<Option<Functions>> = LazyLock::new(|| unsafe {
            let library = libc::dlopen(c"libnccl.so.2".as_ptr(), libc::RTLD_LAZY);
            (!library.is_null()).then_some(())?;
            Some(Functions {
                $($field: std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) -> $result>>(
                    libc::dlsym(library, $symbol.as_ptr()),
                )?,)*
            })
        });
    };
}

functions! {
    unique_id = c"ncclGetUniqueId": fn(*mut ncclUniqueId) -> c_int;
    init_rank = c"ncclCommInitRank": fn(*mut Comm, c_int, ncclUniqueId, c_int) -> c_int;
    abort = c"ncclCommAbort": fn(Comm) -> c_int;
    async_error = c"ncclCommGetAsyncError": fn(Comm, *mut c_int) -> c_int;
    describe = c"ncclGetErrorString": fn(c_int) -> *const c_char;
    group_start = c"ncclGroupStart": fn() -> c_int;
    group_end = c"ncclGroupEnd": fn() -> c_int;
    all_reduce = c"ncclAllReduce": fn(*const c_void, *mut c_void, usize, Type, Reduction, Comm, CUstream) -> c_int;
    reduce = c"ncclReduce": fn(*const c_void, *mut c_void, usize, Type, Reduction, c_int, Comm, CUstream) -> c_int;
    broadcast = c"ncclBroadcast": fn(*const c_void, *mut c_void, usize, Type, c_int, Comm, CUstream) -> c_int;
    send = c"ncclSend": fn(*const c_void, usize, Type, c_int, Comm, CUstream) -> c_int;
    receive = c"ncclRecv": fn(*mut c_void, usize, Type, c_int, Comm, CUstream) -> c_int;
}

fn functions() -> Result<&'static Functions> {
    FUNCTIONS.as_ref().context("libnccl.so.2 is missing or too old; PyTorch's CUDA wheel brings it")
}

fn check(status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: NCCL has a static string for every number.
    let cause = unsafe { CStr::from_ptr((functions()?.describe)(status)) };
    bail!("NCCL: {}", cause.to_string_lossy())
}

/// What the members of a new team must share.
pub fn new_id() -> Result<Vec<u8>> {
    let mut id = ncclUniqueId { internal: [0; ID_BYTES] };
    // SAFETY: `id` outlives the call.
    check(unsafe { (functions()?.unique_id)(&raw mut id) })?;
    Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]).into())
}

#[derive(Clone)]
pub struct Nccl(Arc<Communicator>);

struct Communicator {
    handle: Comm,
    stream: Arc<CudaStream>,
    is_aborted: AtomicBool,
}

// SAFETY: a communicator may move between threads, and only its device's thread uses it after it has been opened.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Nccl {
    /// Blocks, with no timeout of its own, until all members have called it.
    pub fn open(id: &[u8], (index, size): (usize, usize), gpu: usize) -> Result<Self> {
        let (context, mut handle) = (CudaContext::new(gpu)?, std::ptr::null_mut());
        let id = ncclUniqueId { internal: std::array::from_fn(|at| c_char::from_ne_bytes([id[at]])) };
        // SAFETY: the GPU's context is current, and `handle` outlives the call.
        check(unsafe { (functions()?.init_rank)(&raw mut handle, size as c_int, id, index as c_int) })?;
        let opened = Self(Arc::new(Communicator { handle, stream: context.new_stream()?, is_aborted: false.into() }));
        // NCCL connects at an operation's first use, and blocks while it does.
        for operation in [Operation::AllReduce, Operation::Reduce(0), Operation::Broadcast(0)] {
            let mut work = opened.start(&[(operation, Tensor::f_zeros(1 << 20, (Kind::Float, Device::Cuda(gpu)))?)])?;
            while !work.wait(Duration::from_secs(1))? {}
        }
        Ok(opened)
    }

    fn enqueue(&self, operation: Operation, tensor: &Tensor) -> Result<()> {
        let (nccl, Communicator { handle, stream, .. }) = (functions()?, &*self.0);
        let kind = match tensor.kind() {
            Kind::Float => Type::ncclFloat32,
            Kind::Double => Type::ncclFloat64,
            Kind::BFloat16 => Type::ncclBfloat16,
            other => bail!("no collective takes {other:?}"),
        };
        ensure!(tensor.device() == Device::Cuda(stream.context().ordinal()), "the tensor is on another device");
        let (data, count, sum, stream) = (tensor.data_ptr(), tensor.numel(), Reduction::ncclSum, stream.cu_stream());
        // SAFETY: the tensor is contiguous and on this GPU, and the work keeps it alive.
        check(unsafe {
            match operation {
                Operation::AllReduce => (nccl.all_reduce)(data, data, count, kind, sum, *handle, stream),
                Operation::Reduce(root) => (nccl.reduce)(data, data, count, kind, sum, root as c_int, *handle, stream),
                Operation::Broadcast(root) => (nccl.broadcast)(data, data, count, kind, root as c_int, *handle, stream),
                Operation::AllToAll => {
                    return (0..tensor.size()[1]).try_for_each(|member| {
                        let [sent, received] = [0, 1].map(|half| tensor.get(half).get(member));
                        let (count, member) = (sent.numel(), member as c_int);
                        check((nccl.send)(sent.data_ptr(), count, kind, member, *handle, stream))?;
                        check((nccl.receive)(received.data_ptr(), count, kind, member, *handle, stream))
                    });
                }
            }
        })
    }
}

impl Backend for Nccl {
    fn start(&self, operations: &[(Operation, Tensor)]) -> Result<Box<dyn Work>> {
        let (nccl, stream) = (functions()?, &self.0.stream);
        ensure!(!self.0.is_aborted.load(Ordering::Relaxed), "an earlier collective failed");
        // libtorch computes on the default stream.
        stream.wait(&stream.context().default_stream().record_event(None)?)?;
        // SAFETY: the two calls take nothing, and are paired whatever happens between them.
        let (queued, launched) = unsafe {
            check((nccl.group_start)())?;
            (operations.iter().try_for_each(|(operation, tensor)| self.enqueue(*operation, tensor)), (nccl.group_end)())
        };
        queued.and(check(launched))?;
        let _tensors = operations.iter().map(|(_, tensor)| tensor.shallow_clone()).collect();
        Ok(Box::new(NcclWork { nccl: self.clone(), end: stream.record_event(None)?, _tensors }))
    }
}

struct NcclWork {
    nccl: Nccl,
    end: CudaEvent,
    _tensors: Vec<Tensor>,
}

impl Work for NcclWork {
    fn wait(&mut self, patience: Duration) -> Result<bool> {
        let (started, mut status) = (Instant::now(), 0);
        while !self.end.is_complete() {
            ensure!(!self.nccl.0.is_aborted.load(Ordering::Relaxed), "an earlier collective failed");
            // SAFETY: the communicator has not been aborted, and `status` outlives the call.
            check(unsafe { (functions()?.async_error)(self.nccl.0.handle, &raw mut status) })?;
            check(if status == IN_PROGRESS { 0 } else { status })?;
            if started.elapsed() > patience {
                return Ok(false);
            }
            std::thread::yield_now();
        }
        Ok(true)
    }
}

/// A kernel that waits for a dead peer ends only when its communicator is aborted.
impl Drop for NcclWork {
    fn drop(&mut self) {
        if let Ok(nccl) = functions()
            && !self.end.is_complete()
            && !self.nccl.0.is_aborted.swap(true, Ordering::Relaxed)
        {
            // SAFETY: the flag keeps the handle from being used again.
            unsafe { (nccl.abort)(self.nccl.0.handle) };
        }
    }
}
