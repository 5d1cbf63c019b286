//! What tch lacks: a measuring allocator, errors in place of panics, and CPU kernels.
//!
//! All of the project's unsafe code is here. Each kernel has a device-generic twin, which runs on other devices and
//! which the tests compare it with.

#![allow(unsafe_code)]

mod adamw;
mod allocator;
mod available_memory;
mod catch;
mod cuda_driver;
mod efficient_attention;
mod gpus;
mod hardware;
mod host;
mod libraries;
mod masked_attention;
mod matmul;
mod operators;
mod paged_attention;
mod shim;

pub use adamw::AdamW;
pub use allocator::{install_cpu_allocator, take_peak_bytes};
pub use available_memory::{available_memory_bytes, available_memory_bytes_under};
pub use catch::catch;
pub use efficient_attention::{EfficientAttention, EfficientOperators};
pub use gpus::{Card, CudaBuild, CudaFacts, CudaVersion, Driver, Gpu, gpus};
pub use hardware::has_fast_bf16;
pub use host::{indices, to_vec};
pub use libraries::libraries;
pub use masked_attention::MaskedAttention;
pub use matmul::{add_matmul, linear, matmul};
pub use paged_attention::PagedRows;
