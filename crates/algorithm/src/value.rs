//! The critic's loss.

use tch::Tensor;
use tidepool_world::Metrics;

use crate::loss::leaf;
use crate::{Aggregation, Aggregator, Evaluation, Totals};

/// Half the squared error, or that of the value clipped around the old one if that is worse.
#[derive(Debug, Clone, Copy)]
pub struct ValueLoss {
    /// 0 turns clipping off.
    pub(crate) clip_range: f64,
    pub(crate) scale: f64,
    pub(crate) aggregation: Aggregation,
}

impl ValueLoss {
    /// This micro-batch's share of an update of size `totals`. All are [B, T].
    pub fn evaluate(&self, values: &Tensor, [old_values, returns, mask]: [&Tensor; 3], totals: Totals) -> Evaluation {
        let values = leaf(values);
        let mut metrics = Metrics::default();
        let trained = values.detach().masked_select(mask);
        if trained.numel() > 0 {
            metrics.lower("values_min", trained.min().double_value(&[]));
            metrics.raise("values_max", trained.max().double_value(&[]));
        }
        metrics.add("num_valid_samples", mask.size()[0] as f64);

        let mut batch = Aggregator::new(self.aggregation, totals, mask, &mut metrics);
        let errors = (&values - returns).square();
        let clipped = (self.clip_range > 0.0).then(|| {
            (values.clamp_tensor(Some(old_values - self.clip_range), Some(old_values + self.clip_range)) - returns)
                .square()
        });
        batch.log_token_share("vf_clipfrac", &clipped.as_ref().unwrap_or(&errors).gt_tensor(&errors));
        for (key, column) in [
            ("returns_mean", returns),
            ("values_mean", &values),
            ("returns_sq_mean", &returns.square()),
            ("residual_sq_mean", &errors),
        ] {
            batch.log_token_share(key, column);
        }
        let worse = clipped.map_or_else(|| errors.shallow_clone(), |clipped| errors.maximum(&clipped));
        let loss = batch.aggregate(&worse) * (0.5 * self.scale);
        Evaluation::of(&loss, metrics, &values, &values.zeros_like())
    }
}

/// The share of the returns' variance that the values account for, from the loss's summed metrics under `prefix`.
/// None if the returns are all equal.
pub fn explained_variance(metrics: &Metrics, prefix: &str) -> Option<f64> {
    let get = |key| metrics.get(&format!("{prefix}{key}"));
    let returns = get("returns_mean")?;
    let bias = get("returns_mean")? - get("values_mean")?;
    let variance = get("returns_sq_mean")? - returns * returns;
    let unexplained = get("residual_sq_mean")? - bias * bias;
    (variance > 1e-8).then(|| 1.0 - unexplained / variance)
}
