//! Agents: programs that play a whole episode by calling the policy through an OpenAI endpoint.

mod builtin;
mod python;

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value};
use tidepool_dataset::Example;

pub use self::builtin::builtin_agents;

/// Is called once, from any thread, when an episode ends. An error gives the episode the worst score.
pub type OnEnd = Box<dyn FnOnce(Result<AgentOutcome>) + Send>;

/// A program that plays episodes. Thousands may be open at once, so none of its methods waits for one.
pub trait Agent: Send + Sync {
    /// Begins an episode. Dropping the result cancels it, unless it has ended.
    fn begin(&self, assignment: Assignment<'_>, on_end: OnEnd) -> Result<Box<dyn EpisodeTask>>;

    /// Gets ready, before any data is opened.
    fn start(&self) -> Result<()> {
        Ok(())
    }

    /// Once it has started, the rows that it lists itself, if it does. A config names them as `agent:tasks`.
    fn tasks(&self) -> Option<&[Value]> {
        None
    }

    /// Once it has started, how many episodes to have open at once, unless the config says.
    fn concurrency(&self) -> usize;

    /// Once it has started, a checksum of code that a resumed run must find unchanged.
    fn checksum(&self) -> Option<String> {
        None
    }
}

/// An agent's work on one episode.
pub trait EpisodeTask: Send {
    /// For how long other episodes have kept it from running. That does not count against its time limit.
    fn held_up(&self) -> Duration {
        Duration::ZERO
    }
}

/// What an agent is given for one episode.
#[derive(Debug, Clone, Copy)]
pub struct Assignment<'a> {
    /// The row to play.
    pub example: &'a Example,
    /// The same for all the episodes of one group.
    pub seed: u64,
    /// The policy's endpoint, as OpenAI's clients take it.
    pub base_url: &'a str,
    /// The key that makes a call part of this episode. It stops working when the episode ends.
    pub api_key: &'a str,
    /// The seconds that the episode may take, apart from those in which it waits for the policy.
    pub timeout_s: f64,
}

/// What an agent says of an episode that it has finished.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct AgentOutcome {
    /// The episode's reward. `None` leaves the score to the config's `rewards`.
    pub reward: Option<f64>,
    /// Facts about the episode, which are logged, and which reward functions can read.
    pub attributes: Map<String, Value>,
}
