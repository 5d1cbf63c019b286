//! One sequence to learn from, and what the parts of an algorithm can ask to know about it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tidepool_image::PlacedImages;

use crate::branches::Branch;
use crate::routes::Routes;
use crate::saved_group::SavedGroup;

/// Something that a part depends on. Only what some part needs is loaded or computed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Need {
    /// Each completion's reward.
    Rewards,
    /// Several completions of each prompt to compare.
    Groups,
    /// The reward of a greedy completion of each prompt.
    GreedyBaselines,
    /// Each token's advantage.
    Advantages,
    /// The sampler's log-probabilities.
    SampledLogprobs,
    /// The policy's log-probabilities, before the step's first update.
    OldLogprobs,
    /// The reference model's log-probabilities.
    ReferenceLogprobs,
    /// The teacher's log-probabilities.
    TeacherLogprobs,
    /// The critic's values.
    Values,
    /// The policy's entropies.
    Entropies,
    /// The sum of the policy's squared probabilities.
    SumPiSquared,
    /// The sum over the vocabulary of `p² (entropy + ln p)`.
    Necs,
    /// Demonstrations among the rows.
    ExpertRows,
    /// Rows in pairs of chosen and rejected.
    Pairs,
    /// Each turn of an episode as a sample of its own. Otherwise an episode is one sample.
    Turns,
}

/// All that something depends on.
pub type Needs = BTreeSet<Need>;

/// Neighbouring tokens of a completion that one version of the weights has sampled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionSpan {
    /// How many tokens there are.
    pub tokens: usize,
    /// How many updates the weights had had.
    pub weight_version: u64,
    /// How many steps they had been trained for.
    pub trained_steps: u64,
}

/// A prompt and a response. Per-token columns are as long as the response, or empty if nothing needs them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Sample {
    /// The prompt's ids, at least one.
    pub prompt: Vec<u32>,
    /// The response's ids, at least one.
    pub response: Vec<u32>,
    /// False on the response's tokens that carry no loss, such as a user's or a tool's.
    pub mask: Vec<bool>,
    /// Its group in the batch.
    pub group: usize,
    /// Its episode in that group.
    pub run: usize,
    /// Its place in that episode.
    pub turn: usize,
    /// Its reward, after scaling and shaping.
    pub reward: f64,
    /// The reward of this turn alone, if the episode has those.
    pub step_reward: Option<f64>,
    /// Equal for turns that start in the same state of the environment.
    pub state_hash: Option<String>,
    /// For [`Need::GreedyBaselines`].
    pub greedy_reward: f64,
    /// Whether it was cut off.
    pub is_truncated: bool,
    /// Whether it is a demonstration among rollouts. This has nothing to do with a mixture of experts.
    pub is_expert: bool,
    /// The sampler's log-probabilities. Empty if it was not sampled.
    pub sampled_logprobs: Vec<f64>,
    /// Which weights sampled each part of the response, in order. Only partial rollouts fill it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<VersionSpan>,
    /// The experts that the sampler chose, if the policy has any and they are to be replayed.
    ///
    /// A batch drops them if the sample's ids are no longer those that were routed.
    #[serde(skip_serializing_if = "Routes::is_empty")]
    pub routes: Routes,
    /// The images among its ids. Positions count from the start of the prompt, on into the response.
    #[serde(skip_serializing_if = "PlacedImages::is_empty")]
    pub images: PlacedImages,
    /// The temperature at which it was sampled, if that is not the run's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// The further sequences of its episode, whose tokens follow its own in `response` and in every column.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) branches: Vec<Branch>,
    /// Whether it has been split from the sample before it.
    #[serde(skip)]
    pub(crate) is_branch: bool,
    /// For [`Need::OldLogprobs`].
    #[serde(skip)]
    pub old_logprobs: Vec<f64>,
    /// For [`Need::ReferenceLogprobs`].
    #[serde(skip)]
    pub reference_logprobs: Vec<f64>,
    /// For [`Need::TeacherLogprobs`].
    #[serde(skip)]
    pub teacher_logprobs: Vec<f64>,
    /// For [`Need::Values`]. Each is the value of the state before its token.
    #[serde(skip)]
    pub values: Vec<f64>,
    /// For [`Need::Entropies`].
    #[serde(skip)]
    pub entropies: Vec<f64>,
    /// For [`Need::SumPiSquared`].
    #[serde(skip)]
    pub sum_pi_squared: Vec<f64>,
    /// For [`Need::Necs`].
    #[serde(skip)]
    pub necs: Vec<f64>,
    /// The reward on the last trained token, less any KL penalty on each.
    #[serde(skip)]
    pub token_rewards: Vec<f64>,
    /// What an advantage function gives.
    #[serde(skip)]
    pub advantages: Vec<f64>,
    /// The critic's targets, from a function that needs values.
    #[serde(skip)]
    pub returns: Vec<f64>,
    /// Where its tokens start in the batch's columns. An advantage function may copy a sample, but not make one.
    #[serde(skip)]
    #[doc(hidden)]
    pub offset: usize,
}

