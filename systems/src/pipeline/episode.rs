//! The turns of a completion that is an episode, and the samples that it makes.

use std::ops::Range;
use std::sync::Arc;

use bevy_ecs::prelude::Component;
use serde::{Deserialize, Serialize};
use tidepool_api::algorithm::Sample;
use tidepool_api::data::EpisodeRecord;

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
    /// What rewards see of the episode.
    pub record: EpisodeRecord,
    /// How many tool calls it made.
    pub tool_calls: usize,
    /// How many of its tool calls went wrong.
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
    /// The reward that the environment gave for the turn.
    pub reward: Option<f64>,
    /// Equal for turns that start in the same state.
    pub state: String,
}

impl Episode {
    /// The sum of its turns' rewards, if any has one.
    pub fn reward(&self) -> Option<f64> {
        self.turns.iter().filter_map(|turn| turn.reward).reduce(|a, b| a + b)
    }

    /// The completion's `ids` that the policy sampled, without the environment's answers.
    pub fn sampled(&self, ids: &[u32]) -> impl Iterator<Item = u32> {
        self.turns.iter().flat_map(|turn| &ids[turn.tokens.clone()]).copied()
    }

    /// A mask of `length` ids that is true on the sampled ones.
    pub fn mask(&self, length: usize) -> Vec<bool> {
        let mut mask = vec![false; length];
        self.turns.iter().for_each(|turn| mask[turn.tokens.clone()].fill(true));
        mask
    }

    /// Makes of the `whole` completion one sample in which only the turns carry loss, or one sample for each turn.
    pub(crate) fn samples(&self, mut whole: Sample, by_turn: bool) -> Vec<Sample> {
        whole.prompt = self.prompt.clone();
        whole.mask = self.mask(whole.response.len());
        if !by_turn {
            return vec![whole];
        }
        let beyond_turns = whole.reward - self.reward().unwrap_or(0.0);
        let of_turn = |(index, Turn { tokens, reward, state }): (usize, &Turn)| {
            let mut sample = Sample::new(
                [&whole.prompt, &whole.response[..tokens.start]].concat(),
                whole.response[tokens.clone()].into(),
            );
            sample.run = whole.run;
            sample.turn = index;
            sample.reward = whole.reward;
            sample.is_truncated = whole.is_truncated;
            sample.step_reward =
                Some(reward.unwrap_or(0.0) + if index + 1 == self.turns.len() { beyond_turns } else { 0.0 });
            sample.state_hash = Some(state.clone());
            sample.sampled_logprobs = whole.sampled_logprobs[tokens.clone()].into();
            sample.routes = whole.routes.clone();
            sample
        };
        self.turns.iter().enumerate().map(of_turn).collect()
    }
}
