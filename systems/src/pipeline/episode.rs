//! The turns of a completion that is an episode, and the samples that it makes.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bevy_ecs::prelude::Component;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tidepool_api::algorithm::{Routes, Sample};
use tidepool_api::checkpoint::Checksum;
use tidepool_api::data::EpisodeRecord;
use tidepool_api::generation::{Completion, FinishReason};
use tidepool_api::images::PlacedImages;

/// For each completion, its episode. Only a run with an environment or an agent has these.
#[derive(Component, Debug, Clone)]
pub struct Episodes(pub Arc<[Vec<Episode>]>);

/// How a completion came about. Its ids are the turns with the answers between them, whose log-probabilities are 0.
///
/// An agent's episode may have several [sequences](Self::sequences). The completion is the one with its last call.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Episode {
    /// The ids that the completion started from, with any opening.
    pub prompt: Vec<u32>,
    /// The images in the prompt, and in the answers between the turns.
    pub images: PlacedImages,
    /// The policy's turns in the completion.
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
    /// What an agent has returned as its reward.
    pub(crate) agent_reward: Option<f64>,
    /// All the sequences of an agent's calls.
    pub(crate) sequences: Vec<Sequence>,
    /// The text of the prompt's last message, if an environment's `reset` has changed the row's.
    pub(crate) question: Option<String>,
}

/// Turns of which each was sampled after all the ids of those before it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sequence {
    /// The ids before its first turn.
    pub prompt: Vec<u32>,
    /// Its turns, with what came between them.
    pub completion: Completion,
    /// The images in its prompt, and between its turns.
    pub images: PlacedImages,
    /// Where its turns are.
    pub turns: Vec<Turn>,
    /// The temperature at which they were sampled, if that is not the one of training.
    pub temperature: Option<f64>,
    /// The text of the prompt's last message, if that is not the row's.
    pub question: Option<String>,
    /// The text of its last turn, if an agent has played it.
    pub text: Option<String>,
    /// The messages that follow its prompt.
    pub messages: Vec<Value>,
}

/// One turn of the policy's.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turn {
    /// Its place among all the turns of its episode, from 0.
    pub number: usize,
    /// Where it is among the completion's ids.
    pub tokens: Range<usize>,
    /// The reward that the environment gave for the turn.
    pub reward: Option<f64>,
    /// Equal for turns that start in the same state.
    pub state: String,
}

impl Turn {
    /// Adds what was `sampled` in a turn to the `whole` completion, whose ids reach up to that turn.
    pub(crate) fn append(whole: &mut Completion, sampled: &Completion, number: usize, state: String) -> Self {
        let start = whole.ids.len();
        whole.logprobs.resize(start, 0.0);
        whole.ids.extend(&sampled.ids);
        whole.logprobs.extend(&sampled.logprobs);
        whole.routes.continue_with(&sampled.routes);
        whole.total_entropy += sampled.total_entropy;
        whole.finish_reason = sampled.finish_reason;
        Self { number, tokens: start..whole.ids.len(), reward: None, state }
    }
}

/// The completion of an episode that has had no turn.
pub(crate) fn empty_completion() -> Completion {
    Completion {
        ids: Vec::new(),
        logprobs: Vec::new(),
        total_entropy: 0.0,
        finish_reason: FinishReason::Stop,
        routes: Routes::default(),
    }
}

/// The prompt and its images are part of it, since the same words mean something else in another task.
pub(crate) fn state_hash(prompt: &[u32], images: &PlacedImages, state: &str) -> String {
    let mut checksum = Checksum::default();
    checksum.add(&Vec::from_iter(prompt.iter().flat_map(|id| id.to_le_bytes())));
    for placed in images.iter() {
        checksum.add(placed.image.file_name().as_bytes());
    }
    checksum.add(state.as_bytes());
    checksum.text()
}

impl Episode {
    /// What its agent has returned, or else the sum of its turns' rewards, if any has one.
    pub fn reward(&self) -> Option<f64> {
        self.agent_reward.or(self.turn_rewards())
    }

