//! Every setting of a run, with its default.
//!
//! The required settings default to empty here, so that [`Run::validate`] can say what belongs in them.

mod algorithm;
mod checkpoint;
mod models;
mod optimizer;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::algorithm::{Algorithm, Convention, OldLogprobs, Schema};
pub use self::checkpoint::{Checkpoints, Resume};
pub use self::models::{Critic, Lora, Policy, Precision, RewardModel, Teacher};
pub use self::optimizer::{Decay, Optimizer, OptimizerKind, Schedule};
use crate::{Args, ByteSize, Part};

/// The start of a data entry that names data embedded in the binary rather than a file.
pub const BUILTIN_PREFIX: &str = "builtin:";

/// The settings of a run. Only `policy.model`, `data.train` and, for most algorithms, `rewards` are required.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Run {
    /// The root of every random draw.
    pub seed: u64,
    /// Training steps. With 0 the run only evaluates and exports.
    pub steps: u64,
    /// Passes over the training data, in place of `steps`. Set-up turns it into those.
    pub epochs: Option<f64>,
    /// How long one launch may run before it saves and stops.
    pub time_limit_minutes: Option<f64>,
    /// The model being trained.
    pub policy: Policy,
    /// The value model, for algorithms that use one.
    pub critic: Option<Critic>,
    /// The model to imitate, for distillation.
    pub teacher: Option<Teacher>,
    /// A model that scores completions.
    pub reward_model: Option<RewardModel>,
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
    /// The shapes that start-up chose, which a resumed run may choose again. Only `config.ron` has any.
    pub settled: Vec<String>,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            seed: 0,
            steps: 100,
            epochs: None,
            time_limit_minutes: None,
            policy: Policy::default(),
            critic: None,
            teacher: None,
            reward_model: None,
            algorithm: Algorithm::default(),
            data: Data::default(),
            rewards: Vec::new(),
            rollout: Rollout::default(),
            train: Train::default(),
            devices: Devices::default(),
            checkpoint: Checkpoints::default(),
            eval: Eval::default(),
            log: Log::default(),
            settled: Vec::new(),
        }
    }
}

impl Run {
    /// The section, the name and the revision of each model that it has.
    pub fn models_mut(&mut self) -> Vec<(&'static str, &mut String, &mut Option<String>)> {
        let mut models = vec![("policy", &mut self.policy.model, &mut self.policy.revision)];
        models.extend(self.critic.as_mut().map(|one| ("critic", &mut one.model, &mut one.revision)));
        models.extend(self.teacher.as_mut().map(|one| ("teacher", &mut one.model, &mut one.revision)));
        models.extend(self.reward_model.as_mut().map(|one| ("reward_model", &mut one.model, &mut one.revision)));
        models
    }

    /// How many groups a step trains on.
    pub fn groups_per_step(&self) -> usize {
        self.train.prompts_per_step.unwrap_or(self.rollout.prompts_per_step)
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
    /// Demonstrations, for an algorithm that mixes them in.
    pub expert: Vec<String>,
    /// The column that holds the prompt.
    pub prompt_column: String,
    /// The column that holds the right answer.
    pub answer_column: String,
    /// The column that holds a demonstration's response.
    pub completion_column: String,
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
            expert: Vec::new(),
            prompt_column: "prompt".into(),
            answer_column: "answer".into(),
            completion_column: "completion".into(),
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
    /// Groups in a round of generation.
    pub prompts_per_step: usize,
    /// Completions in a group. `None` is the algorithm's own number.
    pub completions_per_prompt: Option<usize>,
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
            completions_per_prompt: None,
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
    /// The most sequences in one.
    pub micro_batch_rows: Option<usize>,
    /// Tokens in a pass that only goes forward. `None` is `micro_batch_tokens`.
    pub score_micro_batch_tokens: Option<usize>,
    /// The most sequences in one. `None` is `micro_batch_rows`.
    pub score_micro_batch_rows: Option<usize>,
    /// The groups that a step takes from the experience buffer. `None` is `rollout.prompts_per_step`.
    pub prompts_per_step: Option<usize>,
    /// Passes over a step's batch.
    pub epochs: usize,
    /// Whether each pass splits the groups in a new way.
    pub shuffle: bool,
    /// The seed of that. `None` is the run's.
    pub shuffle_seed: Option<u64>,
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
            micro_batch_rows: None,
            score_micro_batch_tokens: None,
            score_micro_batch_rows: None,
            prompts_per_step: None,
            epochs: 1,
            shuffle: false,
            shuffle_seed: None,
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
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Eval {
    /// Whether there is one before the first step.
    pub before_training: bool,
    /// Steps between evaluations. With 0 they come only before the first step and after the last.
    pub every_steps: u64,
    /// Divides the logits. 0 is greedy.
    pub temperature: f64,
    /// The longest completion. `None` takes the rollout's.
    pub max_new_tokens: Option<usize>,
    /// Longer held-out prompts are skipped. `None` is settled at start-up.
    pub max_prompt_tokens: Option<usize>,
}

impl Default for Eval {
    fn default() -> Self {
        Self { before_training: true, every_steps: 0, temperature: 0.0, max_new_tokens: None, max_prompt_tokens: None }
    }
}

/// What the run folder records.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Log {
    /// Which completions go to `rollouts.jsonl`.
    pub rollouts: RolloutLog,
    /// Whether the mean sum of squared probabilities is logged, which costs a forward pass.
    pub sum_pi_squared: bool,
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
