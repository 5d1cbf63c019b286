//! Devices. A real one owns its tensors, runs the kernel registered for each stage, and moves resources between tiers
//! on a second thread. A simulated one only counts bytes.

mod context;
mod executor;
mod gpu_transfers;
mod host_tier;
mod kernels;
mod lane;
mod simulated;
mod spill;
mod staging;
mod stream;
mod thread;
mod tiers;
mod worker;

pub use context::{Contents, StageContext};
pub use executor::{Backend, Executor, Interrupted, Order, Report, Shortage, StageOrder, StageOutcome};
pub use kernels::{Kernels, RegisterKernel};
pub use simulated::{DISK_BYTES_PER_S, SimulatedDevice, Speed};
pub use spill::SpillFolder;
pub use stream::Streamed;
pub use thread::DeviceThread;
