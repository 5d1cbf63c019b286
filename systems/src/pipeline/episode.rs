//! The turns of a completion that is an episode, and the samples that it makes.

use std::ops::Range;
use std::sync::Arc;

use bevy_ecs::prelude::Component;
use serde::{Deserialize, Serialize};
use tidepool_algorithm::Sample;
use tidepool_data::EpisodeRecord;

/// For each completion, its episode. Only a run with an environment has these.
#[derive(Component, Debug, Clone)]
pub struct Episodes(pub Arc<[Vec<Episode>]>);

/// How a completion came about. Its ids are the turns with the answers between them, whose log-probabilities are 0.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Episode {
    /// The ids that it started from, with any opening.
    pub prompt: Vec<u32>,
    /// The policy's turns.
    pub turns: Vec<Turn>,
    /// What rewards see of it.
    pub record: EpisodeRecord,
    /// How many tool calls it made.
    pub tool_calls: usize,
    /// How many of those went wrong.
    pub failed_calls: usize,
    /// Why it broke off, if it did. It then scores as the worst of its round, unless that was an outage.
    pub failure: Option<String>,
    /// Whether it broke off through no doing of the policy's, which leaves it unscored.
    pub is_outage: bool,
}

/// One turn of the policy's.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turn {
    /// Where it is among the completion's ids.
    pub tokens: Range<usize>,
    /// What the environment gave for it.
    pub reward: Option<f64>,
    /// Equal for turns that start in the same state.
    pub state: String,
}

impl Episode {
    /// The sum of its turns' rewards, if any has one.
    pub fn reward(&self) -> Option<f64> {
        self.turns.iter().filter_map(|turn| turn.reward).reduce(|a, b| a + b)
    }

    /// Those of the completion's `ids` that were sampled.
    pub fn sampled(&self, ids: &[u32]) -> impl Iterator<Item = u32> {
        self.turns.iter().flat_map(|turn| &ids[turn.tokens.clone()]).copied()
    }

    /// True on those, among `length` ids.
    pub fn mask(&self, length: usize) -> Vec<bool> {
        let mut mask = vec![false; length];
        self.turns.iter().for_each(|turn| mask[turn.tokens.clone()].fill(true));
        mask
    }

    /// Makes of the `whole` completion one sample in which only the turns carry loss, or one sample for each turn.
    pub(crate) fn samples(&self, mut whole: Sample, by_turn: bool) -> Vec<Sample> {
        (whole.prompt, whole.mask) = (self.prompt.clone(), self.mask(whole.response.len()));
        if !by_turn {
            return vec![whole];
        }
        let beyond_turns = whole.reward - self.reward().unwrap_or(0.0);
        let of_turn = |(index, Turn { tokens, reward, state }): (usize, &Turn)| {
            let mut sample = Sample::new(
                [&whole.prompt, &whole.response[..tokens.start]].concat(),
                whole.response[tokens.clone()].into(),
            );
            (sample.run, sample.turn, sample.reward, sample.is_truncated) =
                (whole.run, index, whole.reward, whole.is_truncated);
            sample.step_reward =
                Some(reward.unwrap_or(0.0) + if index + 1 == self.turns.len() { beyond_turns } else { 0.0 });
            (sample.state_hash, sample.sampled_logprobs) =
                (Some(state.clone()), whole.sampled_logprobs[tokens.clone()].into());
            sample
        };
        self.turns.iter().enumerate().map(of_turn).collect()
    }
}
