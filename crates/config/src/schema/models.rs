//! The models of a run, and how they are trained.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Optimizer;

/// The model being trained.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Policy {
    /// A hub id, or the folder of a model, an adapter, a checkpoint or a run. Loading a config makes a folder absolute.
    pub model: String,
    /// The hub branch, tag or commit.
    pub revision: Option<String>,
    /// The number format of compute. Master weights are always f32.
    pub precision: Precision,
    /// How the frozen matrices under `lora` are held. `None` is the format of compute, or that of a bitsandbytes model.
    pub quantization: Option<Quantization>,
    /// How the reference's matrices are held. Only without `lora` does it have weights of its own.
    pub reference_quantization: Option<Quantization>,
    /// Laid over the model's `config.json`.
    pub config_overrides: Map<String, Value>,
    /// Whether its weights are read. Otherwise they are random.
    pub load_weights: bool,
    /// How it is updated.
    pub optimizer: Optimizer,
    /// Trains low-rank adapters in place of the weights.
    pub lora: Option<Lora>,
    /// A checkpoint's `policy` folder, whose trained tensors the reference model has. `None` is the starting ones.
    /// A branch into another kind of training sets this.
    pub reference: Option<PathBuf>,
    /// Whether its image encoder is loaded. `None` is settled at start-up, by whether any image can reach the model.
    pub load_vision_tower: Option<bool>,
    /// Whether that encoder stays as it is. Otherwise it is trained, or gets adapters under `lora`.
    pub freeze_vision_tower: bool,
    /// Laid over the settings of the model's image processor, such as `max_pixels`.
    pub processor_overrides: Map<String, Value>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            model: String::new(),
            revision: None,
            precision: Precision::default(),
            quantization: None,
            reference_quantization: None,
            config_overrides: Map::new(),
            load_weights: true,
            optimizer: Optimizer::default(),
            lora: None,
            reference: None,
            load_vision_tower: None,
            freeze_vision_tower: true,
            processor_overrides: Map::new(),
        }
    }
}

/// The model that estimates each token's value. What is `None` follows `train` or `algorithm`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Critic {
    /// Its backbone, which has the policy's tokenizer. Empty means the policy's model.
    pub model: String,
    /// The hub branch, tag or commit.
    pub revision: Option<String>,
    /// Laid over the model's `config.json`.
    pub config_overrides: Map<String, Value>,
    /// Whether its weights are read. Otherwise they are random.
    pub load_weights: bool,
    /// How it is updated.
    pub optimizer: Optimizer,
    /// Trains low-rank adapters and the value head, in place of all the weights.
    pub lora: Option<Lora>,
    /// How the frozen matrices under `lora` are held. On the policy's model, `None` is as the policy's are.
    pub quantization: Option<Quantization>,
    /// How many steps train only the critic.
    pub warmup_steps: u64,
    /// How many steps the run had before it got its critic. A branch that adds one sets this.
    pub start_step: u64,
    /// How far a value may move from the old one in a step. 0 turns clipping off.
    pub cliprange_value: f64,
    /// The factor on its loss.
    pub loss_scale: f64,
    /// How the losses of tokens become one number.
    pub loss_agg_mode: String,
    /// Whether each evaluation also measures it on the held-out completions.
    pub evaluate: bool,
    /// The number of its updates among which a step's groups are split.
    pub updates_per_step: Option<usize>,
    /// Its passes over a step's batch.
    pub epochs: Option<usize>,
    /// Whether each pass splits the groups in a new way.
    pub shuffle: Option<bool>,
    /// The seed of the shuffle.
    pub shuffle_seed: Option<u64>,
    /// Tokens in one forward and backward pass.
    pub micro_batch_tokens: Option<usize>,
    /// The most sequences in one.
    pub micro_batch_rows: Option<usize>,
    /// Tokens in a pass that only goes forward.
    pub score_micro_batch_tokens: Option<usize>,
    /// The most sequences in one.
    pub score_micro_batch_rows: Option<usize>,
    /// Whether each layer runs forward again in the backward pass.
    pub recompute: Option<bool>,
}

impl Default for Critic {
    fn default() -> Self {
        Self {
            model: String::new(),
            revision: None,
            config_overrides: Map::new(),
            load_weights: true,
            optimizer: Optimizer::default(),
            lora: None,
            quantization: None,
            warmup_steps: 0,
            start_step: 0,
            cliprange_value: 0.0,
            loss_scale: 1.0,
            loss_agg_mode: "token-mean".into(),
            evaluate: false,
            updates_per_step: None,
            epochs: None,
            shuffle: None,
            shuffle_seed: None,
            micro_batch_tokens: None,
            micro_batch_rows: None,
            score_micro_batch_tokens: None,
            score_micro_batch_rows: None,
            recompute: None,
        }
    }
}

/// The frozen model that distillation imitates. It has the policy's tokenizer.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Teacher {
    /// A hub id, or a folder.
    pub model: String,
    /// The hub branch, tag or commit.
    pub revision: Option<String>,
    /// Laid over the model's `config.json`.
    pub config_overrides: Map<String, Value>,
    /// How its matrices are held. `None` is the format of compute, or that of a bitsandbytes model.
    pub quantization: Option<Quantization>,
}

/// A sequence classifier with one output, whose score is one more term of the reward.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RewardModel {
    /// A hub id, or a folder. It has a tokenizer and a chat template of its own.
    pub model: String,
    /// The hub branch, tag or commit.
    pub revision: Option<String>,
    /// Laid over the model's `config.json`.
    pub config_overrides: Map<String, Value>,
    /// How its matrices are held. `None` is the format of compute, or that of a bitsandbytes model.
    pub quantization: Option<Quantization>,
    /// The factor on its score.
    pub weight: f64,
    /// A longer input loses its start. `None` is twice the policy's longest sequence, within the model's context.
    pub max_tokens: Option<usize>,
    /// Tokens in one pass. `None` follows `train`.
    pub micro_batch_tokens: Option<usize>,
    /// The most sequences in one. `None` follows `train`.
    pub micro_batch_rows: Option<usize>,
}

impl Default for RewardModel {
    fn default() -> Self {
        Self {
            model: String::new(),
            revision: None,
            config_overrides: Map::new(),
            quantization: None,
            weight: 1.0,
            max_tokens: None,
            micro_batch_tokens: None,
            micro_batch_rows: None,
        }
    }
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
    /// 16-bit floats, with loss scaling.
    F16,
}

/// How frozen matrices are held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Quantization {
    /// 4-bit normal floats, as in QLoRA.
    Nf4,
    /// 8-bit integers.
    Int8,
    /// The format of compute, even for a bitsandbytes model or under an adapter that was trained on quantised weights.
    Off,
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
    /// The projections that get no adapter, even if `target_modules` includes them.
    pub exclude_modules: Vec<String>,
    /// A PEFT adapter's folder to start from.
    pub adapter: Option<PathBuf>,
}
