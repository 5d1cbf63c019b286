//! What answers the policy in an episode of several turns.

mod builtin;
mod python;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tidepool_dataset::Example;
use tidepool_tokenizer::Action;

pub use self::builtin::builtin_environments;

/// A source of episodes. Each runs on a thread of its own, so it may block.
pub trait Environment: Send + Sync {
    /// Begins an episode of `example`. The episodes of one group get the same `seed`.
    fn reset(&self, example: &Example, seed: u64) -> Result<Box<dyn Session>>;

    /// Gets ready, before any model loads. It is called with the first row of each data set.
    fn start(&self, _example: &Example) -> Result<()> {
        Ok(())
    }

    /// Once it has started, the JSON schemas of its tools, for the chat template.
    fn tools(&self) -> Vec<Value> {
        Vec::new()
    }

    /// Whether its episodes have rewards of their own, so that a run needs no other.
    fn gives_rewards(&self) -> bool {
        true
    }

    /// The most episodes that may be in progress at once.
    fn concurrency(&self) -> usize {
        256
    }

    /// Once it has started, a checksum of code that a resumed run must find unchanged.
    fn checksum(&self) -> Option<String> {
        None
    }
}

/// One episode in progress. An error gives it the worst score, and counts against `environment.max_failure_rate`.
pub trait Session {
    /// Answers one turn of the policy's.
    fn step(&mut self, action: &Action) -> Result<Observation>;

    /// Messages that take the place of the row's prompt.
    fn prompt(&self) -> Option<&[Value]> {
        None
    }

    /// Text to add to the user's last message in the prompt.
    fn opening(&self) -> Option<&str> {
        None
    }

    /// Ends it, whether it is done or out of turns or tokens.
    fn close(&mut self) -> Result<Closing> {
        Ok(Closing::default())
    }
}

/// The answer to a turn.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Observation {
    /// What the policy reads next, each with a `role` and a `content`.
    pub messages: Vec<Value>,
    /// The reward for the turn.
    pub reward: Option<f64>,
    /// Whether the episode is over.
    pub is_done: bool,
    /// What identifies the state that it is now in, for `gigpo`. `None` is `messages`.
    pub state: Option<String>,
    /// How many of the turn's tool calls went wrong.
    pub failed_calls: usize,
}

impl Observation {
    /// One message from `role`, such as `user` or `tool`.
    pub fn message(role: &str, content: &str) -> Self {
        Self { messages: vec![json!({"role": role, "content": content})], ..Self::default() }
    }

    /// The end of the episode.
    pub fn done() -> Self {
        Self { is_done: true, ..Self::default() }
    }

    /// This observation, with `reward` for the turn.
    #[must_use]
    pub fn rewarded(self, reward: f64) -> Self {
        Self { reward: Some(reward), ..self }
    }
}

/// What an environment says at the end.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Closing {
    /// Added to the last turn's reward.
    pub reward: Option<f64>,
    /// Facts about the episode, for reward functions to read.
    pub attributes: Map<String, Value>,
}
