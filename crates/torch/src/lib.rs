//! What tch lacks: a measuring allocator, errors in place of panics, and CPU kernels.
//!
//! Each kernel of our own has a device-generic twin, which other devices run and the tests compare it with.

#![allow(unsafe_code)]

mod adamw;
mod allocator;
mod available_memory;
mod catch;
mod categorical;
mod cuda_driver;
mod efficient_attention;
mod eight_bits;
mod gate;
mod gpu_allocator;
mod gpu_stream;
mod gpus;
mod hardware;
mod host;
mod host_buffer;
mod libraries;
mod masked_attention;
mod matmul;
mod matrix;
mod operators;
mod page_pool;
mod paged_attention;
mod quantised;
mod rms_norm;
mod rotate;
mod rows;
mod shim;
mod simd;
mod sinks;
mod softmax;
mod spinning;
mod state_update;
mod tree_attention;

pub use adamw::{AdamW, PreparedAdamW};
pub use allocator::{
    MemoryUse, install_cpu_allocator, limit_cpu_cache, poison_cpu_memory, release_cached_memory, take_peak_bytes,
    untouched_zeros,
};
pub use available_memory::{available_memory_bytes, available_memory_bytes_under, host_memory_id};
pub use catch::{OutOfMemory, catch};
pub use categorical::{RowDraws, draw_categorical};
pub use cuda_driver::{Card, CudaVersion, Driver, gpu_id};
pub use efficient_attention::{EfficientAttention, EfficientOperators};
pub use eight_bits::EightBits;
pub use gate::{Activation, gate, gate_backward};
pub use gpu_allocator::{budget_for_tensors, limit_reserved_memory, reserved_limit_bytes, tensor_room_bytes};
pub use gpu_stream::{GpuEvent, GpuStream, is_sole_owner, use_device};
pub use gpus::{CudaBuild, CudaFacts, Gpu, gpus};
pub use hardware::{compute_capability, fastest_kind, fastest_kind_of_card, has_fast_bf16, kind_name};
pub use host::{indices, parallel_for, to_vec, upload, upload_into};
pub use host_buffer::{HostBuffer, cpu_bytes};
pub use libraries::{libraries, libtorch_folder};
pub use masked_attention::MaskedAttention;
pub use matmul::{add_matmul, grouped_matmul, linear, matmul, product_workspace_bytes};
pub use paged_attention::PagedRows;
pub use quantised::{NF4_VALUES, QuantisedRows, WeightFormat, cpu_quantised_linear, dequantise};
pub use rms_norm::{rms_norm, rms_norm_backward};
pub use rotate::rotate;
pub use shim::Status;
pub use simd::CpuKernels;
pub use sinks::{share_beside_sink, with_sinks};
pub use softmax::{NO_LOGIT, softmax_slopes, softmax_sums};
pub use spinning::SpinLimiter;
pub use state_update::{StateUpdate, update_states};
pub use tree_attention::CpuTreeAttention;
