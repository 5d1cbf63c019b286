//! One score for each completion, from the rewards of its group.

use anyhow::Result;
use tidepool_config::{NoArgs, setting_error};

use super::function::{AdvantageContext, AdvantageFn, Advantages, built, rewards_of, take_groups};
use crate::arguments::{arguments, finite, not_negative, one_of, positive};
use crate::statistics::{deviation, mean, moments, population_deviation};
use crate::{Need, Needs, Sample};

pub(super) fn register(registry: &mut Advantages) {
    registry.register("grpo", |grpo: Grpo| built(grpo.checked()?));
    registry.register("reinforce", |NoArgs| built(Reinforce));
    registry.register("opmd", |opmd: Opmd| {
        one_of("opmd_baseline", &opmd.opmd_baseline, &["mean", "logavgexp"])?;
        positive("tau", opmd.tau).and(built(opmd))
    });
    registry.register("asymre", |asymre: Asymre| finite("baseline_shift", asymre.baseline_shift).and(built(asymre)));
    registry.register("rec", |rec: Rec| {
        one_of("drop", rec.drop.as_deref().unwrap_or("none"), &["none", "balance"])?;
        positive("epsilon", rec.epsilon).and(built(rec))
    });
    registry.register("remax", |NoArgs| built(Remax));
    registry.alias("rloo", "grpo", "(leave_one_out: true, normalize: false)");
    for name in ["grpo", "opmd", "asymre"] {
        registry.alias(&format!("{name}_verl"), name, "()");
    }
}

fn by_groups() -> Needs {
    [Need::Rewards, Need::Groups].into()
}

/// The mean and deviation that member `index` of a group of two or more is compared with.
pub fn baseline_of(rewards: &[f64], index: usize, leave_one_out: bool) -> (f64, f64) {
    let peers = if leave_one_out { &[&rewards[..index], &rewards[index + 1..]].concat() } else { rewards };
    (mean(peers), deviation(peers))
}

arguments! {
    pub(super) struct Grpo {
        epsilon: f64 = 1e-6,
        normalize: bool = true,
        leave_one_out: bool = false,
        lone_completion: String = "reward".into(),
        std_cal_level: String = "group".into(),
        std_threshold: Option<f64> = None,
        duplicate_experiences: bool = false,
        rank_penalty: Option<f64> = None,
    }
}

impl Grpo {
    pub fn with_epsilon(epsilon: f64) -> Result<Self> {
        Self { epsilon, ..Self::default() }.checked()
    }

    fn checked(self) -> Result<Self> {
        positive("epsilon", self.epsilon)?;
        one_of("lone_completion", &self.lone_completion, &["reward", "zero"])?;
        one_of("std_cal_level", &self.std_cal_level, &["group", "batch"])?;
        not_negative("std_threshold", self.std_threshold)?;
        not_negative("rank_penalty", self.rank_penalty)?;
        if self.duplicate_experiences && self.std_threshold.is_none() {
            return Err(setting_error!(
                "duplicate_experiences",
                "needs `std_threshold`, which drops the groups that it replaces"
            ));
        } else if !self.normalize && self.std_cal_level == "batch" {
            return Err(setting_error!("std_cal_level", "has no effect without `normalize`"));
        }
        Ok(self)
    }

    /// The likelier a completion was, the more of its reward it loses.
    fn penalised_rewards(&self, group: &[Sample]) -> Vec<f64> {
        let mut rewards = rewards_of(group);
        if let Some(penalty) = self.rank_penalty {
            let mut ranked = Vec::from_iter(group.iter().map(|sample| mean(&sample.sampled_logprobs)).zip(0..));
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            for (rank, (_, member)) in ranked.into_iter().enumerate() {
                rewards[member] *= 1.0 - penalty * rank as f64 / group.len() as f64;
            }
        }
        rewards
    }

    fn score(&self, rewards: &[f64], index: usize, batch_deviation: Option<f64>) -> f64 {
        let (baseline, deviation) = match rewards {
            [only] => (if self.lone_completion == "zero" { *only } else { 0.0 }, 1.0),
            _ => baseline_of(rewards, index, self.leave_one_out),
        };
        // The others can agree while the one that is left out differs, and `epsilon` alone would blow that up.
        let divisor = Some(batch_deviation.unwrap_or(deviation)).filter(|&deviation| self.normalize && deviation > 0.0);
        (rewards[index] - baseline) / divisor.map_or(1.0, |deviation| deviation + self.epsilon)
    }
}

