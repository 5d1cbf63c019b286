//! Every setting of a run, with its default.
//!
//! The required settings default to empty here, so that [`Run::validate`] can say what belongs in them.

mod checkpoint;
mod models;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::checkpoint::{Checkpoints, Resume};
pub use self::models::{Lora, Optimizer, Policy, Precision};
use crate::{Args, ByteSize, Part};

/// The start of a data entry that names data embedded in the binary rather than a file.
pub const BUILTIN_PREFIX: &str = "builtin:";

/// The settings of a run. Only `policy.model`, `data.train` and `rewards` are required.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Run {
    /// The root of every random draw.
    pub seed: u64,
    /// Training steps. With 0 the run only evaluates and exports.
    pub steps: u64,
    /// How long one launch may run before it saves and stops.
    pub time_limit_minutes: Option<f64>,
    /// The model being trained.
    pub policy: Policy,
    /// The objective.
    pub algorithm: Algorithm,
    /// The prompts.
    pub data: Data,
    /// The terms of the weighted sum that scores a completion.
    pub rewards: Vec<Reward>,
    /// How completions are sampled.
    pub rollout: Rollout,
    /// How a step's completions become updates.
    pub train: Train,
    /// Where the run computes.
    pub devices: Devices,
    /// Saving and resuming.
    pub checkpoint: Checkpoints,
    /// Held-out evaluation.
    pub eval: Eval,
    /// What the run folder records.
    pub log: Log,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            seed: 0,
            steps: 100,
            time_limit_minutes: None,
            policy: Policy::default(),
            algorithm: Algorithm::default(),
            data: Data::default(),
            rewards: Vec::new(),
            rollout: Rollout::default(),
            train: Train::default(),
            devices: Devices::default(),
            checkpoint: Checkpoints::default(),
            eval: Eval::default(),
            log: Log::default(),
        }
    }
}

/// A preset and the parts that replace its own. `None` keeps the preset's choice.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Algorithm {
    /// The preset.
    pub name: String,
    /// Turns rewards into advantages.
    pub advantage: Option<Part>,
    /// The policy-gradient term.
    pub policy_loss: Option<Part>,
    /// The term that keeps the policy near the reference.
    pub kl_loss: Option<Part>,
    /// The entropy term.
    pub entropy_loss: Option<Part>,
    /// How the losses of tokens become one number.
    pub loss_agg_mode: Option<String>,
}

impl Default for Algorithm {
    fn default() -> Self {
        Self {
            name: "grpo".into(),
            advantage: None,
            policy_loss: None,
            kl_loss: None,
            entropy_loss: None,
            loss_agg_mode: None,
        }
    }
}

/// Where prompts come from, and how they become text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Data {
    /// Training files, or embedded data named with [`BUILTIN_PREFIX`].
    pub train: Vec<String>,
    /// Held-out files, named in the same way.
    pub eval: Vec<String>,
    /// The column that holds the prompt.
    pub prompt_column: String,
    /// The column that holds the right answer.
    pub answer_column: String,
    /// Whether each epoch takes the prompts in a new order.
    pub shuffle: bool,
    /// Whether a plain-string prompt becomes one user message when the model has a chat template.
    pub chat: bool,
    /// A Jinja file that replaces the model's chat template.
    pub chat_template: Option<PathBuf>,
    /// Variables for the chat template, such as `enable_thinking`.
    pub chat_template_args: Map<String, Value>,
    /// Longer training prompts are skipped. `None` is settled at start-up.
    pub max_prompt_tokens: Option<usize>,
}

impl Default for Data {
    fn default() -> Self {
        Self {
            train: Vec::new(),
            eval: Vec::new(),
            prompt_column: "prompt".into(),
            answer_column: "answer".into(),
            shuffle: true,
            chat: true,
            chat_template: None,
            chat_template_args: Map::new(),
            max_prompt_tokens: None,
        }
    }
}

/// One term of the weighted sum that scores a completion.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Reward {
    /// The name under which the reward is registered.
    pub name: String,
    /// The factor on its score.
    #[serde(default = "Reward::default_weight")]
    pub weight: f64,
    /// Its own settings.
    #[serde(default)]
    pub args: Args,
}

impl Reward {
    /// The reward registered as `name`, with the default weight and no arguments.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), weight: Self::default_weight(), args: Args::default() }
    }

    /// What a [`Registry`](crate::Registry) needs to build this reward.
    pub fn part(&self) -> Part {
        Part { name: self.name.clone(), args: self.args.clone() }
    }

    fn default_weight() -> f64 {
        1.0
    }
}

/// How completions are sampled.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rollout {
    /// Groups in a step.
    pub prompts_per_step: usize,
    /// Completions in a group.
    pub completions_per_prompt: usize,
    /// The longest completion.
    pub max_new_tokens: usize,
    /// Divides the logits. Above 0.
    pub temperature: f64,
    /// Samples only among the likeliest tokens that together have this probability.
    pub top_p: f64,
    /// Samples only among this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Tokens that end a completion, in addition to the model's end-of-sequence ids.
    pub stop_token_ids: Vec<u32>,
    /// Sequences decoded at once. `None` is settled at start-up.
    pub decode_slots: Option<usize>,
    /// The capacity of the KV cache. `None` is settled at start-up.
    pub kv_cache_tokens: Option<usize>,
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            prompts_per_step: 8,
            completions_per_prompt: 8,
            max_new_tokens: 256,
            temperature: 1.0,
            top_p: 1.0,
            top_k: None,
            stop_token_ids: Vec::new(),
            decode_slots: None,
            kv_cache_tokens: None,
        }
    }
}

/// How a step's completions become updates.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Train {
    /// Tokens in one forward and backward pass. `None` is settled at start-up.
    pub micro_batch_tokens: Option<usize>,
    /// The number of optimizer updates among which a step's groups are split.
    pub updates_per_step: usize,
    /// Rows of the output head taken at once. `None` is settled at start-up.
    pub vocabulary_slice: Option<usize>,
    /// Whether each layer runs forward again in the backward pass, to save memory. `None` is settled at start-up.
    pub recompute: Option<bool>,
    /// The run saves and fails after this many updates in a row whose gradient is not finite.
    pub max_skipped_updates: usize,
}

impl Default for Train {
    fn default() -> Self {
        Self {
            micro_batch_tokens: None,
            updates_per_step: 1,
            vocabulary_slice: None,
            recompute: None,
            max_skipped_updates: 5,
        }
    }
}

/// Where the run computes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Devices {
    /// The kind of device.
    pub kind: DeviceKind,
    /// CPU threads for compute. `None` is settled at start-up.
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

/// Held-out evaluation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Eval {
    /// Steps between evaluations. With 0 they come only before the first step and after the last.
    pub every_steps: u64,
    /// Divides the logits. 0 is greedy.
    pub temperature: f64,
    /// The longest completion. `None` takes the rollout's.
    pub max_new_tokens: Option<usize>,
    /// Longer held-out prompts are skipped. `None` is settled at start-up.
    pub max_prompt_tokens: Option<usize>,
}

/// What the run folder records.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Log {
    /// Which completions go to `rollouts.jsonl`.
    pub rollouts: RolloutLog,
}

/// Which completions go to `rollouts.jsonl`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RolloutLog {
    /// Every one.
    All,
    /// The first group of each step.
    #[default]
    Sample,
    /// None of them.
    Off,
}
