//! Sends weights to a generation engine that has a copy of its own.
//!
//! An engine implements [`GenerationEngine`]. A [`WeightUpdater`] checks each push against what the engine holds, sends
//! it in buckets, and has it take effect once.

mod push;
mod server;
mod updater;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
pub use push::Push;
pub use server::{GenerationServer, Probe, Reconciled, Unreachable};
use tch::{Kind, Tensor};
pub use updater::{Collector, WeightUpdater};

/// The type and shape of a tensor.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Its type.
    pub kind: Kind,
    /// Its shape, before any split among the engine's devices.
    pub shape: Vec<i64>,
}

impl TensorSpec {
    /// A tensor of that type and shape.
    pub fn new(kind: Kind, shape: impl Into<Vec<i64>>) -> Self {
        Self { kind, shape: shape.into() }
    }

    /// The type and shape of `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.kind(), tensor.size())
    }
}

/// A model's tensors, by their Hugging Face names.
pub type Metadata = BTreeMap<String, TensorSpec>;

/// The next part of a push.
#[derive(Debug)]
#[non_exhaustive]
pub struct Bucket {
    /// The name of each tensor that it has a part of, with that part's range in the flattened tensor.
    pub pieces: Vec<(String, Range<i64>)>,
    /// The elements of the pieces, end to end, on the trainer's device. They are valid only during the call.
    pub values: Tensor,
}

/// Something that generates from its own copy of the weights, whatever its replicas and devices.
pub trait GenerationEngine: Send + Sync {
    /// Among how many devices it splits each tensor. It takes its own slices of what it is sent.
    fn tensor_parallel_size(&self) -> usize {
        1
    }

    /// Where it takes updates, for messages.
    fn address(&self) -> String;

    /// The tensors that it holds.
    fn metadata(&self) -> Result<Metadata>;

    /// Gets ready for updates.
    fn open(&self) -> Result<()> {
        Ok(())
    }

    /// Starts an update to `version`. Its `tensors` match the metadata, and will come in this order.
    fn begin(&self, tensors: &[(String, TensorSpec)], version: u64) -> Result<Box<dyn Staging>>;
}

/// An update that has no effect yet. If it is dropped, the engine must stay as it was.
pub trait Staging: Send {
    /// Takes the next bucket.
    fn write(&mut self, bucket: &Bucket) -> Result<()>;

    /// Switches to the new weights between two completions, on every replica, and forgets what the old ones cached.
    fn commit(self: Box<Self>) -> Result<()>;
}
