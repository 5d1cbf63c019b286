//! The metrics of a training round's completions.

use bevy_ecs::prelude::{Added, Query};
use tidepool_api::generation::{Completions, FinishReason, SlotUse};
use tidepool_api::world::{Metrics, PartOf};

use crate::pipeline::episode::{Episodes, Sequence};
use crate::pipeline::experience::{Experience, Rewarded, Usage};
use crate::reporting::metric_keys::{CUT_OFF, ENTROPY, GENERATED_TOKENS, LENGTH};

pub(super) fn measure_completions(
    rounds: Query<(&Experience, &Completions, Option<&Episodes>, &PartOf), Added<Rewarded>>,
    mut steps: Query<&mut Metrics>,
) {
    for (experience, Completions(groups), episodes, &PartOf(step)) in &rounds {
        if experience.usage != Usage::Training {
            continue;
        }
        let Ok(mut metrics) = steps.get_mut(step) else { continue };
        let key = |metric| experience.metric_key(metric);
        let mut episodes = episodes.iter().flat_map(|episodes| episodes.0.iter().flatten());
        for completion in groups.iter().flatten() {
            let mut tokens = completion.ids.len() as f64;
            let mut total_entropy = completion.total_entropy;
            if let Some(episode) = episodes.next() {
                let sequences = episode.sequences(completion);
                tokens = sequences.iter().map(Sequence::num_sampled).sum::<usize>() as f64;
                total_entropy = sequences.iter().map(|sequence| sequence.completion.total_entropy).sum();
                let turns: usize = sequences.iter().map(|sequence| sequence.turns.len()).sum();
                let tool_calls = episode.tool_calls as f64;
                metrics.average(key("episode/turns"), turns as f64, 1.0);
                let num_played = sequences.iter().filter(|sequence| !sequence.turns.is_empty()).count();
                metrics.average(key("episode/sequences"), num_played as f64, 1.0);
                metrics.average(key("episode/tool_calls"), tool_calls, 1.0);
                metrics.average(key("episode/failed_call_fraction"), episode.failed_calls as f64, tool_calls);
            }
            metrics.add(GENERATED_TOKENS, tokens);
            metrics.average(key(LENGTH), tokens, 1.0);
            metrics.average(key(CUT_OFF), f64::from(completion.finish_reason == FinishReason::Length), 1.0);
            metrics.average(key(ENTROPY), total_entropy, tokens);
        }
    }
}

pub(super) fn measure_slots(experience: &Experience, SlotUse { idle, all }: SlotUse, metrics: &mut Metrics) {
    if experience.usage == Usage::Training {
        metrics.average(experience.metric_key("timing/idle_slot_fraction"), idle as f64, all as f64);
    }
}
