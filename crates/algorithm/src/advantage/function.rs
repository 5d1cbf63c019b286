//! The trait behind an advantage function, and what the built-in ones share.

use anyhow::Result;
use tidepool_config::{RandomKey, Registry};
use tidepool_world::Metrics;

use crate::statistics::group_by;
use crate::{Needs, Sample};

/// Gives a step's samples their advantages. It runs once for each batch, on the host, after any KL penalty.
pub trait AdvantageFn: Send + Sync {
    /// The columns and rewards that the function reads.
    fn needs(&self) -> Needs;

    /// Sets each sample's `advantages`, and its `returns` if it needs values. It may also drop, copy and reorder
    /// samples, and take tokens out of their masks. There is at least one sample.
    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()>;

    /// A checksum of code that a resumed run must find unchanged.
    fn checksum(&self) -> Option<String> {
        None
    }
}

/// What an advantage function has beside the samples.
#[non_exhaustive]
pub struct AdvantageContext<'a> {
    /// The root of its random draws in this step.
    pub key: RandomKey,
    /// The step's metrics.
    pub metrics: &'a mut Metrics,
}

impl<'a> AdvantageContext<'a> {
    /// A context that logs to `metrics`.
    pub fn new(key: RandomKey, metrics: &'a mut Metrics) -> Self {
        Self { key, metrics }
    }

    pub(super) fn summarise_group(&mut self, name: &str, value: f64) {
        self.metrics.summarise(&format!("group_advantages/{name}"), value);
    }
}

pub(super) type Advantages = Registry<Option<Box<dyn AdvantageFn>>>;

pub(super) fn built(function: impl AdvantageFn + 'static) -> Result<Option<Box<dyn AdvantageFn>>> {
    Ok(Some(Box::new(function)))
}

pub(super) fn take_groups(samples: &mut Vec<Sample>) -> Vec<Vec<Sample>> {
    group_by(std::mem::take(samples), |sample| sample.group)
}

pub(super) fn rewards_of(samples: &[Sample]) -> Vec<f64> {
    samples.iter().map(Sample::total_reward).collect()
}
