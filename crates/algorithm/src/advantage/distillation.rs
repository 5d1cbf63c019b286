//! Advantages from a teacher's probabilities of the policy's own tokens.

use anyhow::Result;

use super::function::{AdvantageContext, AdvantageFn, Advantages, built};
use crate::arguments::{arguments, fraction, positive};
use crate::statistics::{deviation, mean};
use crate::{Need, Needs, Sample};

pub(super) fn register(registry: &mut Advantages) {
    registry
        .register("on_policy_distill", |reverse: ReverseKl| positive("kl_coef", reverse.kl_coef).and(built(reverse)));
    registry.register("jsd", |jsd: Jsd| {
        fraction("lambda_coef", jsd.lambda_coef)?;
        positive("kl_coef", jsd.kl_coef)?;
        positive("temperature", jsd.temperature).and(built(jsd))
    });
}

/// Gives each token `-kl_coef * divergence(old, teacher)`, and logs the sums of sequences under `name`.
fn distil(
    samples: &mut [Sample],
    context: &mut AdvantageContext<'_>,
    name: &str,
    kl_coef: f64,
    divergence: impl Fn(f64, f64) -> f64,
) {
    let sums = Vec::from_iter(samples.iter_mut().map(|sample| {
        let pairs = sample.old_logprobs.iter().zip(&sample.teacher_logprobs);
        let divergences = Vec::from_iter(pairs.map(|(&old, &teacher)| divergence(old, teacher)));
        sample.set_advantages(divergences.iter().map(|divergence| -kl_coef * divergence));
        sample.trained(&divergences).sum()
    }));
    context.metrics.add(format!("{name}/mean"), mean(&sums));
    context.metrics.add(format!("{name}/std"), deviation(&sums));
    context.metrics.add("advantages/mean", -kl_coef * mean(&sums));
}

arguments! {
    struct ReverseKl {
        kl_coef: f64 = 1.0,
    }
}

impl AdvantageFn for ReverseKl {
    fn needs(&self) -> Needs {
        [Need::OldLogprobs, Need::TeacherLogprobs].into()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        distil(samples, context, "kl", self.kl_coef, |old, teacher| old - teacher);
        Ok(())
    }
}

arguments! {
    struct Jsd {
        lambda_coef: f64 = 0.5,
        kl_coef: f64 = 1.0,
        temperature: f64 = 1.0,
    }
}

impl AdvantageFn for Jsd {
    fn needs(&self) -> Needs {
        [Need::OldLogprobs, Need::TeacherLogprobs].into()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        distil(samples, context, "jsd", self.kl_coef, |old, teacher| {
            let own = old / self.temperature;
            let taught = teacher / self.temperature;
            let share = self.lambda_coef;
            let highest = own.max(taught);
            let mixture = highest + (share * (taught - highest).exp() + (1.0 - share) * (own - highest).exp()).ln();
            match share {
                0.0 => own - taught,
                1.0 => taught - own,
                _ => share * taught + (1.0 - share) * own - mixture,
            }
        });
        Ok(())
    }
}
