//! Devices. A real one owns its tensors, runs the kernel registered for each stage, and moves resources between tiers
//! on a second thread. A simulated one only counts bytes.

mod context;
mod device_thread;
mod executor;
mod fetch;
mod gpu_transfers;
mod host_tier;
mod kernels;
mod reporter;
mod simulated;
mod spill;
mod staging;
mod stream;
mod tiers;
mod transfer_thread;
mod worker;

pub use context::{Contents, Interrupted, StageContext};
pub use device_thread::DeviceThread;
pub use executor::{Backend, DeviceCommand, Executor, Report, Shortage, StageCommand, StageOutcome};
pub use fetch::{Fetcher, PendingFetch};
pub use kernels::{Kernels, RegisterKernel};
pub use simulated::{DISK_BYTES_PER_S, SimulatedDevice, Speed};
pub use spill::SpillFolder;
pub use stream::Streamed;
