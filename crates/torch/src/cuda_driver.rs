//! Questions to the CUDA driver, which is loaded only if it is there.

use std::fmt;

use cudarc::driver::result::{self, DriverError, ctx, device, primary_ctx};
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};

/// The state of the CUDA driver.
#[derive(Debug, Clone)]
pub enum Driver {
    /// Its library was not found.
    Missing,
    /// It did not start, or did not describe its GPUs.
    Failed {
        /// The newest CUDA that it runs.
        version: CudaVersion,
        /// The name of its error code.
        error: String,
    },
    /// It works.
    Started {
        /// The newest CUDA that it runs.
        version: CudaVersion,
        /// The visible GPUs.
        cards: Vec<Card>,
    },
}

/// A GPU as the driver describes it.
#[derive(Debug, Clone)]
pub struct Card {
    /// The product's name.
    pub name: String,
    /// Its compute capability, as 86 for 8.6.
    pub capability: u32,
    /// Its memory.
    pub total_bytes: u64,
    /// How much of that is free.
    pub free_bytes: u64,
}

/// A major and a minor version of CUDA.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CudaVersion(pub i64, pub i64);

impl CudaVersion {
    /// From CUDA's own encoding, as 12080 for 12.8.
    pub(crate) fn from_number(number: i64) -> Self {
        Self(number / 1000, number % 1000 / 10)
    }

    /// Whether a driver of this version runs a build for `other`. It runs every minor version of its own major one.
    pub(crate) fn runs(self, other: Self) -> bool {
        self.0 >= other.0
    }

    pub(crate) fn of_libtorch() -> Option<Self> {
        tch::utils::has_cudart().then(|| Self::from_number(tch::utils::version_cudart()))
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

/// Starts the driver and describes every GPU that it shows. Among several, `only` limits whose free memory is measured.
pub(crate) fn survey(only: Option<usize>) -> Driver {
    let describe_all = |devices: Vec<CUdevice>| {
        let is_measured = |index| devices.len() == 1 || only.is_none_or(|only| only == index);
        devices.iter().enumerate().map(|(index, &device)| describe(device, is_measured(index))).collect()
    };
    let Some(version) = version() else { return Driver::Missing };
    match devices().and_then(describe_all) {
        Ok(cards) => Driver::Started { version, cards },
        // The toolkit's stub is there only to be linked against.
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => Driver::Missing,
        Err(DriverError(code)) => Driver::Failed { version, error: format!("{code:?}") },
    }
}

/// The newest CUDA that the driver runs, if there is a driver. It need not be able to start.
pub(crate) fn version() -> Option<CudaVersion> {
    let mut version = 0;
    // SAFETY: the driver's library is safe to load, and is called only if found, with a pointer to a live integer.
    let answered = unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&raw mut version).result().is_ok() };
    answered.then(|| CudaVersion::from_number(version.into()))
}

/// The compute capability of each GPU, or none if the driver does not work. It opens no context.
pub(crate) fn capabilities() -> Vec<u32> {
    let ask = |_| devices().ok()?.into_iter().map(|device| capability(device).ok()).collect();
    version().and_then(ask).unwrap_or_default()
}

/// Whether a GPU lets a process map its memory page by page, which some virtual ones do not. It opens no context.
pub(crate) fn can_map_pages(index: usize) -> bool {
    let ask = |_| {
        let device = *devices().ok()?.get(index)?;
        // SAFETY: the driver gave out `device`.
        unsafe { device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED) }
            .ok()
    };
    version().and_then(ask).is_some_and(|is_supported| is_supported != 0)
}

/// The UUID of the GPU that a machine's rank `local_rank` gets. It is the same in every process, and asking for it
/// opens no context.
pub fn gpu_id(local_rank: usize) -> Option<String> {
    version()?;
    let devices = devices().ok()?;
    // A launcher may show each rank only its own.
    let device = devices.get(if devices.len() == 1 { 0 } else { local_rank })?;
    let uuid = device::get_uuid(*device).ok()?;
    Some(format!("GPU {:032x}", u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8))))
}

/// The GPUs that the driver shows. It panics if there is no driver.
fn devices() -> Result<Vec<CUdevice>, DriverError> {
    match result::init() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(Vec::new()),
        started => (0..started.and_then(|()| device::get_count())?).map(device::get).collect(),
    }
}

fn describe(device: CUdevice, is_measured: bool) -> Result<Card, DriverError> {
    let free_bytes = match if is_measured { free_bytes(device) } else { Ok(0) } {
        // Another process has filled this GPU or holds it exclusively, which must not stop a run on a different one.
        Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE)) => 0,
        other => other?,
    };
    // SAFETY: the driver gave out `device`.
    let total_bytes = unsafe { device::total_mem(device) }? as u64;
    Ok(Card { name: device::get_name(device)?, capability: capability(device)?, total_bytes, free_bytes })
}

fn capability(device: CUdevice) -> Result<u32, DriverError> {
    // SAFETY: the driver gave out `device`.
    let attribute = |name| unsafe { device::get_attribute(device, name) };
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok((10 * major + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32)
}

/// The free memory of `device`, which only an open context can tell. Releasing the context closes it again, unless
/// libtorch holds it too.
fn free_bytes(device: CUdevice) -> Result<u64, DriverError> {
    let previous = ctx::get_current()?.unwrap_or(std::ptr::null_mut());
    // SAFETY: the driver gave out `device`. Its context is current only while we hold it, and is released once.
    unsafe {
        let context = primary_ctx::retain(device)?;
        let memory = ctx::set_current(context).and_then(|()| result::mem_get_info());
        ctx::set_current(previous).and(primary_ctx::release(device))?;
        Ok(memory?.0 as u64)
    }
}
