//! GRPO's advantages, less the tokens whose update would move the entropy most.

use anyhow::Result;

use super::function::{AdvantageContext, AdvantageFn, Advantages, built};
use super::group::Grpo;
use crate::arguments::{arguments, fraction, not_negative};
use crate::statistics::{mean, population_deviation};
use crate::{Need, Needs, Sample};

/// Below this spread there is nothing to tell outliers by.
const LEAST_DEVIATION: f64 = 1e-12;

pub(super) fn register(registry: &mut Advantages) {
    registry.register("clipb", |clip: ClipB| {
        not_negative("mu", clip.mu)?;
        built(Clipped(Grpo::with_epsilon(clip.epsilon)?, clip))
    });
    registry.register("clipv", |clip: ClipV| {
        not_negative("mu", clip.mu)?;
        fraction("max_frac", clip.max_frac)?;
        built(Clipped(Grpo::with_epsilon(clip.epsilon)?, clip))
    });
}

/// Finds the tokens to take out of the mask.
trait Rule: Send + Sync {
    const NEEDS: &[Need];

    fn statistic(&self, sample: &Sample, at: usize) -> f64;

    /// Picks which of `candidates`, which index `statistics`, are clipped.
    fn choose(&self, statistics: &[f64], candidates: Vec<usize>, context: &mut AdvantageContext<'_>) -> Vec<usize>;
}

struct Clipped<R>(Grpo, R);

impl<R: Rule> AdvantageFn for Clipped<R> {
    fn needs(&self) -> Needs {
        self.0.needs().into_iter().chain(R::NEEDS.iter().copied()).collect()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        self.0.compute(samples, context)?;
        let tokens =
            samples.iter().enumerate().flat_map(|(row, sample)| (0..sample.mask.len()).map(move |at| (row, at)));
        let tokens = Vec::from_iter(tokens.filter(|&(row, at)| samples[row].mask[at]));
        let statistics = Vec::from_iter(tokens.iter().map(|&(row, at)| self.1.statistic(&samples[row], at)));
        let advantages = Vec::from_iter(tokens.iter().map(|&(row, at)| samples[row].advantages[at]));
        let has_spread = population_deviation(&statistics) >= LEAST_DEVIATION;
        let negative = Vec::from_iter((0..tokens.len()).filter(|&token| advantages[token] < 0.0));
        let num_negative = negative.len();
        let num_positive = advantages.iter().filter(|&&advantage| advantage > 0.0).count();

        let removed = self.1.choose(&statistics, if has_spread { negative } else { Vec::new() }, context);
        for &(row, at) in removed.iter().map(|&token| &tokens[token]) {
            samples[row].mask[at] = false;
        }
        for (key, all, removed) in [
            ("frac_clipped", tokens.len(), removed.len()),
            ("frac_clipped_pos", num_positive, 0),
            ("frac_clipped_neg", num_negative, removed.len()),
        ] {
            context.metrics.add(key, 1.0 - (all - removed) as f64 / all.max(1) as f64);
        }
        Ok(())
    }
}

/// How much a token's gradient bears on the entropy.
fn influence(logprob: f64, entropy: f64) -> f64 {
    logprob.exp() * (entropy + logprob)
}

arguments! {
    struct ClipB {
        epsilon: f64 = 1e-6,
        mu: f64 = 2.5,
    }
}

impl Rule for ClipB {
    const NEEDS: &[Need] = &[Need::SampledLogprobs, Need::Entropies];

    fn statistic(&self, sample: &Sample, at: usize) -> f64 {
        influence(sample.sampled_logprobs[at], sample.entropies[at])
    }

    fn choose(&self, statistics: &[f64], mut candidates: Vec<usize>, context: &mut AdvantageContext<'_>) -> Vec<usize> {
        let mean = mean(statistics);
        let deviation = population_deviation(statistics);
        context.metrics.add("ES", mean);
        context.metrics.add("varS", deviation.powi(2));
        candidates.retain(|&token| statistics[token] - mean < -self.mu * deviation);
        candidates
    }
}

arguments! {
    struct ClipV {
        epsilon: f64 = 1e-6,
        mu: f64 = 8.5,
        max_frac: f64 = 1e-4,
    }
}

impl Rule for ClipV {
    const NEEDS: &[Need] = &[Need::OldLogprobs, Need::Entropies, Need::Necs];

    fn statistic(&self, sample: &Sample, at: usize) -> f64 {
        sample.necs[at] - influence(sample.old_logprobs[at], sample.entropies[at])
    }

    fn choose(&self, statistics: &[f64], mut candidates: Vec<usize>, context: &mut AdvantageContext<'_>) -> Vec<usize> {
        let deviation = population_deviation(statistics);
        context.metrics.add("stdD", deviation);
        candidates.retain(|&token| statistics[token] > self.mu * deviation);
        candidates.sort_by(|&a, &b| statistics[b].total_cmp(&statistics[a]));
        candidates.truncate(((self.max_frac * statistics.len() as f64) as usize).max(1));
        candidates
    }
}
