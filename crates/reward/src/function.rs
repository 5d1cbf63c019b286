//! What it takes to write a reward.

use std::any::Any;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tidepool_dataset::Example;

/// A completion to score.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Attempt<'a> {
    /// The row whose prompt was completed.
    pub example: &'a Example,
    /// The completion, without special tokens. Of an episode, the last turn.
    pub text: &'a str,
    /// The ids that the policy sampled.
    pub completion_ids: &'a [u32],
    /// The whole episode, if it was one.
    pub episode: Option<&'a EpisodeRecord>,
    /// How many steps had been trained when it was sampled.
    pub trained_steps: u64,
    /// How many steps the run has.
    pub total_steps: u64,
    /// How many passes over the training rows the trained steps amount to.
    pub epoch: f64,
}

impl<'a> Attempt<'a> {
    /// An attempt at `example`.
    pub fn new(example: &'a Example, text: &'a str, completion_ids: &'a [u32]) -> Self {
        Self { example, text, completion_ids, episode: None, trained_steps: 0, total_steps: 0, epoch: 0.0 }
    }
}

/// What happened in an episode.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EpisodeRecord {
    /// All that follows the prompt: the policy's turns, and the answers to them.
    pub messages: Vec<Value>,
    /// The text of those messages as the model read it, without special tokens.
    pub text: String,
    /// What the environment said of itself at the end.
    pub attributes: Map<String, Value>,
}

/// What one reward says of one attempt. A number converts into one, and so does `None` for no score.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Mark {
    /// The score, or `None` if the reward has none for this attempt.
    pub value: Option<f64>,
    /// Why there is no score, if that counts against `max_failure_rate`.
    pub failure: Option<String>,
    /// Whether the failure is an outage, which says nothing about the attempt.
    #[serde(skip)]
    pub is_outage: bool,
    /// Other things to log.
    pub extras: Map<String, Value>,
}

impl Mark {
    /// The mark of an attempt that the reward failed on, perhaps because of what it says. It counts as a wrong answer.
    pub fn failed(reason: impl Into<String>) -> Self {
        Self { failure: Some(reason.into()), ..Self::default() }
    }

    /// The mark of an attempt that was never looked at, as when a server is down. It is left out of training and means.
    pub fn outage(reason: impl Into<String>) -> Self {
        Self { is_outage: true, ..Self::failed(reason) }
    }
}

impl From<Option<f64>> for Mark {
    fn from(value: Option<f64>) -> Self {
        Self { value, ..Self::default() }
    }
}

impl From<f64> for Mark {
    fn from(value: f64) -> Self {
        Some(value).into()
    }
}

/// One way to score completions.
pub trait RewardFunction: Any + Send + Sync {
    /// One mark for each of the attempts at one prompt, in order. An error makes the run save and stop.
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>>;

    /// Gets ready, before any model loads. It is called with the first row that it is to score of each data set.
    fn start(&self, _example: &Example) -> Result<()> {
        Ok(())
    }

    /// As [`start`](Self::start), for a reward that needs to see all the rows that it is to score of the data set.
    ///
    /// The rows are read one at a time, since they may not fit in memory together.
    fn start_on_rows(&self, rows: &mut dyn Iterator<Item = Result<Example>>) -> Result<()> {
        rows.next().map_or(Ok(()), |first| self.start(&first?))
    }

    /// Its name in the metrics where the config gives no `label`, if it has a better one than it is registered under.
    fn default_label(&self) -> Option<String> {
        None
    }

    /// Is shown each reward that the config lists before it, so that it can share what is costly with one of its type.
    fn share_with(&mut self, _earlier: &dyn Any) {}

    /// Whether every row must have an answer.
    fn needs_answer(&self) -> bool {
        false
    }

    /// Refuses, before the run starts, a row that could never be scored. The caller adds the row's place to the error.
    fn check(&self, _example: &Example) -> Result<()> {
        Ok(())
    }

    /// How many threads should call [`score`](Self::score) at once. More may, for another reward's sake.
    fn concurrency(&self) -> usize {
        1
    }

    /// Once it has started, a checksum of code that a resumed run must find unchanged.
    fn checksum(&self) -> Option<String> {
        None
    }
}
