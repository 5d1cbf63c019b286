//! Which rewards say whether a held-out completion is right.

use tidepool_api::data::{Example, Score};

use super::settings::RewardPlugin;

/// The built-in rewards that never see the right answer.
const ABOUT_FORM: [&str; 2] = ["regex", "length"];

/// Tells right completions from wrong ones, in one evaluation.
pub(super) struct Accuracy<'a> {
    plugin: &'a RewardPlugin,
    names: &'a [&'a str],
    /// Whether there is an environment or an agent, and it has given any reward.
    environment_scores: bool,
}

impl<'a> Accuracy<'a> {
    /// For an evaluation that gave `scores`, whose parts have `names`.
    pub fn new(plugin: &'a RewardPlugin, names: &'a [&'a str], mut scores: impl Iterator<Item = &'a Score>) -> Self {
        let environment = names.iter().position(|&name| Some(name) == plugin.episode_part);
        let environment_scores = environment.is_some_and(|index| scores.any(|score| part(score, index).is_some()));
        Self { plugin, names, environment_scores }
    }

    /// The share of the completions of `example`, which have `scores`, that are right. `None` if no reward says.
    pub fn share_right<'s>(&self, example: &Example, scores: impl Iterator<Item = &'s Score>) -> Option<f64> {
        let deciding = self.deciding_parts(example);
        // An outage says nothing of the completion, so it counts neither way.
        let was_scored = |score: &&Score| !score.outages.iter().any(|(index, _)| deciding.contains(index));
        let outcomes = Vec::from_iter(scores.filter(was_scored).map(|score| self.is_right(score, &deciding)));
        let right = outcomes.iter().filter(|&&is_right| is_right).count();
        (!deciding.is_empty() && !outcomes.is_empty()).then(|| right as f64 / outcomes.len() as f64)
    }

    /// A completion is right if none of the `deciding` parts failed, some scored it, and all that did pass it.
    fn is_right(&self, score: &Score, deciding: &[usize]) -> bool {
        let has_failed = score.failures.iter().any(|(index, _)| deciding.contains(index));
        let values = Vec::from_iter(deciding.iter().filter_map(|&index| part(score, index)));
        !has_failed && !values.is_empty() && values.iter().all(|&value| value >= self.plugin.pass_threshold)
    }

    /// The parts that the config names, or else the only one that scores `example`, if that can know the answer.
    fn deciding_parts(&self, example: &Example) -> Vec<usize> {
        let RewardPlugin { rewards, accuracy_of, episode_part, .. } = self.plugin;
        let function = |index: usize| (index < rewards.names().len()).then(|| rewards.settings(index));
        let applying =
            (0..self.names.len()).filter(|&index| function(index).is_none() || rewards.applies(index, example));
        if !accuracy_of.is_empty() {
            return applying.filter(|&index| accuracy_of.iter().any(|name| name == self.names[index])).collect();
        }
        // A penalty says nothing of what is right.
        let is_candidate = |&index: &usize| match function(index) {
            Some(reward) => reward.weight >= 0.0,
            None => Some(self.names[index]) != *episode_part || self.environment_scores,
        };
        let can_know_answer = |index: usize| match function(index) {
            Some(reward) => !ABOUT_FORM.contains(&reward.name.as_str()),
            None => Some(self.names[index]) == *episode_part,
        };
        match Vec::from_iter(applying.filter(is_candidate))[..] {
            [only] if can_know_answer(only) => vec![only],
            _ => Vec::new(),
        }
    }
}

fn part(score: &Score, index: usize) -> Option<f64> {
    score.parts.get(index).copied().flatten()
}
