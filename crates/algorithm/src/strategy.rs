//! What a step takes from the experience buffer.

use std::collections::VecDeque;
use std::sync::Arc;

use tidepool_config::{NoArgs, Registry};

use crate::Group;
use crate::arguments::{arguments, require};

/// Arranges the buffer for a step, which then takes groups from its front. The buffer is saved in checkpoints.
pub trait SampleStrategy: Send + Sync {
    /// Drops or reorders groups, oldest first.
    /// If too few are left for `step`, more are generated and it is called again.
    fn arrange(&self, _buffer: &mut VecDeque<Arc<Group>>, _step: u64) {}

    /// How many demonstrations from `data.expert` join a batch of `rollouts`. None if it never mixes any in.
    fn expert_rows(&self, _rollouts: usize) -> Option<usize> {
        None
    }
}

struct InOrder;

impl SampleStrategy for InOrder {}

arguments! {
    struct StalenessControl {
        max_staleness: Option<u64> = None,
    }
}

impl SampleStrategy for StalenessControl {
    fn arrange(&self, buffer: &mut VecDeque<Arc<Group>>, step: u64) {
        let oldest = self.max_staleness.map_or(0, |most| step.saturating_sub(1).saturating_sub(most));
        buffer.retain(|group| group.model_version >= oldest);
    }
}

arguments! {
    struct Mix {
        expert_data_ratio: f64 = 0.5,
    }
}

impl SampleStrategy for Mix {
    fn expert_rows(&self, rollouts: usize) -> Option<usize> {
        // The margin keeps a whole number from being rounded up past itself.
        Some((rollouts as f64 * self.expert_data_ratio / (1.0 - self.expert_data_ratio) - 1e-9).ceil() as usize)
    }
}

pub(crate) fn sample_strategies() -> Registry<Box<dyn SampleStrategy>> {
    let mut registry = Registry::<Box<dyn SampleStrategy>>::new("sample strategy");
    registry.register("default", |NoArgs| Ok(Box::new(InOrder)));
    registry.alias("warmup", "default", "()");
    registry.register("staleness_control", |control: StalenessControl| Ok(Box::new(control)));
    registry.register("mix", |mix: Mix| {
        let ratio = mix.expert_data_ratio;
        require("expert_data_ratio", ratio, ratio > 0.0 && ratio <= 0.99, "above 0 and at most 0.99")?;
        Ok(Box::new(mix))
    });
    registry
}
