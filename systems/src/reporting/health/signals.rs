//! The signs of a run that is not learning, each with its threshold and its advice.

use serde::{Deserialize, Serialize};

use super::history::{History, WINDOW};
use super::settings::HealthPlugin;
use crate::reporting::metric_keys::{CUT_OFF, ENTROPY, KL_LOSS, KL_PENALTY, LENGTH, REWARD, WITHOUT_SIGNAL};

const MOST_CUT_OFF: f64 = 0.5;
const MOST_WITHOUT_SIGNAL: f64 = 0.8;
/// A weak model starts above both of those shares and still learns. So a share is reported at once only if it is over
/// this one, and otherwise when it has not mended itself.
const NEARLY_ALL: f64 = 0.98;
/// How many steps it takes until the first steps and the latest can be compared.
const STEPS_TO_SHOW_PROGRESS: usize = 2 * WINDOW;
/// A share that has fallen by less than this is not mending itself.
const LEAST_PROGRESS: f64 = 0.05;
/// After this many steps, a high share is reported even if the run is improving.
const STEPS_OF_PATIENCE: usize = 25;
/// Entropy has collapsed if it is below this many nats, and below this share of what it began with.
const LEAST_ENTROPY: f64 = 0.05;
const LEAST_SHARE_OF_ENTROPY: f64 = 0.1;
/// The KL above which the policy has run away, in nats for each token.
const MOST_KL: f64 = 2.0;
const MOST_GROWTH_IN_LENGTH: f64 = 2.0;
/// Longer completions are welcome if they earn more, until this share of them is cut off.
const CUT_OFF_AS_LENGTH_GROWS: f64 = 0.25;
/// A fall in held-out reward counts if it is over this many standard errors, and over this share of the best.
const STANDARD_ERRORS_OF_A_FALL: f64 = 3.0;
const SHARE_OF_A_FALL: f64 = 0.05;

/// A sign that a run is not learning what it should.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Signal {
    /// Every completion has had the same reward.
    ConstantReward,
    /// Most completions end at the limit on length.
    CutOff,
    /// In most groups, all completions have the same reward.
    GroupsWithoutSignal,
    /// Sampling has almost no randomness left.
    EntropyCollapse,
    /// The policy is far from its reference.
    RunawayKl,
    /// Completions have grown much longer, to no purpose or up to the limit.
    RunawayLength,
    /// Held-out reward has fallen while training reward rose.
    HeldOutFalling,
}

impl Signal {
    pub(super) const ALL: [Self; 7] = [
        Self::ConstantReward,
        Self::CutOff,
        Self::GroupsWithoutSignal,
        Self::EntropyCollapse,
        Self::RunawayKl,
        Self::RunawayLength,
        Self::HeldOutFalling,
    ];

    /// What to tell the user, if `history` shows this sign.
    pub(super) fn check(self, history: &History, settings: &HealthPlugin) -> Option<String> {
        let has_window = history.steps >= WINDOW;
        let has_trend = history.steps >= STEPS_TO_SHOW_PROGRESS;
        match self {
            Self::ConstantReward if settings.learns_from_rewards && has_window => constant_reward(history),
            Self::CutOff if settings.learns_from_rewards && has_window => cut_off(history),
            Self::GroupsWithoutSignal if settings.compares_groups && has_window => groups_without_signal(history),
            Self::EntropyCollapse => entropy_collapse(history),
            Self::RunawayKl => runaway_kl(history),
            Self::RunawayLength if settings.learns_from_rewards && has_trend => runaway_length(history),
            Self::HeldOutFalling => held_out_falling(history),
            _ => None,
        }
    }
}

fn constant_reward(history: &History) -> Option<String> {
    let rewards = history.training_rewards.filter(|rewards| rewards.lowest == rewards.highest && rewards.count > 1)?;
    Some(format!(
        "rewards never vary: all {} completions have got {}, so there is nothing to learn from. Read rollouts.jsonl to \
         see whether `rewards` can tell a good completion from a bad one, and whether the prompts are too hard or too easy",
        rewards.count, rewards.lowest
    ))
}

