//! Generation on the training weights: a paged KV cache, continuous batching and sampling.
//!
//! The [`Scheduler`] and its page table decide with plain data. The [`Engine`] executes their decisions with
//! tensors, and a [`Driver`] feeds it: with a batch, the turns of episodes, or a server's requests.

mod attention;
mod cache;
mod completer;
mod decoder;
mod demand;
mod engine;
mod estimate;
mod generate;
mod graphs;
mod images;
mod limits;
mod pass_memory;
mod request;
mod routes;
mod runner;
mod sampler;
mod scheduler;
mod states;
mod streaming;
mod uneven;
pub mod updates;

pub use cache::{StateCopy, WindowCache};
pub use completer::{Completer, Ended};
pub use demand::Demand;
pub use engine::Engine;
pub use estimate::{ConcurrencyLimit, DecodeEstimate};
pub use generate::{Driver, Generation, register_kernels};
pub use limits::EngineLimits;
pub use request::{Completion, Completions, FinishReason, Request, Sampling, StopStrings};
pub use sampler::sample;
pub use scheduler::{Chunk, Draw, ForwardBatch, Scheduler, SlotUse, TokenOutput};
pub use streaming::StreamedShards;
pub use uneven::UnevenRounds;
