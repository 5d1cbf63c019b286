//! The forward passes whose results the host needs: for advantages, and for a reward model's rewards.

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::algorithm::{Need, Needs};
use tidepool_api::train::SimulationScale;
use tidepool_api::world::{AdvanceSystems, Cadence, PartOf, record_failure};

use super::experience::{Experience, Samples};
use super::scoring::{ScoreRequest, Scoring};

/// A round's completions in the reward model's tokens. Each sample has one target, whose value is its score.
#[derive(Component, Debug, Clone)]
pub(crate) struct RewardModelSamples(pub Samples);

/// Gives [`Samples`] their [`Scored`](super::experience::Scored) columns.
#[derive(Resource, Debug, Clone)]
pub struct ScorePlugin {
    /// The columns that are needed before a batch can be split.
    pub needs: Needs,
}

impl Plugin for ScorePlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .add_systems(Update, score_with_reward_model.pipe(record_failure).in_set(AdvanceSystems::Reward))
            .add_systems(Update, score_samples.pipe(record_failure).in_set(AdvanceSystems::Score));
    }
}

fn score_samples(
    mut scoring: Scoring,
    settings: Res<ScorePlugin>,
    batches: Query<(Entity, &Samples, &Experience, &SimulationScale, &PartOf), Added<Samples>>,
) -> Result<()> {
    for (batch, samples, &experience, &scale, &step) in &batches {
        // A sample has its reward already, and some needs, such as groups, are no columns.
        let is_column = |&need: &Need| need != Need::Rewards && scoring.can_fill(need);
        let columns: Needs = settings.needs.iter().copied().filter(is_column).collect();
        scoring.request(batch, step, &ScoreRequest::new(samples.clone(), columns).of_batch(experience, scale))?;
    }
    Ok(())
}

fn score_with_reward_model(
    mut scoring: Scoring,
    rounds: Query<(Entity, &RewardModelSamples, &Experience, &SimulationScale, &PartOf), Added<RewardModelSamples>>,
) -> Result<()> {
    for (round, RewardModelSamples(samples), &experience, &scale, &step) in &rounds {
        // A plan gives completions even to a rank that generates none, and that has no reward model.
        let columns = Needs::from_iter(scoring.can_fill(Need::Rewards).then_some(Need::Rewards));
        let request = ScoreRequest::new(samples.clone(), columns).in_phases_of_models().cadence(Cadence::EveryRound);
        scoring.request(round, step, &request.of_batch(experience, scale))?;
    }
    Ok(())
}
