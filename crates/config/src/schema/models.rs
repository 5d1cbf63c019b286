//! The models of a run, and how they are trained.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The model being trained.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Policy {
    /// A hub id, or a folder. Loading a config makes a folder absolute.
    pub model: String,
    /// The hub branch, tag or commit.
    pub revision: Option<String>,
    /// The number format of compute. Master weights are always f32.
    pub precision: Precision,
    /// Laid over the model's `config.json`.
    pub config_overrides: Map<String, Value>,
    /// AdamW's settings.
    pub optimizer: Optimizer,
    /// Trains low-rank adapters in place of the weights.
    pub lora: Option<Lora>,
}

/// The number format of compute.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Precision {
    /// Chosen at start-up to suit the device.
    #[default]
    Auto,
    /// 32-bit floats.
    F32,
    /// 16-bit brain floats.
    Bf16,
}

/// AdamW's settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Optimizer {
    /// The learning rate.
    pub lr: f64,
    /// The decay rates of the first and second moments.
    pub betas: (f64, f64),
    /// Added to the update's denominator.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// The largest global gradient norm. 0 turns clipping off.
    pub clip_grad_norm: f64,
}

impl Default for Optimizer {
    fn default() -> Self {
        Self { lr: 1e-6, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.0, clip_grad_norm: 1.0 }
    }
}

/// Low-rank adapters. What is `None` comes from `adapter` if there is one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Lora {
    /// The inner size of each adapter. `None` is 8.
    pub rank: Option<usize>,
    /// An adapter's output is scaled by this over the rank. `None` is twice the rank.
    pub alpha: Option<f64>,
    /// Whether it is scaled by `alpha` over the rank's square root instead.
    pub use_rslora: Option<bool>,
    /// The projections that get adapters. `None` is all of them.
    pub target_modules: Option<Vec<String>>,
    /// Those among them that do not.
    pub exclude_modules: Vec<String>,
    /// A PEFT adapter's folder to start from.
    pub adapter: Option<PathBuf>,
}
