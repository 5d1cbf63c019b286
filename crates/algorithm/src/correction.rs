//! How far the trainer's probabilities are from the sampler's, and importance weights that make up for it.

use tch::Tensor;
use tidepool_config::{NoArgs, Registry, setting_error};

use crate::arguments::{arguments, not_negative, positive};
use crate::kl::k3;
use crate::{Aggregator, Columns, KlFn};

arguments! {
    struct Bounds {
        ratio_min: f64 = 0.0,
        ratio_max: f64 = 2.0,
        sequence_level: bool = false,
    }
}

arguments! {
    struct Unbounded {
        sequence_level: bool = false,
    }
}

/// What becomes of a weight outside the bounds.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Limit {
    Keep,
    Clamp,
    Zero,
    /// Every weight of a sequence goes if their geometric mean is outside.
    ZeroSequence,
}

/// Weights on the policy loss.
#[derive(Debug)]
pub struct Correction {
    limit: Limit,
    bounds: Bounds,
}

pub(crate) fn corrections() -> Registry<Option<Correction>> {
    let mut registry = Registry::new("importance sampling");
    registry.register("none", |NoArgs| Ok(None));
    registry.register("untruncated", |Unbounded { sequence_level }| {
        Ok(Some(Correction { limit: Limit::Keep, bounds: Bounds { sequence_level, ..Bounds::default() } }))
    });
    for (name, limit) in [("tis", Limit::Clamp), ("icepop", Limit::Zero), ("seq-mask-tis", Limit::ZeroSequence)] {
        registry.register(name, move |bounds: Bounds| {
            not_negative("ratio_min", bounds.ratio_min)?;
            positive("ratio_max", bounds.ratio_max)?;
            if bounds.ratio_min > bounds.ratio_max {
                return Err(setting_error!("ratio_min", "is above `ratio_max`"));
            }
            Ok(Some(Correction { limit, bounds }))
        });
    }
    registry
}

impl Correction {
    /// None if the update has only demonstrations.
    pub(crate) fn weights(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Option<Tensor> {
        let Bounds { ratio_min, ratio_max, sequence_level } = self.bounds.clone();
        let mut batch = batch.side(&columns.is_expert, false)?;
        let log_ratio = &columns.old_logprobs - &columns.sampled_logprobs;
        let weights = if sequence_level { batch.row_sums(&log_ratio) } else { log_ratio.shallow_clone() }
            .exp()
            .nan_to_num(0.0, 0.0, 0.0);
        let judged =
            if self.limit == Limit::ZeroSequence { batch.row_means(&log_ratio).exp() } else { weights.shallow_clone() };
        let is_outside = judged.lt(ratio_min).logical_or(&judged.gt(ratio_max));
        let limited = match self.limit {
            Limit::Keep => weights,
            Limit::Clamp => weights.clamp(ratio_min, ratio_max),
            Limit::Zero | Limit::ZeroSequence => weights.masked_fill(&is_outside, 0),
        };
        let sampled_rows = |rows: &Tensor| rows.masked_select(&columns.is_expert.logical_not());
        match self.limit {
            Limit::Keep => {}
            Limit::ZeroSequence => batch.log_row_mean("is_oob_ratio", &sampled_rows(&is_outside)),
            _ => batch.log_mean("is_oob_ratio", &is_outside.expand_as(&log_ratio)),
        }
        if sequence_level {
            batch.log_row_mean("importance_weight", &sampled_rows(&limited));
        } else {
            batch.log_mean("importance_weight", &limited);
        }
        Some(limited)
    }
}

/// `kl` gives the estimator of the two divergences, which is otherwise `k3`.
pub(crate) fn log_mismatch(columns: &Columns, trainer: &Tensor, kl: Option<&dyn KlFn>, batch: &mut Aggregator<'_>) {
    let log_ratio = trainer - &columns.sampled_logprobs;
    let current = columns.logprobs.detach();
    let estimate = |log_ratio: &Tensor| kl.map_or_else(|| k3(log_ratio), |kl| kl.estimate(log_ratio));
    batch.log_mean("token_mult_prob_error", &log_ratio.abs().exp());
    batch.log_mean("sampling_importance_ratio", &log_ratio.exp().nan_to_num(0.0, 0.0, 0.0));
    batch.log_mean("gen_kl_error", &estimate(&-&log_ratio));
    batch.log_mean("policy_kl_error", &estimate(&log_ratio));
    batch.log_mean("approx_entropy", &-((&current - &columns.sampled_logprobs).exp() * current));
}
