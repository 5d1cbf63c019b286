//! Starts each step's training batch.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use serde::{Deserialize, Serialize};
use tidepool_data::PromptStream;
use tidepool_device::RegisterKernel;
use tidepool_world::{AdvanceSystems, Host, Job, PartOf, Stage, Step};

use crate::SaveResource;
use crate::experience::{Experience, Prompts, Usage};

/// Takes the next prompts of the training data for each step.
pub struct PromptsPlugin {
    /// The training data.
    pub stream: Arc<PromptStream>,
    /// How many prompts a step takes.
    pub prompts_per_step: usize,
}

struct TakePrompts {
    position: u64,
}

/// Where the stream stood after a batch was taken.
#[derive(Component)]
struct TakenUpTo(u64);

/// How many rows of the training data have been used, across epochs.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct StreamPosition(u64);

impl Plugin for PromptsPlugin {
    fn build(&self, app: &mut App) {
        let (stream, count) = (self.stream.clone(), self.prompts_per_step);
        app.register_kernel(move |&TakePrompts { position }, context| {
            let (prompts, next) = stream.take(position, count)?;
            context.output((Prompts(prompts.into()), TakenUpTo(next)));
            Ok(())
        });
        app.init_resource::<StreamPosition>()
            .save_resource::<StreamPosition>("data_position")
            .add_systems(Update, (follow_stream, start_batch).chain().in_set(AdvanceSystems::Prompt));
    }
}

fn follow_stream(taken: Single<&TakenUpTo, Added<TakenUpTo>>, mut position: ResMut<StreamPosition>) {
    position.0 = taken.0;
}

fn start_batch(
    mut commands: Commands,
    opened: Single<(Entity, &Step), Added<Step>>,
    position: Res<StreamPosition>,
    host: Single<Entity, With<Host>>,
) {
    let (step, &Step { number, is_first: false, .. }) = *opened else { return };
    let batch = commands.spawn((Experience { step: number, usage: Usage::Training }, PartOf(step))).id();
    commands.spawn((
        Job::new("prompts", *host, [Stage::new(TakePrompts { position: position.0 })]).about(batch),
        PartOf(step),
    ));
}
