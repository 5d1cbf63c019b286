//! Every setting of a run, with its default.
//!
//! The required settings default to empty here, so that [`Run::validate`] can say what belongs in them.

mod agent;
mod algorithm;
mod checkpoint;
mod data;
mod devices;
mod models;
mod optimizer;
mod reporting;
mod rewards;
mod vllm;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::agent::Agent;
pub use self::algorithm::{Algorithm, Convention, OldLogprobs, Schema};
pub use self::checkpoint::{Checkpoints, Resume};
pub use self::data::{AGENT_TASKS, BUILTIN_PREFIX, Data, HUB_PREFIX, Overlong, Source};
pub use self::devices::{DeviceKind, Devices, WeightSync};
pub use self::models::{Critic, Lora, Policy, Precision, Quantization, RewardModel, Teacher};
pub use self::optimizer::{AdamWArgs, Decay, Optimizer, OptimizerKind, ParameterGroup, Schedule, SgdArgs};
pub use self::reporting::{Eval, Log, RolloutLog, Wandb};
pub use self::rewards::{Environment, Reward};
pub use self::vllm::Vllm;
use crate::Args;

/// In [`Run::settled`] until set-up, if the config gives neither `steps` nor `epochs`.
pub(crate) const OPEN_LENGTH: &str = "steps";

/// The settings of a run. Only `policy.model`, `data.train` and, for most algorithms, `rewards` are required.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Run {
    /// The root of every random draw.
    pub seed: u64,
    /// Training steps. With 0 the run only evaluates and exports. Given responses default to one epoch instead.
    pub steps: u64,
    /// Passes over the training data, in place of `steps`. Set-up turns them into steps.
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
    /// The algorithm, and its advantage and loss.
    pub algorithm: Algorithm,
    /// The training and held-out data, and how rows become prompts.
    pub data: Data,
    /// The terms of the weighted sum that scores a completion.
    pub rewards: Vec<Reward>,
    /// What answers the policy, in episodes of several turns.
    pub environment: Option<Environment>,
    /// The program that plays episodes, by calling the policy as it likes.
    pub agent: Option<Agent>,
    /// How completions are sampled.
    pub rollout: Rollout,
    /// How a step's completions become updates.
    pub train: Train,
    /// Where the run computes.
    pub devices: Devices,
    /// The servers that generate, in place of the built-in engine.
    pub vllm: Option<Vllm>,
    /// How an engine with weights of its own keeps up with the trainer.
    pub sync: WeightSync,
    /// Saving and resuming.
    pub checkpoint: Checkpoints,
    /// Held-out evaluation.
    pub eval: Eval,
    /// What the run folder records.
    pub log: Log,
    /// The plugins to add, by the names that the program has registered, each with its own settings.
    pub plugins: BTreeMap<String, Args>,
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
            environment: None,
            agent: None,
            rollout: Rollout::default(),
            train: Train::default(),
            devices: Devices::default(),
            vllm: None,
            sync: WeightSync::default(),
            checkpoint: Checkpoints::default(),
            eval: Eval::default(),
            log: Log::default(),
            plugins: BTreeMap::new(),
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

    /// Whether nothing has said how long the run is.
    pub fn has_open_length(&self) -> bool {
        // A program may have set either since the config was loaded.
        let is_default = self.epochs.is_none() && self.steps == Self::default().steps;
        is_default && self.settled.iter().any(|name| name == OPEN_LENGTH)
    }

    /// Makes `steps` and `epochs` count as given, so that no default replaces them.
    pub fn fix_length(&mut self) {
        self.settled.retain(|name| name != OPEN_LENGTH);
    }

    /// Whether anything scores completions.
    pub fn has_rewards(&self) -> bool {
        !self.rewards.is_empty() || self.reward_model.is_some() || self.has_episodes()
    }

    /// Whether each completion is an episode, with an environment or an agent.
    pub fn has_episodes(&self) -> bool {
        self.environment.is_some() || self.agent.is_some()
    }

    /// Whether generation has weights of its own, which have to be pushed to it.
    pub fn has_remote_engine(&self) -> bool {
        self.devices.generation_ranks > 0 || self.has_server()
    }

    /// Whether vLLM or a plugin's engine generates, in place of the ranks.
    pub fn has_server(&self) -> bool {
        self.vllm.is_some() || self.rollout.engine.is_some()
    }

    /// How many groups a step trains on.
    pub fn groups_per_step(&self) -> usize {
        self.train.prompts_per_step.unwrap_or(self.rollout.prompts_per_step)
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
    /// The longest completion. In an episode it counts every turn, and what the environment says. With an
    /// agent it is the limit of one call.
    pub max_new_tokens: usize,
    /// Divides the logits. Above 0.
    pub temperature: f64,
    /// Samples only among the likeliest tokens that together have this probability.
    pub top_p: f64,
    /// Samples only among this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Samples only among the tokens that are at least this share as likely as the likeliest.
    pub min_p: f64,
    /// Tokens that end a completion, in addition to the model's end-of-sequence ids.
    pub stop_token_ids: Vec<u32>,
    /// Strings that end a completion. The one that does so is part of it.
    pub stop: Vec<String>,
    /// Sequences decoded at once. `None` is settled at start-up.
    pub decode_slots: Option<usize>,
    /// The capacity of the KV cache. `None` is settled at start-up.
    pub kv_cache_tokens: Option<usize>,
    /// An engine that a plugin has registered, which generates in place of the built-in one.
    pub engine: Option<crate::Part>,
    /// Ends a round once enough groups are whole, and continues the others in the next round.
    pub partial: Option<PartialRollouts>,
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
            min_p: 0.0,
            stop_token_ids: Vec::new(),
            stop: Vec::new(),
            decode_slots: None,
            kv_cache_tokens: None,
            engine: None,
            partial: None,
        }
    }
}

impl Rollout {
    /// How many groups a round starts beyond those that it needs. They are the ones that may wait for the next round.
    pub fn extra_groups(&self) -> usize {
        self.partial.as_ref().map_or(0, |partial| partial.extra_prompts.unwrap_or(self.prompts_per_step))
    }
}

/// How far a round may run ahead of what its step needs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PartialRollouts {
    /// The groups in progress beyond `rollout.prompts_per_step`. `None` is as many again, which is the most.
    pub extra_prompts: Option<usize>,
    /// How many steps old a token may be when it is trained on. A round waits for any group that is at this limit.
    pub max_staleness: u64,
}

impl Default for PartialRollouts {
    fn default() -> Self {
        Self { extra_prompts: None, max_staleness: 4 }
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
    /// The seed of the shuffle. `None` is the run's.
    pub shuffle_seed: Option<u64>,
    /// The number of optimizer updates among which a step's groups are split.
    pub updates_per_step: usize,
    /// Rows of the output head taken at once. `None` is settled at start-up.
    pub vocabulary_slice: Option<usize>,
    /// Whether each layer runs forward again in the backward pass, to save memory. `None` is settled at start-up.
    pub recompute: Option<bool>,
    /// Whether ranks sum their gradients once an update, and not after each micro-batch. Each then holds all of the
    /// gradient meanwhile. `None` is settled at start-up, where several ranks hold the same weights.
    pub reduce_once: Option<bool>,
    /// Whether the trainer sends each token through the experts that the sampler chose for it.
    pub replay_routes: bool,
    /// The weight of the loss that spreads tokens evenly over the experts of a mixture.
    pub balance_loss_coef: f64,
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
            reduce_once: None,
            replay_routes: true,
            balance_loss_coef: 0.0,
            max_skipped_updates: 5,
        }
    }
}
