//! The metrics of a scored round.

use tidepool_world::Metrics;

use super::{ENVIRONMENT, RewardPlugin, Round};
use crate::experience::{Usage, Verdict};
use crate::{RewardModel, Role};

pub(super) fn log(plugin: &RewardPlugin, round: &Round, groups: &[Vec<Verdict>], metrics: &mut Metrics) {
    let others = [round.episodes.as_ref().map(|_| ENVIRONMENT), plugin.judge.as_ref().map(|_| RewardModel::NAME)];
    let names = Vec::from_iter(plugin.rewards.names().iter().map(String::as_str).chain(others.into_iter().flatten()));
    let (total_key, prefix) = match round.experience.usage {
        _ if names.is_empty() => return,
        Usage::Evaluation => ("eval/reward", "eval"),
        Usage::Baseline => ("baseline/reward", "baseline"),
        _ => ("train/reward", "rewards"),
    };
    let mut average =
        |key: &str, value: Option<f64>| metrics.average(key, value.unwrap_or(0.0), f64::from(value.is_some()));
    let (part_keys, mut episodes) = (
        Vec::from_iter(names.iter().map(|name| format!("{prefix}/{name}"))),
        round.episodes.iter().flat_map(|all| all.0.iter().flatten()),
    );
    let (scores, mut unexplained) = (|| groups.iter().flatten().map(|verdict| &verdict.score), 0);
    for score in scores() {
        let has_broken_off = episodes.next().is_some_and(|episode| episode.failure.is_some());
        average(total_key, score.total);
        part_keys.iter().zip(&score.parts).for_each(|(key, &part)| average(key, part));
        for (key, value) in &score.extras {
            average(&format!("{prefix}/{key}"), value.as_f64().or(value.as_bool().map(f64::from)));
        }
        unexplained += usize::from(score.total.is_none() && score.failures.is_empty() && !has_broken_off);
    }
    if round.experience.usage == Usage::Evaluation {
        for (prompt, group) in round.scoring.prompts.0.iter().zip(groups) {
            let (source, k) = (format!("eval/source/{}", prompt.example.source), group.len());
            let is_right = |Verdict { score, .. }: &&Verdict| {
                // A penalty says nothing of what is right.
                let counts =
                    |index| index >= plugin.rewards.names().len() || plugin.rewards.settings(index).weight > 0.0;
                score.total.is_some()
                    && score
                        .parts
                        .iter()
                        .enumerate()
                        .find_map(|(index, part)| part.filter(|_| counts(index)))
                        .is_some_and(|part| part >= plugin.pass_threshold)
            };
            let share = group.iter().filter(is_right).count() as f64 / k as f64;
            group.iter().for_each(|verdict| average(&format!("{source}/reward"), verdict.score.total));
            average(&if k == 1 { format!("{source}/accuracy") } else { format!("{source}/avg@{k}") }, Some(share));
            average(&format!("{source}/pass@{k}"), (k > 1).then_some(share.ceil()));
        }
    }
    let failed_episodes =
        round.episodes.iter().flat_map(|all| all.0.iter().flatten()).filter(|episode| episode.failure.is_some());
    let failures = scores()
        .flat_map(|score| &score.failures)
        .map(|&(index, _)| names[index])
        .chain(failed_episodes.map(|_| ENVIRONMENT));
    failures.for_each(|name| metrics.add(format!("{prefix}/{name}/failures"), 1.0));
    if unexplained > 0 {
        tracing::warn!("{unexplained} of {} completions got no reward, and are left out", scores().count());
    }
}
