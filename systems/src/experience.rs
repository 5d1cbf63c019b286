//! An experience batch is an entity that gains these components, in this order. All index by group, then completion.
//!
//! | Component | Added by |
//! | --- | --- |
//! | [`Experience`], then [`Prompts`] | `PromptsPlugin`, `EvaluatePlugin` |
//! | `WeightVersion`, then [`Completions`] | `RolloutPlugin` |
//! | [`Rewarded`] | `RewardPlugin` |
//! | [`Advantages`] | `AdvantagePlugin` |
//! | [`Updates`] | `SplitPlugin` |
//! | [`Consumed`] | `TrainPlugin`, `EvaluatePlugin` |

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_algorithm::Totals;
use tidepool_data::{EncodedPrompt, Score};
pub use tidepool_rollout::Completions;
use tidepool_train::MicroBatch;
use tidepool_world::AdvanceSystems;

/// A batch of prompts and all that is derived from them.
#[derive(Component, Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Experience {
    /// The number of the step that it belongs to.
    pub step: u64,
    /// What it is for.
    pub usage: Usage,
}

/// What a batch is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// To be trained on.
    Training,
    /// To measure the policy on held-out prompts.
    Evaluation,
}

impl Experience {
    /// The phase under which the batch's work is timed. All of an evaluation counts as one.
    pub fn phase(&self, in_training: &'static str) -> &'static str {
        if self.usage == Usage::Training { in_training } else { "eval" }
    }
}

/// One prompt for each group.
#[derive(Component, Debug, Clone)]
pub struct Prompts(pub Arc<[EncodedPrompt]>);

/// Each completion's text and score.
#[derive(Component, Debug, Clone)]
pub struct Rewarded(pub Arc<[Vec<Verdict>]>);

/// One completion, as the rewards saw it.
#[derive(Debug, Clone)]
pub struct Verdict {
    /// Its text, without special tokens.
    pub text: String,
    /// Its rewards.
    pub score: Score,
}

/// Each completion's advantage. One with no reward has none, and takes no part in training.
#[derive(Component, Debug, Clone)]
pub struct Advantages(pub Vec<Vec<Option<f64>>>);

/// The optimizer updates that the batch is cut into, in order.
#[derive(Component, Debug)]
#[non_exhaustive]
pub struct Updates {
    /// The updates.
    pub all: Vec<UpdateBatch>,
    /// When no completion has a gradient, one to compare sampler and trainer on.
    pub probe: Option<Arc<MicroBatch>>,
}

/// The completions of one update.
#[derive(Debug)]
#[non_exhaustive]
pub struct UpdateBatch {
    /// Their size, including those that have no gradient.
    pub totals: Totals,
    /// Those that have one.
    pub micro_batches: Vec<ScoredMicroBatch>,
}

/// A micro-batch, and the resources in which earlier passes will have left their scores of it.
#[derive(Debug)]
#[non_exhaustive]
pub struct ScoredMicroBatch {
    /// The sequences.
    pub batch: Arc<MicroBatch>,
    /// Under the weights that the step began with, if those have changed by this update.
    pub old_scores: Option<Entity>,
    /// Under the reference model, if there is one.
    pub reference_scores: Option<Entity>,
}

/// The batch has served its purpose, and is despawned at the end of this tick's `Advance`.
#[derive(Component, Debug)]
pub struct Consumed;

/// Despawns consumed batches.
#[derive(Debug, Default)]
pub struct ExperiencePlugin;

impl Plugin for ExperiencePlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, retire_batches.in_set(AdvanceSystems::Retire));
    }
}

fn retire_batches(mut commands: Commands, batches: Query<Entity, With<Consumed>>) {
    for batch in &batches {
        commands.entity(batch).despawn();
    }
}
