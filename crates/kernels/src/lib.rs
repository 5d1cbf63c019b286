//! The operations that have a fast path on CUDA, each with a generic twin that runs anywhere.
//!
//! An operation is a method of [`Kernels`], the set of fast paths that may be used. Where its kernel is not in the set,
//! the method runs the twin. [`check`] decides the set for a card, by comparing each kernel with its twin there.
//!
//! Our own kernels are CUDA C in `cuda/`, compiled by NVRTC at first use. Matrix units are left to libtorch's kernels.

pub mod check;
mod cuda;
mod flash;
mod gate;
mod grouped;
mod head;
mod kernel;
mod norm;
mod paged;
mod product;
mod quantised;
mod recurrence;
mod rotate;
mod sampling;
mod sum_rows;
mod typical_programs;

pub use cuda::{Graph, GraphPool, Program, annotate};
pub use flash::{FlashSegments, Visibility, flash_takes};
pub use grouped::RowGroups;
pub use head::{LogitSlice, RowTargets, SoftmaxTerms};
pub use kernel::{Kernel, Kernels};
pub use paged::{DevicePageTable, PagedAttention, PagedSequence, TileCapacity, TilePlan, TileShape, first_visible};
pub use quantised::dequantised_weights;
pub use recurrence::{
    Ancestry, ChunkedScan, Predecessors, RecurrenceGradients, RecurrenceInputs, RecurrenceRule, RecurrentShape,
    ScanInputs, TokenRuns, activate_convolution,
};
pub use rotate::{CachePages, Heads, Rotation};
pub use sampling::{DrawRequest, Filter, SampledToken, choose_tokens};
