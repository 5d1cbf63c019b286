//! As much of a run's past as its health is judged by: its first steps, its latest, and its best evaluation.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use tidepool_api::world::Metrics;

use crate::reporting::metric_keys::{
    CUT_OFF, ENTROPY, GRAD_NORM, HELD_OUT_REWARD, KL_LOSS, KL_PENALTY, LENGTH, LOSS, REWARD, WITHOUT_SIGNAL,
};

/// The metrics that the history keeps.
const KEYS: [&str; 8] = [REWARD, LOSS, CUT_OFF, WITHOUT_SIGNAL, ENTROPY, LENGTH, KL_LOSS, KL_PENALTY];

/// How many steps are averaged, since one batch says little.
pub(super) const WINDOW: usize = 5;

/// One step's values of [`KEYS`].
type Figures = BTreeMap<String, f64>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct History {
    /// The last step that was added. A resumed run begins with that step again.
    last_step: u64,
    /// How many steps have been added.
    pub steps: usize,
    first: Vec<Figures>,
    latest: VecDeque<Figures>,
    pub has_gradient: bool,
    pub training_rewards: Option<RewardRange>,
    /// The standard error of the last evaluation's mean reward.
    held_out_error: f64,
    pub best_evaluation: Option<Evaluation>,
    pub last_evaluation: Option<Evaluation>,
}

/// The rewards of all training completions.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct RewardRange {
    pub lowest: f64,
    pub highest: f64,
    pub count: usize,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Evaluation {
    pub step: u64,
    pub held_out_reward: f64,
    pub standard_error: f64,
    /// The training reward up to it. An evaluation before training gets that of the first step.
    pub training_reward: Option<f64>,
}

impl History {
    pub fn starting_after(last_step: u64) -> Self {
        Self { last_step, ..Self::default() }
    }

    pub fn add_training_rewards(&mut self, rewards: &[f64]) {
        for &reward in rewards {
            let range = self.training_rewards.get_or_insert(RewardRange { lowest: reward, highest: reward, count: 0 });
            range.lowest = range.lowest.min(reward);
            range.highest = range.highest.max(reward);
            range.count += 1;
        }
    }

    /// Notes the spread of an evaluation. A prompt's completions are not independent, so each group counts once.
    pub fn add_held_out_rewards(&mut self, groups: &[Vec<f64>]) {
        let rewards = Vec::from_iter(groups.iter().filter_map(|group| mean(group.iter().copied())));
        let Some(mean_reward) = mean(rewards.iter().copied()) else { return };
        let variance = mean(rewards.iter().map(|reward| (reward - mean_reward).powi(2))).unwrap_or_default();
        self.held_out_error = (variance / rewards.len() as f64).sqrt();
    }

    pub fn add_step(&mut self, step: u64, metrics: &Metrics) {
        // Steps are missing if the checkpoint has no history. Nothing says that they had no gradient.
        self.has_gradient |= step > self.last_step + 1;
        if step > self.last_step {
            self.add_training_step(metrics);
            self.last_step = step;
        }
        let training_reward = self.latest_mean(REWARD, WINDOW);
        if let Some(best) = &mut self.best_evaluation {
            best.training_reward = best.training_reward.or(training_reward);
        }
        if let Some(held_out_reward) = metrics.get(HELD_OUT_REWARD).filter(|reward| reward.is_finite()) {
            let evaluation = Evaluation { step, held_out_reward, standard_error: self.held_out_error, training_reward };
            self.last_evaluation = Some(evaluation);
            if self.best_evaluation.is_none_or(|best| held_out_reward > best.held_out_reward) {
                self.best_evaluation = Some(evaluation);
            }
        }
    }

    fn add_training_step(&mut self, metrics: &Metrics) {
        let figure = |key: &str| Some((key.to_owned(), metrics.get(key).filter(|value| value.is_finite())?));
        let figures = Figures::from_iter(KEYS.into_iter().filter_map(figure));
        if self.first.len() < WINDOW {
            self.first.push(figures.clone());
        }
        if self.latest.len() == WINDOW {
            self.latest.pop_front();
        }
        self.latest.push_back(figures);
        self.steps += 1;
        self.has_gradient |= metrics.get(GRAD_NORM).is_some_and(|norm| norm > 0.0 && norm.is_finite());
    }

    /// The mean of `key` over the first `steps` steps, at most [`WINDOW`].
    pub fn first_mean(&self, key: &str, steps: usize) -> Option<f64> {
        mean(self.first.iter().take(steps).filter_map(|figures| figures.get(key).copied()))
    }

    /// The mean of `key` over the latest `steps` steps, at most [`WINDOW`].
    pub fn latest_mean(&self, key: &str, steps: usize) -> Option<f64> {
        mean(self.latest.iter().rev().take(steps).filter_map(|figures| figures.get(key).copied()))
    }

    /// The means of `key` at the start of the run and now.
    /// Each covers a quarter of the run, from 1 to [`WINDOW`] steps.
    pub fn before_and_after(&self, key: &str) -> Option<[f64; 2]> {
        let steps = (self.steps / 4).clamp(1, WINDOW);
        (self.steps >= 2).then_some([self.first_mean(key, steps)?, self.latest_mean(key, steps)?])
    }
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let values = Vec::from_iter(values);
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}
