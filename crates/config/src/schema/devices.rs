//! Where a run computes, and how weights reach what generates.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::ByteSize;

/// Where the run computes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Devices {
    /// The kind of device.
    pub kind: DeviceKind,
    /// Processes, each with one device. `None` is what a launcher says, or else 1.
    pub ranks: Option<usize>,
    /// How many of them only generate. With none, every rank generates and trains in turn.
    pub generation_ranks: usize,
    /// How many training ranks split each layer's heads and columns, and the vocabulary.
    pub tensor_parallel: usize,
    /// How many of the ranks that only generate split each tensor. `None` is `tensor_parallel`.
    pub generation_tensor_parallel: Option<usize>,
    /// How many such sets slice each micro-batch's tokens.
    pub context_parallel: usize,
    /// Among how many such sets the experts of each layer are divided, in training and scoring.
    pub expert_parallel: usize,
    /// Whether training ranks keep only a slice of each layer, and gather it for each use.
    pub shard_weights: bool,
    /// How long a rank waits for the others.
    pub timeout_s: f64,
    /// Each rank's CPU threads for compute. `None` is settled at start-up.
    pub threads: Option<usize>,
    /// What tensors may take on the device. `None` is most of what is free.
    pub memory: Option<ByteSize>,
    /// What offloaded tensors may take in main memory. `None` is half of what is free for a GPU, and nothing for a CPU.
    pub host_memory: Option<ByteSize>,
    /// Where the rest goes. `None` is the run folder.
    pub spill_folder: Option<PathBuf>,
    /// The kinds of resource that never leave the device.
    pub pin: Vec<String>,
    /// The kinds that leave it whenever they are not in use.
    pub offload: Vec<String>,
}

impl Default for Devices {
    fn default() -> Self {
        Self {
            kind: DeviceKind::Auto,
            ranks: None,
            generation_ranks: 0,
            tensor_parallel: 1,
            generation_tensor_parallel: None,
            context_parallel: 1,
            expert_parallel: 1,
            shard_weights: false,
            timeout_s: 1800.0,
            threads: None,
            memory: None,
            host_memory: None,
            spill_folder: None,
            pin: Vec::new(),
            offload: Vec::new(),
        }
    }
}

/// A kind of device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU if there is one, otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

/// How an engine with weights of its own keeps up with the trainer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct WeightSync {
    /// Whether the next step's completions are generated while this step trains.
    pub asynchronous: bool,
    /// The interval between pushes.
    pub every_steps: u64,
    /// How many steps old the weights behind a trained completion may be. `None` is [the least possible](Self::lag).
    pub max_staleness: Option<u64>,
    /// The most that is sent at once.
    pub bucket: ByteSize,
}

impl Default for WeightSync {
    fn default() -> Self {
        Self { asynchronous: false, every_steps: 1, max_staleness: None, bucket: ByteSize(256 << 20) }
    }
}

impl WeightSync {
    /// The staleness that the schedule itself causes.
    pub fn lag(&self) -> u64 {
        self.every_steps.saturating_sub(1) + u64::from(self.asynchronous)
    }
}
