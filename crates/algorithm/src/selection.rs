//! Which rollouts are learned from: whole groups before the buffer, and single samples after their advantages.

use tidepool_config::{NoArgs, Registry};

use crate::arguments::{arguments, finite, require};
use crate::statistics::mean;
use crate::{Sample, is_uniform};

/// What enters the experience buffer.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum GroupFilter {
    /// Every group, with all its samples.
    All,
    /// Groups whose rewards differ. Generation goes on until a step has enough of them.
    DynamicSampling {
        /// A round has this many times `rollout.prompts_per_step`.
        batch_multiplier: f64,
        /// The most rounds in a step.
        max_gen_batches: usize,
    },
    /// The best of each group.
    BestOfGroup {
        /// How many of a group's samples are kept.
        keep: usize,
        /// The lowest reward that is kept.
        min_reward: Option<f64>,
        /// Whether a group whose rewards are all equal, and which so has no best, is dropped.
        skip_uniform: bool,
    },
}

impl GroupFilter {
    /// Removes samples from `group`. `unshaped` are their rewards before shaping, which a length penalty cannot blur.
    pub fn apply(&self, group: &mut Vec<Sample>, unshaped: &[f64]) {
        match *self {
            Self::DynamicSampling { .. } | Self::BestOfGroup { skip_uniform: true, .. } if is_uniform(unshaped) => {
                group.clear()
            }
            Self::BestOfGroup { keep, min_reward, .. } => {
                group.retain(|sample| min_reward.is_none_or(|least| sample.reward >= least));
                group.sort_by(|a, b| b.reward.total_cmp(&a.reward));
                group.truncate(keep);
            }
            _ => {}
        }
    }
}

arguments! {
    struct DynamicSampling {
        batch_multiplier: f64 = 1.0,
        max_gen_batches: usize = 10,
    }
}

arguments! {
    struct BestOfGroup {
        keep: usize = 1,
        min_reward: Option<f64> = None,
        skip_uniform: bool = true,
    }
}

pub(crate) fn group_filters() -> Registry<GroupFilter> {
    let mut registry = Registry::new("group filter");
    registry.register("none", |NoArgs| Ok(GroupFilter::All));
    registry.register("dynamic_sampling", |DynamicSampling { batch_multiplier, max_gen_batches }| {
        require("batch_multiplier", batch_multiplier, (1.0..=64.0).contains(&batch_multiplier), "from 1 to 64")?;
        require("max_gen_batches", max_gen_batches as f64, max_gen_batches > 0, "at least 1")?;
        Ok(GroupFilter::DynamicSampling { batch_multiplier, max_gen_batches })
    });
    registry.register("best_of_group", |BestOfGroup { keep, min_reward, skip_uniform }| {
        require("keep", keep as f64, keep > 0, "at least 1")?;
        finite("min_reward", min_reward.unwrap_or(0.0))?;
        Ok(GroupFilter::BestOfGroup { keep, min_reward, skip_uniform })
    });
    registry
}

/// Samples that count in their group's baseline, but in no loss or denominator.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Exclusions {
    pub(crate) truncated: bool,
    pub(crate) mismatch_above: Option<f64>,
}

impl Exclusions {
    /// Whether `sample` is one.
    pub fn excludes(&self, sample: &Sample) -> bool {
        let mismatch = || {
            let factors = Vec::from_iter(
                sample.sampled_logprobs.iter().zip(&sample.old_logprobs).map(|(a, b)| (a - b).abs().exp()),
            );
            mean(&Vec::from_iter(sample.trained(&factors)))
        };
        (self.truncated && sample.is_truncated)
            || self.mismatch_above.is_some_and(|most| !(..=most).contains(&mismatch()))
    }
}
