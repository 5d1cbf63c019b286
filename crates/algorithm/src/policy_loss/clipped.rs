//! Losses whose gradient flows through the importance ratio.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_config::{NoArgs, setting_error};

use super::function::{Losses, PolicyLossFn, bounded, built, follows_advantages};
use crate::arguments::{arguments, positive, require};
use crate::{AggregationMode, Aggregator, Columns};

pub(super) fn register(registry: &mut Losses) {
    registry.register("ppo", |ppo: Ppo| built(ppo.checked()?));
    registry.register("gspo", |gspo: Gspo| {
        check_ranges(gspo.clip_range, gspo.clip_range_low, gspo.clip_range_high).and(built(gspo))
    });
    registry.register("sapo", |sapo: Sapo| {
        positive("tau_pos", sapo.tau_pos)?;
        require("tau_neg", sapo.tau_neg, sapo.tau_neg >= sapo.tau_pos, "at least `tau_pos`").and(built(sapo))
    });
    registry.register("importance_sampling", |NoArgs| built(Unclipped));
}

fn check_ranges(both: Option<f64>, low: Option<f64>, high: Option<f64>) -> Result<()> {
    positive("clip_range", both).and(positive("clip_range_low", low)).and(positive("clip_range_high", high))
}

/// The worse of the two surrogates. It logs how often that is the clipped one.
fn pessimistic(advantages: &Tensor, ratio: &Tensor, clamped: &Tensor, batch: &mut Aggregator<'_>) -> Tensor {
    let unclipped = -advantages * ratio;
    let clipped = -advantages * clamped;
    batch.log_token_share("pg_clipfrac", &clipped.gt_tensor(&unclipped));
    unclipped.maximum(&clipped)
}

arguments! {
    /// The clipped surrogate, with a second clip for negative advantages.
    pub(super) struct Ppo {
        clip_range: f64 = 0.2,
        clip_range_low: Option<f64> = None,
        clip_range_high: Option<f64> = None,
        clip_ratio_c: Option<f64> = Some(3.0),
        enable_sequence_masking: bool = false,
        delta_sequence_masking: f64 = 0.1,
        fallback_to_policy_gradient: bool = false,
        clamp_log_ratio: bool = true,
        sequence_level_importance_ratios: bool = false,
        disable_ppo_ratio: bool = false,
        use_cispo: bool = false,
    }
}

impl Ppo {
    pub fn with_ranges(clip_range: f64, clip_range_low: Option<f64>, clip_range_high: Option<f64>) -> Result<Self> {
        Self { clip_range, clip_range_low, clip_range_high, ..Self::default() }.checked()
    }

    fn checked(self) -> Result<Self> {
        check_ranges(Some(self.clip_range), self.clip_range_low, self.clip_range_high)?;
        positive("delta_sequence_masking", self.delta_sequence_masking)?;
        self.clip_ratio_c.map_or(Ok(()), |limit| require("clip_ratio_c", limit, limit > 1.0, "a number above 1"))?;
        if self.disable_ppo_ratio && (self.use_cispo || self.sequence_level_importance_ratios) {
            return Err(setting_error!(
                "disable_ppo_ratio",
                "leaves no ratio for `use_cispo` or `sequence_level_importance_ratios`"
            ));
        }
        Ok(self)
    }
}

impl PolicyLossFn for Ppo {
    follows_advantages!();

