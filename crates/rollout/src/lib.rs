//! Generation on the training weights: a paged KV cache, continuous batching and sampling.
//!
//! The [`Scheduler`] and its page table decide with plain data. The engine executes their decisions with tensors.

mod engine;
mod generate;
mod page_table;
mod request;
mod sampler;
mod scheduler;

pub use generate::{EngineLimits, Generation, register_kernels};
pub use request::{Completion, Completions, FinishReason, Request, Sampling};
pub use sampler::sample;
pub use scheduler::{Chunk, Draw, Pass, Scheduler};