/// The latest mean of the share `key`, if it is over `most` and training is not bringing it down.
fn lasting_share(history: &History, key: &str, most: f64) -> Option<f64> {
    let share = history.latest_mean(key, WINDOW).filter(|&share| share > most)?;
    let has_fallen = share < history.first_mean(key, WINDOW)? - LEAST_PROGRESS;
    let earns_more = history.latest_mean(REWARD, WINDOW) > history.first_mean(REWARD, WINDOW);
    let is_stuck = history.steps >= STEPS_TO_SHOW_PROGRESS && !has_fallen && !earns_more;
    (share > NEARLY_ALL || is_stuck || history.steps >= STEPS_OF_PATIENCE).then_some(share)
}

fn cut_off(history: &History) -> Option<String> {
    let share = lasting_share(history, CUT_OFF, MOST_CUT_OFF)?;
    Some(format!(
        "most completions are cut off: {:.0}% reach the limit on length, so rewards see unfinished text. Raise \
         `rollout.max_new_tokens` and any `environment.max_turn_tokens`, or end them with `rollout.stop`",
        100.0 * share
    ))
}

fn groups_without_signal(history: &History) -> Option<String> {
    let share = lasting_share(history, WITHOUT_SIGNAL, MOST_WITHOUT_SIGNAL)?;
    let reward = history.latest_mean(REWARD, WINDOW)?;
    Some(format!(
        "most groups have no signal: in {:.0}% of them all rewards are equal, at a mean of {reward:.3}. Raise \
         `rollout.completions_per_prompt`, or use prompts that the model gets right only some of the time",
        100.0 * share
    ))
}

fn entropy_collapse(history: &History) -> Option<String> {
    let before = history.first_mean(ENTROPY, 1)?;
    let now = history.latest_mean(ENTROPY, 2)?;
    (now < LEAST_ENTROPY && now < LEAST_SHARE_OF_ENTROPY * before).then(|| {
        format!(
            "entropy has collapsed from {before:.2} to {now:.3}, so the model no longer tries anything new. Lower \
             `policy.optimizer.lr`, or set `algorithm.entropy_loss.args.entropy_coef`"
        )
    })
}

fn runaway_kl(history: &History) -> Option<String> {
    let of_part = |key, part| Some((history.latest_mean(key, 2).filter(|&kl| kl > MOST_KL)?, part));
    let (kl, part) = of_part(KL_LOSS, "kl_loss").or(of_part(KL_PENALTY, "kl_penalty"))?;
    Some(format!(
        "KL has run away to {kl:.1}, so the policy is far from the model that it began as. Lower \
         `policy.optimizer.lr`, or raise `algorithm.{part}.args.kl_coef`"
    ))
}

fn runaway_length(history: &History) -> Option<String> {
    let [before, now] = history.before_and_after(LENGTH)?;
    let earns_more = history.before_and_after(REWARD).is_some_and(|[before, now]| now > before);
    let nears_limit = history.before_and_after(CUT_OFF).is_some_and(|[_, now]| now >= CUT_OFF_AS_LENGTH_GROWS);
    (now >= MOST_GROWTH_IN_LENGTH * before && (nears_limit || !earns_more)).then(|| {
        format!(
            "length has run away from {before:.0} to {now:.0} tokens. If longer is not better, add a `length` reward with \
             a negative `weight`, or set `algorithm.reward_shaping.name` to `overlong`"
        )
    })
}

fn held_out_falling(history: &History) -> Option<String> {
    let best = history.best_evaluation?;
    let last = history.last_evaluation?;
    let training_before = best.training_reward?;
    let training_now = last.training_reward?;
    let error_of_difference = best.standard_error.hypot(last.standard_error);
    let noise = (STANDARD_ERRORS_OF_A_FALL * error_of_difference).max(SHARE_OF_A_FALL * best.held_out_reward.abs());
    (last.held_out_reward < best.held_out_reward - noise && training_now > training_before).then(|| {
        format!(
            "held-out reward is falling while training reward rises: since step {}, from {:.3} to {:.3}, against \
             {training_before:.3} to {training_now:.3}. The model may be overfitting, or exploiting the reward. Read \
             rollouts.jsonl, and set `checkpoint.keep_best` or lower `steps`",
            best.step, best.held_out_reward, last.held_out_reward
        )
    })
}
