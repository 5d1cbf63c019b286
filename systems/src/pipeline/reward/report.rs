//! The metrics of a scored round.

use tidepool_api::world::Metrics;

use super::accuracy::Accuracy;
use super::round::Round;
use super::settings::RewardPlugin;
use crate::pipeline::experience::{ScoredCompletion, Usage};
use crate::reporting::metric_keys::{HELD_OUT_REWARD, REWARD};

pub(super) fn log(plugin: &RewardPlugin, round: &Round, groups: &[Vec<ScoredCompletion>], metrics: &mut Metrics) {
    let names = plugin.part_names();
    let (total_key, prefix) = match round.experience.usage {
        _ if names.is_empty() => return,
        Usage::Evaluation => (HELD_OUT_REWARD, "eval"),
        Usage::Baseline => ("baseline/reward", "baseline"),
        _ => (REWARD, "rewards"),
    };
    let total_key = &round.experience.metric_key(total_key);
    let prefix = round.experience.metric_key(prefix);
    let mut average =
        |key: &str, value: Option<f64>| metrics.average(key, value.unwrap_or(0.0), f64::from(value.is_some()));
    let part_keys = Vec::from_iter(names.iter().map(|name| format!("{prefix}/{name}")));
    let scores = || groups.iter().flatten().map(|scored| &scored.score);
    let mut episodes = round.episodes.iter().flat_map(|all| all.0.iter().flatten());
    let mut unexplained = 0;
    for score in scores() {
        let has_broken_off = episodes.next().is_some_and(|episode| episode.failure.is_some());
        average(total_key, score.total);
        part_keys.iter().zip(&score.parts).for_each(|(key, &part)| average(key, part));
        for (key, value) in &score.extras {
            average(&format!("{prefix}/{key}"), value.as_f64().or(value.as_bool().map(f64::from)));
        }
        unexplained += usize::from(score.total.is_none() && score.outages.is_empty() && !has_broken_off);
    }
    if round.experience.usage == Usage::Evaluation {
        let accuracy = Accuracy::new(plugin, &names, scores());
        for (prompt, group) in round.scoring.prompts.0.iter().zip(groups) {
            let source = format!("eval/source/{}", prompt.example.source);
            for ScoredCompletion { score, .. } in group {
                average(&format!("{source}/reward"), score.total);
                for (name, &part) in names.iter().zip(&score.parts) {
                    average(&format!("{source}/rewards/{name}"), part);
                }
            }
            let share = accuracy.share_right(&prompt.example, group.iter().map(|scored| &scored.score));
            match group.len() {
                1 => average(&format!("{source}/accuracy"), share),
                k => {
                    average(&format!("{source}/avg@{k}"), share);
                    average(&format!("{source}/pass@{k}"), share.map(f64::ceil));
                }
            }
        }
    }
    let mut count = |name: &str, kind: &str| metrics.add(format!("{prefix}/{name}/{kind}"), 1.0);
    for score in scores() {
        score.failures.iter().for_each(|&(index, _)| count(names[index], "failures"));
        score.outages.iter().for_each(|&(index, _)| count(names[index], "outages"));
    }
    for episode in round.episodes.iter().flat_map(|all| all.0.iter().flatten()) {
        if let Some(name) = plugin.episode_part.filter(|_| episode.failure.is_some()) {
            count(name, if episode.is_outage { "outages" } else { "failures" });
        }
    }
    if unexplained > 0 {
        tracing::warn!("{unexplained} of {} completions got no reward, and are left out", scores().count());
    }
}