impl Sample {
    /// A sample whose whole response carries loss.
    pub fn new(prompt: Vec<u32>, response: Vec<u32>) -> Self {
        Self { prompt, mask: vec![true; response.len()], response, ..Self::default() }
    }

    /// How many tokens carry loss.
    pub fn num_trained(&self) -> usize {
        self.mask.iter().filter(|&&is_trained| is_trained).count()
    }

    /// The main memory that it takes, apart from its routes and its images, which its copies share.
    pub fn bytes(&self) -> usize {
        let columns = [
            &self.sampled_logprobs,
            &self.old_logprobs,
            &self.reference_logprobs,
            &self.teacher_logprobs,
            &self.values,
            &self.entropies,
            &self.sum_pi_squared,
            &self.necs,
            &self.token_rewards,
            &self.advantages,
            &self.returns,
        ];
        let column_bytes: usize = columns.iter().map(|column| size_of_val(column.as_slice())).sum();
        let id_bytes = (self.prompt.len() + self.response.len()) * size_of::<u32>();
        size_of::<Self>() + id_bytes + self.mask.len() + column_bytes
    }

    /// The values of `column` at the tokens that carry loss.
    pub fn trained<'a>(&'a self, column: &'a [f64]) -> impl Iterator<Item = f64> + Clone + 'a {
        column.iter().zip(&self.mask).filter_map(|(&value, &is_trained)| is_trained.then_some(value))
    }

    /// The sum of its token rewards.
    pub fn total_reward(&self) -> f64 {
        self.token_rewards.iter().sum()
    }

    /// Gives every trained token the advantage and the return `score`.
    pub fn set_score(&mut self, score: f64) {
        self.set_advantages(vec![score; self.mask.len()]);
    }

    /// Sets both its advantages and its returns to `advantages`. Tokens that carry no loss get 0.
    pub fn set_advantages(&mut self, advantages: impl IntoIterator<Item = f64>) {
        self.advantages = advantages
            .into_iter()
            .zip(&self.mask)
            .map(|(one, &is_trained)| if is_trained { one } else { 0.0 })
            .collect();
        self.returns = self.advantages.clone();
    }

    /// Starts its token rewards from its reward.
    pub fn place_reward(&mut self) {
        let last = self.mask.iter().rposition(|&is_trained| is_trained).unwrap_or(self.mask.len().saturating_sub(1));
        self.token_rewards = (0..self.mask.len()).map(|at| if at == last { self.reward } else { 0.0 }).collect();
    }

    /// The column that a model's pass fills for `need`, if there is one.
    pub fn scored_column(&mut self, need: Need) -> Option<&mut Vec<f64>> {
        Some(match need {
            Need::OldLogprobs => &mut self.old_logprobs,
            Need::ReferenceLogprobs => &mut self.reference_logprobs,
            Need::TeacherLogprobs => &mut self.teacher_logprobs,
            Need::Values => &mut self.values,
            Need::Entropies => &mut self.entropies,
            Need::SumPiSquared => &mut self.sum_pi_squared,
            Need::Necs => &mut self.necs,
            _ => return None,
        })
    }
}

/// The samples of one prompt, as the experience buffer holds them.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(into = "SavedGroup", try_from = "SavedGroup")]
#[non_exhaustive]
pub struct Group {
    /// The samples of the group's one prompt.
    pub samples: Vec<Sample>,
    /// How many steps had been trained when their first tokens were generated.
    pub model_version: u64,
}

impl Group {
    /// A group that was generated after `model_version` steps.
    pub fn new(samples: Vec<Sample>, model_version: u64) -> Self {
        Self { samples, model_version }
    }
}
