//! Launches one of our kernels on libtorch's current stream.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result};
use cudarc::driver::result::{self, DriverError, ctx, device, module, primary_ctx};
use cudarc::driver::sys::{CUcontext, CUfunction, CUresult};
use tch::{Device, Kind, Tensor};
use tidepool_torch::compute_capability;

use super::program::Program;
use super::shim;

/// The threads of a warp.
pub(crate) const WARP: i64 = 32;
/// The threads of a block, where nothing calls for another number.
pub(crate) const USUAL_THREADS: i64 = 256;
/// The most shared memory that a block gets without asking for more.
const MOST_SHARED_BYTES: usize = 48 << 10;

/// A launch being put together. Its arguments are added in the order of the kernel's parameters.
///
/// Every tensor's type, device and contiguity are checked. That its shape suits the kernel is up to the operation.
pub(crate) struct Launch<'a> {
    program: Program,
    grid: [i64; 2],
    threads: i64,
    shared_bytes: usize,
    /// Each parameter is a pointer, a `long long` or a `double`, so each is eight bytes.
    arguments: Vec<u64>,
    tensors: Vec<&'a Tensor>,
}

impl<'a> Launch<'a> {
    /// A `grid` of blocks of `threads`.
    pub fn new(program: Program, grid: [i64; 2], threads: i64) -> Self {
        Self { program, grid, threads, shared_bytes: 0, arguments: Vec::new(), tensors: Vec::new() }
    }

    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        assert!(shared_bytes <= MOST_SHARED_BYTES);
        Self { shared_bytes, ..self }
    }

    /// A pointer to the elements of `tensor`, which are of `kind`. None gives a null pointer.
    pub fn tensor(mut self, kind: Kind, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        let tensor = tensor.into();
        if let Some(tensor) = tensor {
            let suits = tensor.kind() == kind && tensor.is_contiguous();
            assert!(suits, "{} takes contiguous {kind:?} as argument {}", self.program.name(), self.arguments.len());
            self.tensors.push(tensor);
        }
        self.arguments.push(tensor.map_or(0, |tensor| tensor.data_ptr().addr() as u64));
        self
    }

    pub fn integers<const N: usize>(mut self, values: [i64; N]) -> Self {
        self.arguments.extend(values.map(i64::cast_unsigned));
        self
    }

    pub fn real(mut self, value: f64) -> Self {
        self.arguments.push(value.to_bits());
        self
    }

    /// Queues the kernel. Like tch's plain methods, it panics on an error, which [`tidepool_torch::catch`] reports.
    pub fn run(mut self) {
        if self.grid.contains(&0) {
            return;
        }
        let tensors = std::mem::take(&mut self.tensors);
        let Device::Cuda(gpu) = tensors[0].device() else { panic!("{} runs only on a GPU", self.program.name()) };
        assert!(tensors.iter().all(|tensor| tensor.device() == Device::Cuda(gpu)), "a kernel's tensors share a GPU");
        let launched = shim::annotate_with_inputs(self.program.range_name(), &tensors, || self.launch_on(gpu));
        launched.map_err(|error| as_torch_error(self.program.name(), &error)).unwrap();
    }

    fn launch_on(&mut self, gpu: usize) -> Result<()> {
        let Function { context, handle } = function(&self.program, gpu)?;
        let grid = (self.grid[0].try_into()?, self.grid[1].try_into()?, 1);
        let block = (self.threads.try_into()?, 1, 1);
        let mut parameters =
            Vec::from_iter(self.arguments.iter_mut().map(|one| std::ptr::from_mut(one).cast::<c_void>()));
        let mut stream = std::ptr::null_mut();
        // SAFETY: the context and the function are never released, and the driver copies the parameters before it
        // returns. libtorch does not reuse a tensor's memory ahead of the work that is queued on its stream.
        unsafe {
            shim::tidepool_kernels_stream(gpu as i8, &raw mut stream).into_result()?;
            make_current(context)?;
            result::launch_kernel(handle, grid, block, self.shared_bytes as u32, stream.cast(), &mut parameters)?;
        }
        Ok(())
    }
}

/// Restates a launch's `error` in libtorch's form and words, so that a lack of memory is recognised as one.
fn as_torch_error(name: &str, error: &anyhow::Error) -> tch::TchError {
    let cause = match error.downcast_ref() {
        Some(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => "CUDA is out of memory".into(),
        Some(fault @ DriverError(code)) => {
            let meaning = fault.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
            format!("{meaning} ({code:?})")
        }
        None => format!("{error:#}"),
    };
    tch::TchError::Torch(format!("cannot launch {name}: {cause}"))
}

/// A loaded kernel.
#[derive(Clone, Copy)]
struct Function {
    context: CUcontext,
    handle: CUfunction,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}

/// Compiles and loads `program`, the first time that it is wanted on `gpu`.
fn function(program: &Program, gpu: usize) -> Result<Function> {
    static LOADED: LazyLock<Mutex<HashMap<(Program, usize), Function>>> = LazyLock::new(Mutex::default);
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (program.clone(), gpu);
    if let Some(&function) = loaded.get(&key) {
        return Ok(function);
    }

    let image = program.compile(compute_capability(gpu).context("the driver does not know this GPU")?)?;
    // SAFETY: the primary context is the one that libtorch uses. The image is NVRTC's output, and outlives the call.
    let function = unsafe {
        let context = primary_ctx::retain(device::get(gpu as i32)?)?;
        make_current(context)?;
        let module = module::load_data(image.as_ptr().cast())?;
        Function { context, handle: module::get_function(module, CString::new(program.name())?)? }
    };
    loaded.insert(key, function);
    Ok(function)
}

/// # Safety
/// `context` is retained.
unsafe fn make_current(context: CUcontext) -> Result<(), DriverError> {
    // SAFETY: the caller's promise.
    if ctx::get_current()? == Some(context) { Ok(()) } else { unsafe { ctx::set_current(context) } }
}

/// How many runs of `length` it takes to cover `count` things.
pub(crate) fn num_runs(count: i64, length: i64) -> i64 {
    (count + length - 1) / length
}

/// A block size for a row of `packs`: whole warps, and no more of them than the row needs or a block should have.
pub(crate) fn threads_for(packs: i64) -> i64 {
    (num_runs(packs, WARP) * WARP).min(USUAL_THREADS)
}
