//! Supplies, on a simulated pool, what kernels would have output. Each stand-in is the case that takes the most memory.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_data::Score;
use tidepool_rollout::{Completion, FinishReason};
use tidepool_train::{BatchSize, UpdateOutcome};
use tidepool_world::{AdvanceSystems, Job, PartOf, Step, TickSystems, Whole};

use crate::experience::{Completions, Consumed, Experience, Prompts, Rewarded, UpdateBatch, Updates, Usage, Verdict};
use crate::{RolloutPlugin, SplitPlugin};

/// Takes the place of the plugins for prompts, rewards and evaluation.
#[derive(Resource, Debug, Clone)]
pub struct StandInsPlugin {
    /// The prompts of every step.
    pub training: Prompts,
    /// The prompts of the evaluation that follows every step, if there is one.
    pub held_out: Option<Prompts>,
    /// How many tokens every training prompt starts with, such as those of a system message.
    pub common_prefix_tokens: usize,
}

impl Plugin for StandInsPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .add_systems(Update, start_batches.in_set(AdvanceSystems::Prompt))
            .add_systems(
                Update,
                assume_fullest_micro_batch
                    .in_set(TickSystems::Advance)
                    .after(AdvanceSystems::Split)
                    .before(AdvanceSystems::Score),
            )
            .add_observer(supply_outputs);
    }
}

fn start_batches(
    mut commands: Commands,
    settings: Res<StandInsPlugin>,
    step: Single<(Entity, Ref<Step>, Option<Ref<Whole>>)>,
) {
    let (entity, step, whole) = step.into_inner();
    let mut start = |usage, prompts: &Prompts| {
        commands.spawn((Experience { step: step.number, usage }, prompts.clone(), PartOf(entity)));
    };
    if step.is_added() && step.number > 0 {
        start(Usage::Training, &settings.training);
    } else if let Some(prompts) = settings.held_out.as_ref().filter(|_| whole.is_some_and(|whole| whole.is_added())) {
        start(Usage::Evaluation, prompts);
    }
}

/// Real completions of uneven length can pack a micro-batch fuller than these even ones do.
fn assume_fullest_micro_batch(
    batch: Single<(&mut Updates, &Prompts), Added<Updates>>,
    split: Res<SplitPlugin>,
    settings: Res<StandInsPlugin>,
) {
    let (mut updates, Prompts(prompts)) = batch.into_inner();
    let groups = prompts.len().div_ceil(updates.all.len());
    let longest_prompt = prompts.iter().map(|prompt| prompt.ids.len()).max().unwrap_or(0);
    let prompt_nodes = longest_prompt + (groups - 1) * (longest_prompt - settings.common_prefix_tokens);
    for UpdateBatch { totals, micro_batches } in &mut updates.all {
        if let Some(first) = micro_batches.first_mut().and_then(|scored| Arc::get_mut(&mut scored.batch)) {
            first.size = BatchSize::most(
                split.micro_batch_tokens,
                (longest_prompt, prompt_nodes),
                (totals.sequences, totals.max_new_tokens),
            );
        }
    }
}

fn supply_outputs(
    ended: On<Remove<Job>>,
    mut commands: Commands,
    jobs: Query<&Job>,
    batches: Query<(&Experience, &Prompts), Without<Completions>>,
    rollout: Res<RolloutPlugin>,
) {
    let Ok(&Job { phase, subject: Some(subject), .. }) = jobs.get(ended.entity) else { return };
    match batches.get(subject) {
        Ok((Experience { usage: Usage::Training, .. }, Prompts(prompts))) => {
            // Every completion runs to the limit, differs from its first token, and has a gradient.
            let (members, length) = (0..rollout.completions_per_prompt as u32, rollout.training.max_new_tokens);
            let completion = |id| Completion {
                ids: vec![id; length],
                logprobs: vec![0.0; length],
                total_entropy: 0.0,
                finish_reason: FinishReason::Length,
            };
            let verdict = |id| Verdict {
                text: String::new(),
                score: Score { total: Some(f64::from(id + 1).sqrt()), parts: Vec::new() },
            };
            let completions = Completions(vec![members.clone().map(completion).collect(); prompts.len()]);
            commands
                .entity(subject)
                .insert((completions, Rewarded(vec![members.map(verdict).collect(); prompts.len()].into())));
        }
        Ok(_) => {
            commands.entity(subject).insert(Consumed);
        }
        Err(_) if phase == "update" => {
            commands.entity(subject).insert(UpdateOutcome { grad_norm: 0.0, applied: true });
        }
        Err(_) => {}
    }
}
