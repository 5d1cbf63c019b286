//! Advantages that differ from token to token.

use anyhow::Result;

use super::function::{AdvantageContext, AdvantageFn, Advantages, built};
use crate::arguments::{arguments, fraction, not_negative};
use crate::{Need, Needs, Sample, whiten};

pub(super) fn register(registry: &mut Advantages) {
    registry.register("ppo", |gae: Gae| {
        for (name, value) in [
            ("gamma", Some(gae.gamma)),
            ("lam", Some(gae.lam)),
            ("lam_value", gae.lam_value),
            ("lam_policy", gae.lam_policy),
        ] {
            fraction(name, value)?;
        }
        let is_alone = gae.lam_policy.is_none() || gae.length_adaptive_alpha == 0.0;
        crate::arguments::require(
            "length_adaptive_alpha",
            gae.length_adaptive_alpha,
            is_alone,
            "0 when `lam_policy` is set, which it would replace",
        )?;
        not_negative("length_adaptive_alpha", gae.length_adaptive_alpha).and(built(gae))
    });
    registry.alias("gae", "ppo", "()");
    registry
        .register("reinforceplusplus", |returns: WhitenedReturns| fraction("gamma", returns.gamma).and(built(returns)));
}

/// At each position, the discounted sum of `rewards` from there on.
pub(super) fn discounted_sums(rewards: impl DoubleEndedIterator<Item = f64>, gamma: f64) -> Vec<f64> {
    let add = |sum: &mut f64, reward| {
        *sum = reward + gamma * *sum;
        Some(*sum)
    };
    let mut sums: Vec<_> = rewards.rev().scan(0.0, add).collect();
    sums.reverse();
    sums
}

fn whiten_advantages(samples: &mut [Sample], shift_mean: bool) -> Result<()> {
    let trained = Vec::from_iter(samples.iter().flat_map(|sample| sample.trained(&sample.advantages)));
    let whiten = whiten(&trained, shift_mean)?;
    for Sample { advantages, mask, .. } in samples {
        advantages
            .iter_mut()
            .zip(mask)
            .for_each(|(one, is_trained)| *one = if *is_trained { whiten(*one) } else { 0.0 });
    }
    Ok(())
}

arguments! {
    /// Generalised advantage estimation. It steps over tokens that the policy did not produce.
    struct Gae {
        gamma: f64 = 1.0,
        lam: f64 = 1.0,
        lam_value: Option<f64> = None,
        lam_policy: Option<f64> = None,
        length_adaptive_alpha: f64 = 0.0,
        whiten: bool = true,
        shift_mean: bool = true,
    }
}

impl Gae {
    fn estimate(&self, sample: &Sample, lam: f64) -> Vec<f64> {
        let mut estimates = vec![0.0; sample.mask.len()];
        let mut next_value = 0.0;
        let mut carried = 0.0;
        for at in (0..estimates.len()).rev().filter(|&at| sample.mask[at]) {
            carried = sample.token_rewards[at] + self.gamma * (next_value + lam * carried) - sample.values[at];
            estimates[at] = carried;
            next_value = sample.values[at];
        }
        estimates
    }
}

impl AdvantageFn for Gae {
    fn needs(&self) -> Needs {
        [Need::Rewards, Need::Values].into()
    }

    fn compute(&self, samples: &mut Vec<Sample>, _: &mut AdvantageContext<'_>) -> Result<()> {
        for sample in samples.iter_mut() {
            let horizon = self.length_adaptive_alpha * sample.num_trained() as f64;
            let lam = if self.length_adaptive_alpha > 0.0 {
                1.0 - 1.0 / horizon.max(1.0)
            } else {
                self.lam_policy.unwrap_or(self.lam)
            };
            sample.advantages = self.estimate(sample, lam);
            let gains = self.estimate(sample, self.lam_value.unwrap_or(self.lam));
            sample.returns = gains.iter().zip(&sample.values).map(|(gain, value)| gain + value).collect();
        }
        if self.whiten { whiten_advantages(samples, self.shift_mean) } else { Ok(()) }
    }
}

arguments! {
    struct WhitenedReturns {
        gamma: f64 = 1.0,
    }
}

impl AdvantageFn for WhitenedReturns {
    fn needs(&self) -> Needs {
        [Need::Rewards].into()
    }

    fn compute(&self, samples: &mut Vec<Sample>, _: &mut AdvantageContext<'_>) -> Result<()> {
        for sample in samples.iter_mut() {
            sample.set_advantages(discounted_sums(sample.token_rewards.iter().copied(), self.gamma));
        }
        whiten_advantages(samples, true)
    }
}
