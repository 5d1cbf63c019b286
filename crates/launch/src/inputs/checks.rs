//! Checks of settings that need more than the config alone to judge.

use std::collections::BTreeSet;

use anyhow::Result;
use tidepool_algorithm::Objective;
use tidepool_config::{Run, Schema, setting_error, unknown_name};
use tidepool_model::Architecture;
use tidepool_reward::Rewards;
use tidepool_systems::{RewardModel, Role};
use tidepool_world::ResourceKind;

use super::user_code::episode_part;

/// Checks the kinds in `devices.pin` and `devices.offload`. `others` are the kinds that plugins add.
pub fn check_kinds(run: &Run, others: &[ResourceKind]) -> Result<()> {
    let known = Vec::from_iter(BTreeSet::from_iter(ResourceKind::BUILT_IN.iter().chain(others).map(|kind| kind.0)));
    for (path, kinds) in [("devices.pin", &run.devices.pin), ("devices.offload", &run.devices.offload)] {
        if let Some(kind) = kinds.iter().find(|kind| !known.contains(&kind.as_str())) {
            return Err(setting_error!(path, "{}", unknown_name("kind of resource", kind, &known)));
        }
    }
    match run.devices.pin.iter().find(|kind| run.devices.offload.contains(kind)) {
        Some(kind) => Err(setting_error!("devices.offload", "`{kind}` is also in `devices.pin`; remove it from one")),
        None => Ok(()),
    }
}

/// Checks that evaluations give the metric by which the best checkpoints are kept.
pub fn check_best_metric(run: &Run, objective: &Objective, rewards: &Rewards) -> Result<()> {
    let mut names: Vec<&str> =
        rewards.names().iter().map(AsRef::as_ref).chain(run.reward_model.as_ref().map(|_| RewardModel::NAME)).collect();
    names.extend(episode_part(run));
    names.push(if run.has_rewards() { "reward" } else { "loss" });
    names.extend((objective.schema == Schema::Preferences && !run.has_rewards()).then_some("accuracy"));
    let known = Vec::from_iter(names.iter().map(|name| format!("eval/{name}")));
    let name = &run.checkpoint.best_metric;
    if run.checkpoint.keep_best == 0 {
        Ok(())
    } else if !run.data.has_eval() {
        Err(setting_error!(
            "checkpoint.keep_best",
            "needs evaluations to choose by; name held-out files in `data.eval`"
        ))
    } else if !known.contains(name) {
        Err(setting_error!(
            "checkpoint.best_metric",
            "{}",
            unknown_name("metric", name, &Vec::from_iter(known.iter().map(String::as_str)))
        ))
    } else if name == "eval/loss" && !run.checkpoint.best_is_lowest {
        Err(setting_error!(
            "checkpoint.best_is_lowest",
            "must be true for a loss, or the worst checkpoints would be kept"
        ))
    } else {
        Ok(())
    }
}

pub fn check_chat_template(run: &Run) -> Result<()> {
    let Some(path) = &run.data.chat_template else { return Ok(()) };
    std::fs::read(path).map(drop).map_err(|error| {
        setting_error!("data.chat_template", "cannot read {}: {error}; give the path of a Jinja file", path.display())
    })
}

pub fn check_stop_ids(run: &Run, vocabulary: i64) -> Result<()> {
    match run.rollout.stop_token_ids.iter().find(|&&id| i64::from(id) >= vocabulary) {
        Some(id) => Err(setting_error!(
            "rollout.stop_token_ids",
            "{id} is not a token; this model's ids are below {vocabulary}"
        )),
        None => Ok(()),
    }
}

/// Refuses a balance loss that would have no routes to count the experts' load from.
pub fn check_balance_loss(run: &Run, objective: &Objective, policy: &Architecture) -> Result<()> {
    let problem = if policy.expert_counts.is_none() {
        "the policy is no mixture of experts"
    } else if objective.schema != Schema::Rollouts || run.has_server() || !run.train.replay_routes {
        "it counts the routes that the built-in engine records under `train.replay_routes`, and this run has none"
    } else {
        return Ok(());
    };
    if run.train.balance_loss_coef > 0.0 {
        Err(setting_error!("train.balance_loss_coef", "{problem}; remove it"))
    } else {
        Ok(())
    }
}
