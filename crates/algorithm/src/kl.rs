//! The divergence from the frozen reference, as a term of the loss or as a penalty on rewards.

use anyhow::Result;
use tch::Tensor;
use tidepool_config::{NoArgs, Registry, setting_error};
use tidepool_world::Metrics;

use crate::arguments::{arguments, not_negative, one_of, positive};
use crate::statistics::mean;
use crate::{Columns, Need, Needs, Sample};

/// A per-token estimate of the divergence.
pub trait KlFn: Send + Sync {
    /// The factor on this divergence, in the loss or in the reward.
    fn coefficient(&self) -> KlCoefficient;

    /// The bare estimate, from the log of the policy's probability over the reference's.
    fn estimate(&self, log_ratio: &Tensor) -> Tensor;

    /// What [`per_token`](Self::per_token) reads.
    fn needs(&self) -> Needs {
        [Need::ReferenceLogprobs].into()
    }

    /// The estimate for each token. As a penalty it is given the old log-probabilities as the current ones too.
    fn per_token(&self, columns: &Columns) -> Tensor {
        self.estimate(&(&columns.logprobs - &columns.reference_logprobs))
    }
}

/// The factor on a divergence.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct KlCoefficient {
    /// Its first value. At 0 the term is switched off.
    pub initial: f64,
    /// The divergence to steer towards, and the number of samples over which to do so.
    pub target_and_horizon: Option<(f64, f64)>,
}

impl KlCoefficient {
    /// One that never changes.
    pub fn fixed(initial: f64) -> Self {
        Self { initial, target_and_horizon: None }
    }

    /// What `current` becomes after a batch of `rows` whose divergence was `kl`.
    pub fn next(&self, current: f64, kl: f64, rows: usize) -> f64 {
        let change = |(target, horizon): (f64, f64)| (kl / target - 1.0).clamp(-0.2, 0.2) * rows as f64 / horizon;
        // A batch of more than five horizons would otherwise turn the penalty into a bonus.
        current * (1.0 + self.target_and_horizon.filter(|_| kl.is_finite()).map_or(0.0, change)).max(0.1)
    }
}

/// Subtracts `coefficient` times the divergence from the samples' token rewards. Returns the next coefficient.
pub fn apply_kl_penalty(
    function: &dyn KlFn,
    coefficient: f64,
    samples: &mut [Sample],
    metrics: &mut Metrics,
) -> Result<f64> {
    let mut row_means = Vec::new();
    for sample in samples.iter_mut() {
        let row = |column: &[f64]| Tensor::from_slice(column).unsqueeze(0);
        let mut columns = Columns::new(Tensor::from_slice(&sample.mask).unsqueeze(0), 0);
        columns.logprobs = row(&sample.old_logprobs);
        columns.old_logprobs = row(&sample.old_logprobs);
        columns.sampled_logprobs = row(&sample.sampled_logprobs);
        columns.reference_logprobs = row(&sample.reference_logprobs);
        let divergences = Vec::<f64>::try_from(function.per_token(&columns).view(-1))?;
        row_means.push(mean(&Vec::from_iter(sample.trained(&divergences))));
        for at in (0..divergences.len()).filter(|&at| sample.mask[at]) {
            sample.token_rewards[at] -= coefficient * divergences[at];
        }
    }
    metrics.add("kl", mean(&row_means));
    metrics.add("kl_coef", coefficient);
    Ok(function.coefficient().next(coefficient, mean(&row_means), samples.len()))
}

pub(crate) fn k3(log_ratio: &Tensor) -> Tensor {
    (-log_ratio).expm1() + log_ratio
}

arguments! {
    struct KlArgs {
        kl_coef: f64 = 0.001,
        adaptive: bool = false,
        target_kl: Option<f64> = None,
        horizon: Option<f64> = None,
        clamp: bool = false,
        weight: String = "none".into(),
    }
}

struct Kl {
    estimator: fn(&Tensor) -> Tensor,
    args: KlArgs,
}

pub(crate) fn kl_fns() -> Registry<Option<Box<dyn KlFn>>> {
    let estimators: [(&str, fn(&Tensor) -> Tensor); 4] =
        [("k1", Tensor::shallow_clone), ("k2", |log_ratio| log_ratio.square() / 2), ("k3", k3), ("abs", Tensor::abs)];
    let mut registry = Registry::<Option<Box<dyn KlFn>>>::new("KL function");
    registry.register("none", |NoArgs| Ok(None));
    for (name, estimator) in estimators {
        registry.register(name, move |args: KlArgs| {
            not_negative("kl_coef", args.kl_coef)?;
            positive("target_kl", args.target_kl)?;
            positive("horizon", args.horizon)?;
            one_of("weight", &args.weight, &["none", "ratio", "score_function", "importance"])?;
            if [args.target_kl, args.horizon].iter().any(|setting| setting.is_some() != args.adaptive) {
                return Err(setting_error!(
                    "adaptive",
                    "goes together with both `target_kl` and `horizon`; set all three or none"
                ));
            } else if args.adaptive && args.kl_coef == 0.0 {
                return Err(setting_error!("kl_coef", "cannot adapt from 0, since it changes by a factor"));
            }
            Ok(Some(Box::new(Kl { estimator, args })))
        });
    }
    registry.alias("low_var_kl", "k3", "(clamp: true)");
    registry.alias("corrected_k3", "k3", r#"(weight: "ratio")"#);
    registry
}

impl KlFn for Kl {
    fn coefficient(&self) -> KlCoefficient {
        KlCoefficient { initial: self.args.kl_coef, target_and_horizon: self.args.target_kl.zip(self.args.horizon) }
    }

    fn estimate(&self, log_ratio: &Tensor) -> Tensor {
        (self.estimator)(log_ratio)
    }

    fn needs(&self) -> Needs {
        let weights = [("ratio", Need::OldLogprobs), ("importance", Need::SampledLogprobs)];
        let weight = weights.into_iter().filter_map(|(name, need)| (self.args.weight == name).then_some(need));
        weight.chain([Need::ReferenceLogprobs]).collect()
    }

    fn per_token(&self, columns: &Columns) -> Tensor {
        let logprobs = &columns.logprobs;
        let log_ratio = &columns.logprobs - &columns.reference_logprobs;
        let weight = match self.args.weight.as_str() {
            "ratio" => columns.log_ratio().exp().clamp(0, 2),
            // Its value is 1, but it adds the gradient of the distribution that the tokens came from.
            "score_function" => (logprobs - logprobs.detach()).exp(),
            "importance" => (logprobs - &columns.sampled_logprobs).exp().nan_to_num(0.0, 0.0, 0.0),
            _ => log_ratio.ones_like(),
        };
        if !self.args.clamp {
            return self.estimate(&log_ratio) * weight;
        }
        let weight = weight.detach().where_self(&log_ratio.abs().gt(20), &weight);
        (self.estimate(&log_ratio.clamp(-20, 20)) * weight).clamp(-10, 10)
    }
}
