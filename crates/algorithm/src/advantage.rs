//! From a group's rewards to its completions' advantages.

use serde::{Deserialize, Serialize};
use tidepool_config::Registry;

use crate::loss::require_positive;

/// Scores the completions of one prompt against each other.
pub trait AdvantageFn: Send + Sync {
    /// One advantage for each reward.
    fn advantages(&self, rewards: &[f64]) -> Vec<f64>;
}

/// The built-in advantage functions.
pub fn advantage_fns() -> Registry<Box<dyn AdvantageFn>> {
    let mut registry = Registry::<Box<dyn AdvantageFn>>::new("advantage");
    registry.register("grpo", |grpo: Grpo| {
        require_positive("epsilon", grpo.epsilon)?;
        Ok(Box::new(grpo))
    });
    registry
}

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Grpo {
    epsilon: f64,
}

impl Default for Grpo {
    fn default() -> Self {
        Self { epsilon: 1e-6 }
    }
}

impl AdvantageFn for Grpo {
    fn advantages(&self, rewards: &[f64]) -> Vec<f64> {
        let count = rewards.len() as f64;
        let (mean, deviation) = match rewards {
            // With nothing to compare it with, a reward is its own signal.
            [] | [_] => (0.0, 1.0),
            [first, ..] => {
                // Summing differences makes the mean of equal rewards exact, so rounding never becomes a signal.
                let mean = first + rewards.iter().map(|reward| reward - first).sum::<f64>() / count;
                (mean, (rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt())
            }
        };
        rewards.iter().map(|reward| (reward - mean) / (deviation + self.epsilon)).collect()
    }
}
