//! Compares the completions of each group.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_algorithm::AdvantageFn;
use tidepool_world::{AdvanceSystems, Metrics, PartOf};

use crate::experience::{Advantages, Experience, Rewarded, Usage};

/// Turns a training batch's [`Rewarded`] into [`Advantages`].
#[derive(Resource, Clone)]
pub struct AdvantagePlugin {
    /// The advantage function.
    pub function: Arc<dyn AdvantageFn>,
}

impl Plugin for AdvantagePlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(Update, compute_advantages.in_set(AdvanceSystems::Advantage));
    }
}

fn compute_advantages(
    mut commands: Commands,
    settings: Res<AdvantagePlugin>,
    batches: Query<(Entity, &Experience, &Rewarded, &PartOf), Added<Rewarded>>,
    mut steps: Query<&mut Metrics>,
) {
    for (batch, experience, Rewarded(groups), &PartOf(step)) in &batches {
        let (Usage::Training, Ok(mut metrics)) = (experience.usage, steps.get_mut(step)) else { continue };
        let advantages = groups.iter().map(|group| {
            let rewards: Vec<f64> = group.iter().filter_map(|verdict| verdict.score.total).collect();
            metrics.average(
                "train/zero_variance_fraction",
                f64::from(rewards.iter().all(|&reward| reward == rewards[0])),
                1.0,
            );
            let mut advantages = settings.function.advantages(&rewards).into_iter();
            group.iter().map(|verdict| verdict.score.total.and_then(|_| advantages.next())).collect()
        });
        commands.entity(batch).insert(Advantages(advantages.collect()));
    }
}
