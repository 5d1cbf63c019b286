//! The built parts of a run's algorithm, and what they need.

use std::sync::Arc;

use tidepool_config::OldLogprobs;

use crate::{
    AdvantageFn, Exclusions, GroupFilter, KlFn, Loss, Need, Needs, Sample, SampleStrategy, Schema, Shaping, ValueLoss,
};

/// What a run optimises.
#[derive(Clone)]
#[non_exhaustive]
pub struct Objective {
    /// What its training data is.
    pub schema: Schema,
    /// The completions of each prompt.
    pub group_size: usize,
    pub(crate) scaling: Option<Arc<Shaping>>,
    pub(crate) shaping: Option<Arc<Shaping>>,
    /// What enters the buffer.
    pub filter: GroupFilter,
    /// What leaves it.
    pub strategy: Arc<dyn SampleStrategy>,
    /// The penalty on token rewards.
    pub kl_penalty: Option<Arc<dyn KlFn>>,
    /// From rewards to advantages.
    pub advantage: Option<Arc<dyn AdvantageFn>>,
    /// The samples that are left out once they have advantages.
    pub exclusions: Exclusions,
    /// What the policy minimises.
    pub loss: Arc<Loss>,
    /// What the critic minimises, if there is one.
    pub value_loss: Option<ValueLoss>,
    /// Where the old log-probabilities come from.
    pub old_logprobs: OldLogprobs,
}

impl Objective {
    /// What the penalty, the advantage and the exclusions read. It is scored before the batch is split.
    pub fn advantage_needs(&self) -> Needs {
        let mut needs: Needs = self.advantage.iter().flat_map(|advantage| advantage.needs()).collect();
        needs.extend(self.kl_penalty.iter().flat_map(|kl| kl.needs().into_iter().chain([Need::OldLogprobs])));
        needs.extend(self.exclusions.mismatch_above.iter().flat_map(|_| [Need::OldLogprobs, Need::SampledLogprobs]));
        needs
    }

    /// Whether any part has `need`.
    pub fn needs(&self, need: Need) -> bool {
        let by_filter = self.filter != GroupFilter::All && [Need::Rewards, Need::Groups].contains(&need);
        by_filter || self.advantage_needs().contains(&need) || self.loss.needs().contains(&need)
    }

    /// Scales and shapes the reward of `sample`. Returns it as it was in between.
    pub fn shape(&self, sample: &mut Sample) -> f64 {
        let [scaled, _] = [&self.scaling, &self.shaping].map(|change| {
            sample.reward = change.as_ref().map_or(sample.reward, |change| change(sample));
            sample.reward
        });
        scaled
    }

    pub(crate) fn changes_rewards(&self) -> bool {
        self.scaling.is_some() || self.shaping.is_some()
    }
}