impl AdvantageFn for Grpo {
    fn needs(&self) -> Needs {
        by_groups().into_iter().chain(self.rank_penalty.map(|_| Need::SampledLogprobs)).collect()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        let batch_deviation = (self.std_cal_level == "batch").then(|| moments(&rewards_of(samples)).1);
        let num_samples = samples.len();
        let mut groups = take_groups(samples);
        let num_groups = groups.len();
        groups.retain_mut(|group| {
            let rewards = self.penalised_rewards(group);
            let (mean, deviation) = moments(&rewards);
            context.summarise_group("reward_mean", mean);
            context.summarise_group("reward_std", deviation);
            group
                .iter_mut()
                .zip(0..)
                .for_each(|(sample, index)| sample.set_score(self.score(&rewards, index, batch_deviation)));
            self.std_threshold.is_none_or(|threshold| group.len() > 1 && deviation > threshold)
        });
        *samples = groups.concat();
        context.metrics.add("filtered_count", (num_samples - samples.len()) as f64);
        if self.duplicate_experiences && !groups.is_empty() {
            for copy in groups.len()..num_groups {
                samples.extend_from_slice(&groups[context.key.with(copy as u64).below(groups.len())]);
            }
        }
        Ok(())
    }
}

/// Scores each sample by its reward less the baseline that `of_group` gives.
fn subtract_baselines(samples: &mut Vec<Sample>, mut of_group: impl FnMut(&[f64]) -> f64) -> Result<()> {
    for mut group in take_groups(samples) {
        let baseline = of_group(&rewards_of(&group));
        group.iter_mut().for_each(|sample| sample.set_score(sample.total_reward() - baseline));
        samples.extend(group);
    }
    Ok(())
}

struct Reinforce;

impl AdvantageFn for Reinforce {
    fn needs(&self) -> Needs {
        [Need::Rewards].into()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        subtract_baselines(samples, |rewards| {
            context.summarise_group("reward_mean", mean(rewards));
            0.0
        })
    }
}

arguments! {
    struct Opmd {
        opmd_baseline: String = "mean".into(),
        tau: f64 = 1.0,
    }
}

impl AdvantageFn for Opmd {
    fn needs(&self) -> Needs {
        by_groups()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        subtract_baselines(samples, |rewards| {
            let highest = rewards.iter().copied().fold(f64::MIN, f64::max);
            let weights = Vec::from_iter(rewards.iter().map(|reward| ((reward - highest) / self.tau).exp()));
            let is_soft = self.opmd_baseline == "logavgexp" && rewards.len() > 1;
            let baseline = if is_soft { highest + self.tau * mean(&weights).ln() } else { moments(rewards).0 };
            context.summarise_group("group_baseline", baseline);
            context.summarise_group("reward_mean", mean(rewards));
            baseline
        })
    }
}

arguments! {
    struct Asymre {
        baseline_shift: f64 = -0.1,
    }
}

impl AdvantageFn for Asymre {
    fn needs(&self) -> Needs {
        by_groups()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        subtract_baselines(samples, |rewards| {
            let baseline = if rewards.len() > 1 { mean(rewards) + self.baseline_shift } else { 0.0 };
            context.summarise_group("group_baseline", baseline);
            context.summarise_group("reward_mean", baseline - self.baseline_shift);
            baseline
        })
    }
}

arguments! {
    struct Rec {
        epsilon: f64 = 1e-6,
        std_normalize: bool = false,
        drop: Option<String> = None,
    }
}

impl AdvantageFn for Rec {
    fn needs(&self) -> Needs {
        by_groups()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        for (mut group, number) in take_groups(samples).into_iter().zip(0..) {
            let rewards = rewards_of(&group);
            let threshold = mean(&rewards);
            let mut dropped = context.key.with(number).permutation(group.len());
            dropped.retain(|&member| rewards[member] < threshold);
            let surplus = (2 * dropped.len()).saturating_sub(group.len());
            dropped.truncate(if self.drop.as_deref() == Some("balance") { surplus } else { 0 });

            let kept = Vec::from_iter(
                (0..group.len()).filter(|member| !dropped.contains(member)).map(|member| rewards[member]),
            );
            let (mean, deviation) =
                if kept.len() > 1 { (mean(&kept), population_deviation(&kept)) } else { (0.0, 1.0) };
            let divisor = if self.std_normalize { deviation + self.epsilon } else { 1.0 };
            for (member, sample) in group.iter_mut().enumerate() {
                sample.set_score(if dropped.contains(&member) { 0.0 } else { (rewards[member] - mean) / divisor });
            }
            context.summarise_group("drop_balance", dropped.len() as f64 / group.len() as f64);
            context.summarise_group("reward_mean", mean);
            context.summarise_group("reward_std", deviation);
            samples.extend(group);
        }
        Ok(())
    }
}

/// The reward still to come, less that of the prompt's greedy completion.
struct Remax;

impl AdvantageFn for Remax {
    fn needs(&self) -> Needs {
        [Need::Rewards, Need::GreedyBaselines].into()
    }

    fn compute(&self, samples: &mut Vec<Sample>, _: &mut AdvantageContext<'_>) -> Result<()> {
        for sample in samples {
            let rewards = sample
                .token_rewards
                .iter()
                .zip(&sample.mask)
                .map(|(reward, &is_trained)| reward * f64::from(is_trained));
            let returns = super::token::discounted_sums(rewards, 1.0);
            let baseline = sample.greedy_reward;
            sample.set_advantages(returns.iter().map(|to_come| to_come - baseline));
            sample.returns = returns;
        }
        Ok(())
    }
}
