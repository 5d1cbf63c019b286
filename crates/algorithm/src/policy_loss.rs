//! The terms that follow the advantage.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};
use tidepool_config::Registry;

use crate::loss::{LossTerm, require, require_positive};
use crate::{Aggregator, Columns, Inputs};

pub(crate) fn policy_losses() -> Registry<Box<dyn LossTerm>> {
    let mut registry = Registry::<Box<dyn LossTerm>>::new("policy loss");
    registry.register("ppo", |ppo: Ppo| Ok(Box::new(ppo.checked()?)));
    registry
}

/// The clipped surrogate, with a second clip for negative advantages.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Ppo {
    clip_range: f64,
    clip_range_low: Option<f64>,
    clip_range_high: Option<f64>,
    clip_ratio_c: f64,
    enable_sequence_masking: bool,
    delta_sequence_masking: f64,
    fallback_to_policy_gradient: bool,
}

impl Default for Ppo {
    fn default() -> Self {
        Self {
            clip_range: 0.2,
            clip_range_low: None,
            clip_range_high: None,
            clip_ratio_c: 3.0,
            enable_sequence_masking: false,
            delta_sequence_masking: 0.1,
            fallback_to_policy_gradient: false,
        }
    }
}

impl Ppo {
    fn checked(self) -> Result<Self> {
        require_positive("clip_range", self.clip_range)?;
        require_positive("clip_range_low", self.clip_range_low.unwrap_or(self.clip_range))?;
        require_positive("clip_range_high", self.clip_range_high.unwrap_or(self.clip_range))?;
        require_positive("delta_sequence_masking", self.delta_sequence_masking)?;
        require("clip_ratio_c", self.clip_ratio_c, self.clip_ratio_c > 1.0, "a number above 1")?;
        Ok(self)
    }
}

impl LossTerm for Ppo {
    fn inputs(&self) -> Inputs {
        Inputs::default()
    }

    fn evaluate(
        &self,
        columns: &Columns,
        aggregator: &Aggregator<'_>,
        metrics: &mut Vec<(&'static str, Tensor)>,
    ) -> Tensor {
        let Columns { logprobs, old_logprobs, advantages, .. } = columns;
        let log_ratio = if self.fallback_to_policy_gradient {
            logprobs - logprobs.detach()
        } else {
            (logprobs - old_logprobs).clamp(-20, 20)
        };
        let (ratio, cost) = (log_ratio.exp(), -advantages);
        let [low, high] = [self.clip_range_low, self.clip_range_high].map(|range| range.unwrap_or(self.clip_range));
        let (unclipped, clipped) = (&cost * &ratio, &cost * ratio.clamp(1.0 - low, 1.0 + high));
        metrics
            .push(("train/clip_fraction", aggregator.token_mean(&clipped.gt_tensor(&unclipped).to_kind(Kind::Double))));

        let (worse, is_negative) = (unclipped.maximum(&clipped), advantages.lt(0));
        let mut losses = worse.minimum(&(cost * self.clip_ratio_c)).where_self(&is_negative, &worse);
        if self.enable_sequence_masking {
            let has_drifted = aggregator.row_means(&-log_ratio).gt(self.delta_sequence_masking);
            losses = losses.masked_fill(&is_negative.logical_and(&has_drifted), 0);
        }
        aggregator.aggregate(&losses)
    }
}
