//! The policy's loss: a sum of terms over per-sequence columns.
//!
//! Shapes: B sequences, T response positions.

use std::sync::Arc;

use anyhow::Result;
use tch::Tensor;
use tidepool_world::Metrics;

use crate::correction::log_mismatch;
use crate::{Aggregation, Aggregator, Columns, Correction, EntropyLossFn, KlFn, Need, Needs, PolicyLossFn, Totals};

/// What the policy minimises.
pub struct Loss {
    pub(crate) policy: Box<dyn PolicyLossFn>,
    pub(crate) correction: Option<Correction>,
    pub(crate) kl: Option<Arc<dyn KlFn>>,
    pub(crate) entropy: Option<Box<dyn EntropyLossFn>>,
    pub(crate) aggregation: Aggregation,
}

/// One micro-batch's share of a loss.
#[derive(Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// Its share of the loss.
    pub loss: f64,
    /// The terms' metrics.
    pub metrics: Metrics,
    /// [B, T] The gradient of the log-probabilities, or of the values.
    pub d_outputs: Tensor,
    /// [B, T] The gradient of the loss with respect to the entropies.
    pub d_entropies: Tensor,
}

impl Evaluation {
    /// Differentiates `loss` by two columns that came from [`leaf`].
    pub(crate) fn of(loss: &Tensor, metrics: Metrics, outputs: &Tensor, entropies: &Tensor) -> Self {
        if loss.requires_grad() {
            loss.backward();
        }
        let gradient =
            |column: &Tensor| Some(column.grad()).filter(Tensor::defined).unwrap_or_else(|| column.zeros_like());
        Self { loss: loss.double_value(&[]), metrics, d_outputs: gradient(outputs), d_entropies: gradient(entropies) }
    }
}

pub(crate) fn leaf(column: &Tensor) -> Tensor {
    column.detach().set_requires_grad(true)
}

impl Loss {
    /// What any of its terms depends on.
    pub fn needs(&self) -> Needs {
        let mut needs = self.policy.needs();
        needs.extend(self.correction.iter().flat_map(|_| [Need::OldLogprobs, Need::SampledLogprobs]));
        needs.extend(self.active_kl().iter().flat_map(|kl| kl.needs()));
        needs.extend(self.entropy.iter().flat_map(|entropy| entropy.needs()));
        needs
    }

    /// Whether a rollout whose advantages are all 0 has no gradient, and so need not be run.
    pub fn ignores_zero_advantages(&self) -> bool {
        self.policy.ignores_zero_advantages() && self.active_kl().is_none() && !self.needs().contains(&Need::Entropies)
    }

    /// The loss of `columns` as part of an update of size `totals`, and its gradients.
    pub fn evaluate(&self, mut columns: Columns, totals: Totals) -> Result<Evaluation> {
        columns.logprobs = leaf(&columns.logprobs);
        columns.entropies = leaf(&columns.entropies);
        let mut metrics = self.mismatch(&columns, totals);
        let mut batch = Aggregator::new(self.aggregation, totals, &columns.mask, &mut metrics);
        let weights = self.correction.as_ref().and_then(|correction| correction.weights(&columns, &mut batch));
        batch.set_weights(weights);
        let mut loss = self.policy.loss(&columns, &mut batch);
        batch.set_weights(None);
        if let Some(kl) = self.active_kl() {
            let coefficient = kl.coefficient().initial;
            batch.log_constant("kl_coef", coefficient);
            loss = &loss + batch.aggregate_as("kl_loss", &kl.per_token(&columns)) * coefficient;
        }
        if let Some(entropy) = self.entropy.as_ref().filter(|entropy| entropy.needs().contains(&Need::Entropies)) {
            loss = &loss - entropy.bonus(&columns, &mut batch);
        }
        batch.finish()?;
        Ok(Evaluation::of(&loss, metrics, &columns.logprobs, &columns.entropies))
    }

    /// The checksum of the policy loss's code, if that is the user's.
    pub fn checksum(&self) -> Option<String> {
        self.policy.checksum()
    }

    /// Only the metrics that compare the trainer with the sampler.
    pub fn mismatch(&self, columns: &Columns, totals: Totals) -> Metrics {
        let mut metrics = Metrics::default();
        let mut batch = Aggregator::new(self.aggregation, totals, &columns.mask, &mut metrics);
        if let Some((trainer, mut sampled)) =
            columns.trainer_logprobs.as_ref().zip(batch.side(&columns.is_expert, false))
        {
            log_mismatch(columns, trainer, self.kl.as_deref(), &mut sampled);
        }
        metrics
    }

    fn active_kl(&self) -> Option<&dyn KlFn> {
        self.kl.as_deref().filter(|kl| kl.coefficient().initial > 0.0)
    }
}