    fn default_mode(&self) -> AggregationMode {
        if self.sequence_level_importance_ratios {
            AggregationMode::SeqMeanTokenMean
        } else {
            AggregationMode::TokenMean
        }
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let Columns { logprobs, advantages, .. } = columns;
        let log_ratio =
            if self.fallback_to_policy_gradient { logprobs - logprobs.detach() } else { columns.log_ratio() };
        let log_ratio = if self.clamp_log_ratio { bounded(&log_ratio) } else { log_ratio };
        let [low, high] = [self.clip_range_low, self.clip_range_high].map(|range| range.unwrap_or(self.clip_range));
        let (ratio, clamped) = if self.disable_ppo_ratio {
            (logprobs.shallow_clone(), logprobs.shallow_clone())
        } else {
            let exponent = if self.sequence_level_importance_ratios {
                &batch.row_means(&log_ratio).expand_as(logprobs)
            } else {
                &log_ratio
            };
            (exponent.exp(), exponent.exp().clamp(1.0 - low, 1.0 + high))
        };
        batch.log_mean("ppo_kl", &-&log_ratio);
        batch.log_mean("probs_ratio", &ratio);
        batch.log_mean("probs_ratio_clamped", &clamped);

        let mut losses = pessimistic(advantages, &ratio, &clamped, batch);
        let is_negative = advantages.lt(0);
        if self.use_cispo {
            losses = -advantages * clamped.detach() * logprobs;
        } else if let Some(limit) = self.clip_ratio_c.map(|limit| advantages * -limit) {
            batch.log_token_share("pg_clipfrac_lower", &is_negative.logical_and(&losses.gt_tensor(&limit)));
            losses = losses.minimum(&limit).where_self(&is_negative, &losses);
        }
        if self.enable_sequence_masking {
            let drift = batch.row_means(&-log_ratio.detach());
            let is_dropped = is_negative.logical_and(&drift.gt(self.delta_sequence_masking));
            drop(batch.log_share("seq_mask/masked_tokens", is_dropped.sum(Kind::Double) / batch.num_tokens()));
            batch.log_row_mean("seq_mask/mean_sequence_kl", &drift);
            losses = losses.masked_fill(&is_dropped, 0);
        }
        batch.aggregate_as("pg_loss", &losses)
    }
}

arguments! {
    /// Clips by each sequence's mean ratio.
    struct Gspo {
        clip_range: Option<f64> = None,
        clip_range_low: Option<f64> = None,
        clip_range_high: Option<f64> = None,
    }
}

impl PolicyLossFn for Gspo {
    follows_advantages!();

    fn default_mode(&self) -> AggregationMode {
        AggregationMode::SeqMeanTokenMean
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let low = self.clip_range_low.or(self.clip_range).unwrap_or(3e-4);
        let high = self.clip_range_high.or(self.clip_range).unwrap_or(4e-4);
        let log_ratio = columns.log_ratio().detach();
        let of_sequence = batch.row_means(&log_ratio);
        batch.log_mean("ppo_kl", &-log_ratio);
        batch.log_row_mean("ppo_kl_seq", &-&of_sequence);
        let ratio = (&columns.logprobs - columns.logprobs.detach() + of_sequence).exp();
        let losses = pessimistic(&columns.advantages, &ratio, &ratio.clamp(1.0 - low, 1.0 + high), batch);
        batch.aggregate_as("pg_loss", &losses)
    }
}

arguments! {
    /// A smooth gate in place of the clip, as published: the gradient flows through it.
    struct Sapo {
        tau_pos: f64 = 1.0,
        tau_neg: f64 = 1.05,
    }
}

impl PolicyLossFn for Sapo {
    follows_advantages!();

    fn default_mode(&self) -> AggregationMode {
        AggregationMode::SeqMeanTokenMean
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let log_ratio = bounded(&columns.log_ratio());
        let is_positive = columns.advantages.gt(0);
        let ratio = log_ratio.exp();
        let tau = columns.advantages.full_like(self.tau_neg).masked_fill(&is_positive, self.tau_pos);
        let gate: Tensor = ((&ratio - 1) * &tau).sigmoid() * 4 / tau;
        batch.log_mean("ppo_kl", &-log_ratio);
        batch.log_mean("avg_soft_gate", &gate);
        batch.log_mean("avg_ratio", &ratio);
        batch.log_token_share("pos_adv_frac", &is_positive);
        batch.aggregate_as("sapo_loss", &(-&columns.advantages * gate))
    }
}

struct Unclipped;

impl PolicyLossFn for Unclipped {
    follows_advantages!();

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let log_ratio = bounded(&columns.log_ratio());
        batch.log_mean("ratio/mean", &log_ratio.exp());
        batch.log_mean("approx_kl", &-&log_ratio);
        batch.aggregate_as("pg_loss", &(-&columns.advantages * log_ratio.exp()))
    }
}
