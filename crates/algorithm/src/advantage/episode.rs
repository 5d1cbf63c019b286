//! Advantages for episodes of several turns, each of which is a sample.

use anyhow::Result;

use super::function::{AdvantageContext, AdvantageFn, Advantages, built, take_groups};
use super::token::discounted_sums;
use crate::arguments::{arguments, finite, fraction, not_negative, one_of, positive};
use crate::statistics::{group_by, mean, moments};
use crate::{Need, Needs, Sample};

pub(super) fn register(registry: &mut Advantages) {
    registry.register("step_wise_grpo", |grpo: StepWiseGrpo| {
        positive("epsilon", grpo.epsilon)?;
        not_negative("std_threshold", grpo.std_threshold)?;
        one_of("std_cal_level", &grpo.std_cal_level, &["group", "batch"]).and(built(grpo))
    });
    registry.register("gigpo", |gigpo: Gigpo| {
        finite("omega", gigpo.omega)?;
        fraction("gamma", gigpo.gamma)?;
        positive("epsilon", gigpo.epsilon)?;
        one_of("fnorm", &gigpo.fnorm, &["none", "std"]).and(built(gigpo))
    });
}

arguments! {
    /// Every turn gets the score of its episode's last reward.
    struct StepWiseGrpo {
        epsilon: f64 = 1e-6,
        enable_step_norm: bool = false,
        std_threshold: Option<f64> = None,
        std_cal_level: String = "group".into(),
    }
}

impl AdvantageFn for StepWiseGrpo {
    fn needs(&self) -> Needs {
        [Need::Rewards, Need::Groups, Need::Turns].into()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        let num_samples = samples.len();
        let groups = Vec::from_iter(take_groups(samples).into_iter().map(|group| group_by(group, |sample| sample.run)));
        let last_rewards =
            |runs: &Vec<Vec<Sample>>| Vec::from_iter(runs.iter().flat_map(|run| run.last()).map(Sample::total_reward));
        let batch_deviation =
            (self.std_cal_level == "batch").then(|| moments(&Vec::from_iter(groups.iter().flat_map(last_rewards))).1);
        for runs in groups {
            let rewards = last_rewards(&runs);
            let (mean, deviation) = moments(&rewards);
            context.summarise_group("reward_mean", mean);
            context.summarise_group("reward_std", deviation);
            let is_skipped = self.std_threshold.is_some_and(|threshold| runs.len() == 1 || deviation <= threshold);
            context.metrics.average("skipped_group_ratio", is_skipped.into(), 1.0);
            for (mut run, reward) in runs.into_iter().zip(rewards).filter(|_| !is_skipped) {
                let turns = if self.enable_step_norm { run.len() as f64 } else { 1.0 };
                let score = (reward - mean) / (batch_deviation.unwrap_or(deviation) + self.epsilon) / turns;
                run.iter_mut().for_each(|sample| sample.set_score(score));
                samples.extend(run);
            }
        }
        context.metrics.add("experience_count", samples.len() as f64);
        context.metrics.add("filtered_count", (num_samples - samples.len()) as f64);
        Ok(())
    }
}

arguments! {
    /// Compares episodes within their group, and turns with those that start in the same state.
    struct Gigpo {
        omega: f64 = 1.0,
        gamma: f64 = 1.0,
        fnorm: String = "none".into(),
        epsilon: f64 = 1e-6,
    }
}

impl Gigpo {
    fn centre_and_scale(&self, values: &[f64]) -> (f64, f64) {
        let (mean, deviation) = moments(values);
        (mean, if self.fnorm == "std" { deviation } else { 1.0 })
    }
}

/// The reward of each of the `turns` of one episode.
fn turn_rewards(samples: &[Sample], turns: &[usize]) -> Vec<f64> {
    let has_step_rewards = turns.iter().any(|&row| samples[row].step_reward.is_some());
    let own = |&row: &usize| match samples[row].step_reward {
        _ if !has_step_rewards && turns.last() == Some(&row) => samples[row].reward,
        reward => reward.unwrap_or(0.0),
    };
    // What the token rewards have beyond the reward is the KL penalty.
    turns.iter().map(|row| own(row) + (samples[*row].total_reward() - samples[*row].reward)).collect()
}

impl AdvantageFn for Gigpo {
    fn needs(&self) -> Needs {
        [Need::Rewards, Need::Groups, Need::Turns].into()
    }

    fn compute(&self, samples: &mut Vec<Sample>, context: &mut AdvantageContext<'_>) -> Result<()> {
        let [mut by_episode, mut by_state, mut to_come] = [(); 3].map(|()| vec![0.0; samples.len()]);
        for group in group_by(0..samples.len(), |&row| samples[row].group) {
            let mut runs = group_by(group, |&row| samples[row].run);
            let totals = Vec::from_iter(runs.iter_mut().map(|turns| {
                turns.sort_by_key(|&row| samples[row].turn);
                let rewards = turn_rewards(samples, turns);
                turns
                    .iter()
                    .zip(discounted_sums(rewards.iter().copied(), self.gamma))
                    .for_each(|(&row, sum)| to_come[row] = sum);
                rewards.iter().sum()
            }));
            let (centre, scale) = self.centre_and_scale(&totals);
            context.metrics.summarise("gigpo/episode_reward_mean", centre);
            context.metrics.summarise("gigpo/episode_reward_std", scale);
            for (turns, total) in runs.iter().zip(totals) {
                turns.iter().for_each(|&row| by_episode[row] = (total - centre) / (scale + self.epsilon));
            }
        }
        let anchors = group_by((0..samples.len()).filter(|&row| samples[row].state_hash.is_some()), |&row| {
            &samples[row].state_hash
        });
        let shared = Vec::from_iter(anchors.iter().filter(|rows| rows.len() > 1));
        for rows in &shared {
            let (centre, scale) = self.centre_and_scale(&Vec::from_iter(rows.iter().map(|&row| to_come[row])));
            rows.iter().for_each(|&row| by_state[row] = (to_come[row] - centre) / (scale + self.epsilon));
        }
        let mean_size = |scores: &[f64]| mean(&Vec::from_iter(scores.iter().map(|score| score.abs())));
        for (key, value) in [
            ("gigpo/anchor_groups_total", anchors.len() as f64),
            ("gigpo/anchor_groups_size_gt1", shared.len() as f64),
            ("gigpo/anchor_group_hit_ratio", shared.len() as f64 / anchors.len().max(1) as f64),
            ("gigpo/mean_abs_A_E", mean_size(&by_episode)),
            ("gigpo/mean_abs_A_S", mean_size(&by_state)),
            ("experience_count", samples.len() as f64),
        ] {
            context.metrics.add(key, value);
        }
        samples
            .iter_mut()
            .zip(0..)
            .for_each(|(sample, row)| sample.set_score(by_episode[row] + self.omega * by_state[row]));
        Ok(())
    }
}
