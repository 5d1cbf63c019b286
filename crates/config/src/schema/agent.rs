//! A program that plays episodes by calling the policy through an OpenAI endpoint.

use serde::{Deserialize, Serialize};

use super::rewards::usual_failure_rate;
use crate::{Args, Part};

/// A program that plays each episode by calling the policy, and the limits on one episode.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Agent {
    /// The name under which it is registered.
    pub name: String,
    /// Its own settings.
    pub args: Args,
    /// The most completions that an episode may ask for.
    pub max_calls: usize,
    /// No call is taken once an episode has sampled this many tokens. `None` leaves that to the other limits.
    pub max_tokens: Option<usize>,
    /// The longest prompt of a call, with its completion. `None` is settled at start-up.
    pub max_context: Option<usize>,
    /// The seconds that an episode may take, apart from those in which it waits for the policy.
    pub timeout_s: f64,
    /// The most episodes that are open at once. `None` is as many as suit the agent.
    pub concurrency: Option<usize>,
    /// The run saves and stops if more than this share of a round's episodes fail.
    pub max_failure_rate: f64,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            name: "python".into(),
            args: Args::default(),
            max_calls: 32,
            max_tokens: None,
            max_context: None,
            timeout_s: 600.0,
            concurrency: None,
            max_failure_rate: usual_failure_rate(),
        }
    }
}

impl Agent {
    /// The most episodes that may be open at once. Each holds a connection or two.
    pub const MAX_CONCURRENCY: usize = 4096;

    /// What a [`Registry`](crate::Registry) needs to build it.
    pub fn part(&self) -> Part {
        Part { name: self.name.clone(), args: self.args.clone() }
    }
}
