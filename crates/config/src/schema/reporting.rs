//! What a run measures, and where that goes.

use serde::{Deserialize, Serialize};

use crate::ByteSize;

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
    /// Completions of each prompt: the k of avg@k and pass@k.
    pub samples: usize,
    /// The rewards that say whether a completion is right. Empty means a source's only reward, if that can know.
    pub accuracy_of: Vec<String>,
    /// A completion is right if the rewards that decide accuracy give at least this.
    pub pass_threshold: f64,
    /// The longest completion. `None` takes the rollout's.
    pub max_new_tokens: Option<usize>,
    /// The longest held-out prompt. `None` is settled at start-up.
    pub max_prompt_tokens: Option<usize>,
}

impl Default for Eval {
    fn default() -> Self {
        Self {
            before_training: true,
            every_steps: 0,
            temperature: 0.0,
            samples: 1,
            accuracy_of: Vec::new(),
            pass_threshold: 1.0,
            max_new_tokens: None,
            max_prompt_tokens: None,
        }
    }
}

/// What the run records, beside `metrics.jsonl`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Log {
    /// Which completions go to `rollouts.jsonl`.
    pub rollouts: RolloutLog,
    /// Whether the mean sum of squared probabilities is logged, which costs a forward pass.
    pub sum_pi_squared: bool,
    /// Whether the run folder gets TensorBoard's event files.
    pub tensorboard: bool,
    /// Where in Weights & Biases the run goes, if it does.
    pub wandb: Option<Wandb>,
    /// What TensorBoard and Weights & Biases call the run. `None` is the folder's name.
    pub name: Option<String>,
    /// Its tags there.
    pub labels: Vec<String>,
    /// How many of each step's completions they show.
    pub samples: usize,
    /// Whether the run publishes its state, for `inspect`, `top` and `dashboard`.
    pub inspect: bool,
    /// What its log of jobs and moves may take. The oldest go first.
    pub event_log: ByteSize,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            rollouts: RolloutLog::default(),
            sum_pi_squared: false,
            tensorboard: true,
            wandb: None,
            name: None,
            labels: Vec::new(),
            samples: 4,
            inspect: true,
            event_log: ByteSize(32 << 20),
        }
    }
}

/// Which completions go to `rollouts.jsonl`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RolloutLog {
    /// Every group of each step.
    All,
    /// The first group of each step.
    #[default]
    Sample,
    /// No rollouts are logged.
    Off,
}

/// A place in Weights & Biases. What is left out comes from its own variables, such as `WANDB_PROJECT`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Wandb {
    /// The Weights & Biases project.
    pub project: Option<String>,
    /// The process group or user.
    pub entity: Option<String>,
    /// The group of runs.
    pub group: Option<String>,
    /// Whether it only writes files, for `wandb sync`.
    pub offline: bool,
}
