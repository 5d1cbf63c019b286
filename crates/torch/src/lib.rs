//! What tch lacks: a measuring allocator, errors in place of panics, and CPU kernels.
//!
//! All of the project's unsafe code is here. Each kernel has a device-generic twin, which runs on other devices and
//! which the tests compare it with.

#![allow(unsafe_code)]

mod adamw;
mod allocator;
mod catch;
mod hardware;
mod host;
mod matmul;
mod paged_attention;
mod shim;

pub use adamw::AdamW;
pub use allocator::{install_cpu_allocator, take_peak_bytes};
pub use catch::catch;
pub use hardware::has_fast_bf16;
pub use host::{indices, to_vec};
pub use matmul::{add_matmul, linear, matmul};
pub use paged_attention::PagedRows;
