//! From rewards and scores to advantages.

mod clipping;
mod distillation;
mod episode;
mod group;
mod token;

use anyhow::Result;
pub use group::baseline_of;
use tidepool_config::{NoArgs, RandomKey, Registry};
use tidepool_world::Metrics;

use crate::statistics::group_by;
use crate::{Needs, Sample};

/// Gives a step's samples their advantages. It runs once for each batch, on the host, after any KL penalty.
pub trait AdvantageFn: Send + Sync {
    /// What it reads.
    fn needs(&self) -> Needs;

    /// Sets each sample's `advantages`, and its `returns` if it needs values. It may also drop, copy and reorder
    /// samples, and take tokens out of their masks. There is at least one sample.
    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()>;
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

    fn summarise_group(&mut self, name: &str, value: f64) {
        self.metrics.summarise(&format!("group_advantages/{name}"), value);
    }
}

type Advantages = Registry<Option<Box<dyn AdvantageFn>>>;

pub(crate) fn advantage_fns() -> Advantages {
    let mut registry = Registry::new("advantage");
    registry.register("none", |NoArgs| Ok(None));
    group::register(&mut registry);
    episode::register(&mut registry);
    token::register(&mut registry);
    distillation::register(&mut registry);
    clipping::register(&mut registry);
    registry
}

fn built(function: impl AdvantageFn + 'static) -> Result<Option<Box<dyn AdvantageFn>>> {
    Ok(Some(Box::new(function)))
}

fn take_groups(samples: &mut Vec<Sample>) -> Vec<Vec<Sample>> {
    group_by(std::mem::take(samples), |sample| sample.group)
}

fn rewards_of(samples: &[Sample]) -> Vec<f64> {
    samples.iter().map(Sample::total_reward).collect()
}
