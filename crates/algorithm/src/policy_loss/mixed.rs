//! PPO on the rollouts and a supervised loss on the demonstrations. Each side has its own denominators.

use std::f64::consts::PI;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::clipped::Ppo;
use super::function::{Losses, PolicyLossFn, built};
use super::supervised::Sft;
use crate::arguments::{arguments, fraction};
use crate::{AggregationMode, Aggregator, Columns, Need, Needs};

pub(super) fn register(registry: &mut Losses) {
    registry.register("mix", |mix: Mix| {
        fraction("mu", mix.mu)?;
        built(Mixed {
            usual: (
                Ppo::with_ranges(mix.clip_range, mix.clip_range_low, mix.clip_range_high)?,
                mode(&mix.grpo_loss_agg_mode, "grpo")?,
            ),
            expert: (Sft::Plain, mode(&mix.sft_loss_agg_mode, "sft")?),
            mu: Box::new(move |_| mix.mu),
        })
    });
    registry.register("mix_chord", |mix: Chord| {
        fraction("mu_peak", mix.mu_peak)?;
        fraction("mu_valley", mix.mu_valley)?;
        let supervised = if mix.enable_phi_function { Sft::ByUncertainty { cutoff_prob: 1.0 } } else { Sft::Plain };
        built(Mixed {
            usual: (
                Ppo::with_ranges(mix.clip_range, mix.clip_range_low, mix.clip_range_high)?,
                mode(&mix.grpo_loss_agg_mode, "grpo")?,
            ),
            expert: (supervised, mode(&mix.sft_loss_agg_mode, "sft")?),
            mu: Box::new(move |step| mix.mu(step)),
        })
    });
}

fn mode(name: &Option<String>, side: &str) -> Result<Option<AggregationMode>> {
    name.as_ref().map(|name| AggregationMode::named(name, &format!("{side}_loss_agg_mode"))).transpose()
}

arguments! {
    struct Mix {
        mu: f64 = 0.1,
        clip_range: f64 = 0.2,
        clip_range_low: Option<f64> = None,
        clip_range_high: Option<f64> = None,
        grpo_loss_agg_mode: Option<String> = None,
        sft_loss_agg_mode: Option<String> = None,
    }
}

arguments! {
    struct Chord {
        mu_warmup_steps: u32 = 0,
        mu_decay_steps: u32 = 0,
        mu_peak: f64 = 0.1,
        mu_valley: f64 = 0.1,
        enable_phi_function: bool = true,
        clip_range: f64 = 0.2,
        clip_range_low: Option<f64> = None,
        clip_range_high: Option<f64> = None,
        grpo_loss_agg_mode: Option<String> = None,
        sft_loss_agg_mode: Option<String> = None,
    }
}

impl Chord {
    fn mu(&self, step: u64) -> f64 {
        let step = step as f64;
        let warmup = f64::from(self.mu_warmup_steps);
        let decay = f64::from(self.mu_decay_steps);
        if step < warmup {
            self.mu_peak * step / warmup
        } else if step >= warmup + decay {
            self.mu_valley
        } else {
            self.mu_valley + (self.mu_peak - self.mu_valley) * (1.0 + (PI * (step - warmup) / decay).cos()) / 2.0
        }
    }
}

struct Mixed {
    usual: (Ppo, Option<AggregationMode>),
    expert: (Sft, Option<AggregationMode>),
    /// The demonstrations' share of the loss, by step.
    mu: Box<dyn Fn(u64) -> f64 + Send + Sync>,
}

impl PolicyLossFn for Mixed {
    fn needs(&self) -> Needs {
        [Need::Advantages, Need::OldLogprobs, Need::ExpertRows].into()
    }

    fn ignores_zero_advantages(&self) -> bool {
        true
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let mu = (self.mu)(columns.step);
        let mut total = Tensor::zeros([], (Kind::Double, columns.mask.device()));
        let sides: [(_, &dyn PolicyLossFn, _, _); 2] =
            [("usual/", &self.usual.0, self.usual.1, 1.0 - mu), ("expert/", &self.expert.0, self.expert.1, mu)];
        for ((prefix, loss, mode, share), is_expert) in sides.into_iter().zip([false, true]) {
            if let Some(side) = batch.side(&columns.is_expert, is_expert) {
                total += loss.loss(columns, &mut side.with_mode(mode).with_prefix(prefix)) * share;
            }
        }
        batch.log_constant("mu", mu);
        batch.log_share("loss", total)
    }
}
