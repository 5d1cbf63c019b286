//! The term that keeps the policy near a frozen reference.

use serde::{Deserialize, Serialize};
use tch::Tensor;
use tidepool_config::Registry;

use crate::loss::{LossTerm, OptionalTerm, optional_terms, require};
use crate::{Aggregator, Columns, Inputs};

/// A per-token estimate of the divergence, from the log of the policy's probability over the reference's.
type Estimator = fn(Tensor, &Columns) -> Tensor;

const ESTIMATORS: [(&str, Estimator); 6] = [
    ("k1", |log_ratio, _| log_ratio),
    ("k2", |log_ratio, _| log_ratio.square() / 2),
    ("k3", |log_ratio, _| k3(log_ratio)),
    ("low_var_kl", |log_ratio, _| k3(log_ratio.clamp(-20, 20)).clamp(-10, 10)),
    ("abs", |log_ratio, _| log_ratio.abs()),
    ("corrected_k3", |log_ratio, columns| {
        k3(log_ratio) * (&columns.logprobs - &columns.old_logprobs).exp().clamp(0, 2)
    }),
];

fn k3(log_ratio: Tensor) -> Tensor {
    (-&log_ratio).expm1() + log_ratio
}

pub(crate) fn kl_losses() -> Registry<OptionalTerm> {
    let mut registry = optional_terms("KL loss");
    for (name, estimator) in ESTIMATORS {
        registry.register(name, move |KlArgs { kl_coef }| {
            require("kl_coef", kl_coef, kl_coef >= 0.0, "a number from 0 up")?;
            Ok((kl_coef > 0.0).then(|| Box::new(KlLoss { estimator, kl_coef }) as _))
        });
    }
    registry
}

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct KlArgs {
    kl_coef: f64,
}

impl Default for KlArgs {
    fn default() -> Self {
        Self { kl_coef: 0.001 }
    }
}

struct KlLoss {
    estimator: Estimator,
    kl_coef: f64,
}

impl LossTerm for KlLoss {
    fn inputs(&self) -> Inputs {
        Inputs { reference: true, zero_advantages: true, ..Inputs::default() }
    }

    fn evaluate(
        &self,
        columns: &Columns,
        aggregator: &Aggregator<'_>,
        metrics: &mut Vec<(&'static str, Tensor)>,
    ) -> Tensor {
        let reference = columns.reference_logprobs.as_ref().expect("declared in `inputs`");
        let divergence = aggregator.aggregate(&(self.estimator)(&columns.logprobs - reference, columns));
        metrics.push(("train/kl", divergence.detach()));
        divergence * self.kl_coef
    }
}