    /// The completion's `ids` that the policy sampled, without the environment's answers.
    pub fn sampled(&self, ids: &[u32]) -> impl Iterator<Item = u32> {
        self.turns.iter().flat_map(|turn| &ids[turn.tokens.clone()]).copied()
    }

    /// Its sequences, in the order in which they ended. The last is its `completion`.
    pub fn sequences(&self, completion: &Completion) -> Cow<'_, [Sequence]> {
        if !self.sequences.is_empty() {
            return Cow::Borrowed(&self.sequences);
        }
        Cow::Owned(vec![Sequence {
            prompt: self.prompt.clone(),
            completion: completion.clone(),
            images: self.images.clone(),
            turns: self.turns.clone(),
            temperature: None,
            question: self.question.clone(),
            text: None,
            messages: self.record.messages.clone(),
        }])
    }

    /// Its images, and those of each of its sequences.
    pub(crate) fn all_images(&mut self) -> impl Iterator<Item = &mut PlacedImages> {
        self.sequences.iter_mut().map(|sequence| &mut sequence.images).chain([&mut self.images])
    }

    fn turn_rewards(&self) -> Option<f64> {
        self.turns.iter().filter_map(|turn| turn.reward).reduce(|a, b| a + b)
    }

    /// One sample of all its sequences, in which only the turns carry loss. `None` if it has had no turn.
    pub(crate) fn sample(&self, completion: &Completion) -> Option<Sample> {
        let sequences = self.sequences(completion);
        let mut samples = sequences.iter().filter(|sequence| !sequence.turns.is_empty()).map(Sequence::sample);
        let mut whole = samples.next()?;
        samples.for_each(|branch| whole.add_branch(branch));
        Some(whole)
    }

    /// One sample for each turn, in order. The last gets what the episode's `reward` has beyond its turns'.
    pub(crate) fn turn_samples(&self, completion: &Completion, reward: f64) -> Vec<Sample> {
        let sequences = self.sequences(completion);
        let mut samples = Vec::from_iter(sequences.iter().flat_map(Sequence::turn_samples));
        samples.sort_by_key(|sample| sample.turn);
        if let Some(Sample { step_reward: Some(last), .. }) = samples.last_mut() {
            *last += reward - self.turn_rewards().unwrap_or(0.0);
        }
        samples
    }
}

impl Sequence {
    /// True on the completion's ids that were sampled.
    pub fn mask(&self) -> Vec<bool> {
        let mut mask = vec![false; self.completion.ids.len()];
        self.turns.iter().for_each(|turn| mask[turn.tokens.clone()].fill(true));
        mask
    }

    /// How many of the completion's ids were sampled.
    pub fn num_sampled(&self) -> usize {
        self.turns.iter().map(|turn| turn.tokens.len()).sum()
    }

    fn sample(&self) -> Sample {
        let mut sample = self.sample_of(0..self.completion.ids.len());
        sample.mask = self.mask();
        sample
    }

    fn turn_samples(&self) -> impl Iterator<Item = Sample> {
        self.turns.iter().map(|turn| {
            let mut sample = self.sample_of(turn.tokens.clone());
            sample.turn = turn.number;
            sample.step_reward = Some(turn.reward.unwrap_or(0.0));
            sample.state_hash = Some(turn.state.clone());
            sample
        })
    }

    /// The sample whose response is the completion's `tokens`.
    fn sample_of(&self, tokens: Range<usize>) -> Sample {
        let Completion { ids, logprobs, routes, .. } = &self.completion;
        let mut sample = Sample::new([&self.prompt, &ids[..tokens.start]].concat(), ids[tokens.clone()].into());
        sample.sampled_logprobs = logprobs[tokens].iter().map(|&logprob| logprob.into()).collect();
        sample.routes = routes.clone();
        sample.images = self.images.within(sample.prompt.len() + sample.response.len());
        sample.temperature = self.temperature;
        sample
    }
}
