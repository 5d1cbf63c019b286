//! What scores completions, and what answers them.

use serde::{Deserialize, Serialize};

use crate::{Args, Part};

fn usual_weight() -> f64 {
    1.0
}

pub(super) fn usual_failure_rate() -> f64 {
    0.5
}

/// One term of the weighted sum that scores a completion.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Reward {
    /// The name under which the reward is registered.
    pub name: String,
    /// The factor on its score.
    #[serde(default = "usual_weight")]
    pub weight: f64,
    /// Its own settings.
    #[serde(default)]
    pub args: Args,
    /// Its name in the metrics. `None` is `name`.
    #[serde(default)]
    pub label: Option<String>,
    /// The names of the sources whose rows it scores. Empty means all.
    #[serde(default)]
    pub sources: Vec<String>,
    /// The run saves and stops if it fails on more than this share of a batch.
    #[serde(default = "usual_failure_rate")]
    pub max_failure_rate: f64,
}

impl Reward {
    /// The reward registered as `name`, with the default weight and no arguments.
    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            weight: usual_weight(),
            args: Args::default(),
            label: None,
            sources: Vec::new(),
            max_failure_rate: usual_failure_rate(),
        }
    }

    /// What a [`Registry`](crate::Registry) needs to build this reward.
    pub fn part(&self) -> Part {
        Part { name: self.name.clone(), args: self.args.clone() }
    }
}

/// What answers the policy, in episodes of several turns.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Environment {
    /// The name under which it is registered.
    pub name: String,
    /// Its own settings.
    pub args: Args,
    /// The most turns that the policy takes.
    pub max_turns: usize,
    /// The most tokens in one turn. `None` is what is left of `max_new_tokens`.
    pub max_turn_tokens: Option<usize>,
    /// Whether each turn waits for the whole batch's last one, which makes the run repeat to the bit.
    pub lockstep: bool,
    /// The run saves and stops if more than this share of a batch's episodes fail.
    pub max_failure_rate: f64,
}

impl Default for Environment {
    fn default() -> Self {
        Self {
            name: String::new(),
            args: Args::default(),
            max_turns: 8,
            max_turn_tokens: None,
            lockstep: false,
            max_failure_rate: usual_failure_rate(),
        }
    }
}

impl Environment {
    /// What a [`Registry`](crate::Registry) needs to build it.
    pub fn part(&self) -> Part {
        Part { name: self.name.clone(), args: self.args.clone() }
    }
}
