//! Cuts a batch into updates, and those into micro-batches.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_algorithm::Totals;
use tidepool_data::EncodedPrompt;
use tidepool_rollout::Completion;
use tidepool_train::{MicroBatch, Sequence};
use tidepool_world::AdvanceSystems;

use crate::experience::{Advantages, Completions, Prompts, ScoredMicroBatch, UpdateBatch, Updates};

/// Turns [`Advantages`] into [`Updates`].
#[derive(Resource, Debug, Clone)]
pub struct SplitPlugin {
    /// How many updates share a batch's groups.
    pub updates_per_step: usize,
    /// The most tokens in a micro-batch's tree.
    pub micro_batch_tokens: usize,
    /// The longest completion.
    pub max_new_tokens: usize,
    /// Whether the loss gives a gradient to completions whose advantage is 0.
    pub keep_zero_advantages: bool,
}

impl Plugin for SplitPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(Update, split_batches.in_set(AdvanceSystems::Split));
    }
}

fn split_batches(
    mut commands: Commands,
    settings: Res<SplitPlugin>,
    batches: Query<(Entity, &Prompts, &Completions, &Advantages), Added<Advantages>>,
) {
    for (batch, Prompts(prompts), Completions(groups), Advantages(advantages)) in &batches {
        let first_group = |update| update * groups.len() / settings.updates_per_step;
        let updates = (0..settings.updates_per_step).map(|update| {
            let sequences = (first_group(update)..first_group(update + 1)).flat_map(|group| {
                let members = groups[group].iter().zip(&advantages[group]);
                members
                    .filter_map(move |(completion, &advantage)| Some(sequence(&prompts[group], completion, advantage?)))
            });
            settings.cut(sequences.collect())
        });
        let all: Vec<_> = updates.collect();
        let is_idle = all.iter().all(|update| update.micro_batches.is_empty());
        let probe = is_idle
            .then(|| MicroBatch::cut(vec![sequence(&prompts[0], &groups[0][0], 0.0)], usize::MAX).remove(0).into());
        commands.entity(batch).insert(Updates { all, probe });
    }
}

impl SplitPlugin {
    fn cut(&self, mut sequences: Vec<Sequence>) -> UpdateBatch {
        let tokens = sequences.iter().map(|sequence| sequence.completion().len()).sum();
        let totals = Totals { tokens, sequences: sequences.len(), max_new_tokens: self.max_new_tokens };
        sequences.retain(|sequence| self.keep_zero_advantages || sequence.advantage != 0.0);
        let unscored = |batch| ScoredMicroBatch { batch: Arc::new(batch), old_scores: None, reference_scores: None };
        UpdateBatch {
            totals,
            micro_batches: MicroBatch::cut(sequences, self.micro_batch_tokens).into_iter().map(unscored).collect(),
        }
    }
}

fn sequence(prompt: &EncodedPrompt, completion: &Completion, advantage: f64) -> Sequence {
    Sequence {
        tokens: [&prompt.ids[..], &completion.ids].concat(),
        sampled_logprobs: completion.logprobs.clone(),
        advantage,
    }
}
