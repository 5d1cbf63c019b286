//! Device threads. Each owns its tensors, and runs the kernel registered for each stage that it is sent.

mod context;
mod kernels;
mod thread;

pub use context::{Contents, StageContext};
pub use kernels::{Kernels, RegisterKernel};
pub use thread::{DeviceThread, StageOutcome, StageReport};
