//! The trait behind a policy loss, and what the built-in ones share.

use anyhow::Result;
use tch::Tensor;
use tidepool_config::Registry;

use crate::{AggregationMode, Aggregator, Columns, Need, Needs};

/// A differentiable loss over per-sequence columns.
///
/// It is called once for each micro-batch. Reducing with the [`Aggregator`] makes the result independent of that cut.
pub trait PolicyLossFn: Send + Sync {
    /// The columns that it reads, beside the log-probabilities and the mask.
    fn needs(&self) -> Needs;

    /// This micro-batch's share of the loss.
    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor;

    /// Whether a rollout whose advantages are all 0 has no gradient, so that it need not be run.
    fn ignores_zero_advantages(&self) -> bool {
        false
    }

    /// The mode that applies if neither the config nor the preset names one.
    fn default_mode(&self) -> AggregationMode {
        AggregationMode::TokenMean
    }

    /// A checksum of code that a resumed run must find unchanged.
    fn checksum(&self) -> Option<String> {
        None
    }
}

pub(super) type Losses = Registry<Box<dyn PolicyLossFn>>;

pub(super) fn built(loss: impl PolicyLossFn + 'static) -> Result<Box<dyn PolicyLossFn>> {
    Ok(Box::new(loss))
}

/// The methods of a loss that is the advantage times some function of the ratio.
macro_rules! follows_advantages {
    () => {
        fn needs(&self) -> $crate::Needs {
            $crate::policy_loss::function::advantages_and_ratios()
        }

        fn ignores_zero_advantages(&self) -> bool {
            true
        }
    };
}
pub(super) use follows_advantages;

pub(super) fn advantages_and_ratios() -> Needs {
    [Need::Advantages, Need::OldLogprobs].into()
}

/// Keeps a ratio finite.
pub(super) fn bounded(log_ratio: &Tensor) -> Tensor {
    log_ratio.clamp(-20, 20)
}
