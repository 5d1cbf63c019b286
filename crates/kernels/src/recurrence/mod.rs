//! Linear recurrences, which keep one matrix for each head in place of a KV cache: Gated DeltaNet and Mamba-2.
//!
//! Each token decays a head's state `S`, writes to it under its key `k`, and reads it with its query `q`:
//!
//! ```text
//! S = exp(g) S
//! S = S + k uᵀ      where u = b v in Mamba-2, and u = b (v - Sᵀk) under the delta rule
//! o = Sᵀq
//! ```
//!
//! `g` is the token's log decay, and `b` is the strength of its write. A short causal convolution comes first.
//!
//! Many tokens of a sequence go through [`ChunkedScan`], which is matrix products. One new token of each of many
//! sequences goes through [`Kernels::recurrent_step`](crate::Kernels::recurrent_step).

mod ancestry;
mod chunk_terms;
mod chunks;
mod convolution;
mod inputs;
mod runs;
mod scan;
mod scan_backward;
mod shape;
mod step;

pub use ancestry::Ancestry;
pub use chunks::ChunkedScan;
pub use convolution::{Predecessors, activate_convolution};
pub use inputs::{RecurrenceGradients, RecurrenceInputs, ScanInputs};
pub use runs::TokenRuns;
pub use shape::{RecurrenceRule, RecurrentShape};
pub(crate) use step::step_program;
