//! Reads the training data as steps ask for it.

use std::sync::Arc;

use anyhow::Context;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{
    Added, Commands, Component, Entity, IntoScheduleConfigs, Query, ResMut, Resource, Single, With,
};
use serde::{Deserialize, Serialize};
use tidepool_api::config::input_error;
use tidepool_api::data::{PromptBatch, PromptStream};
use tidepool_api::device::RegisterKernel;
use tidepool_api::world::{AdvanceSystems, Cadence, Host, Job, PartOf, Stage, Stop};

use super::experience::{Experience, PromptRequest, Prompts, RepeatedRows, RowPositions, Usage};
use crate::checkpoint::state::SaveResource;

/// Answers each [`PromptRequest`] with the next rows. A row that cannot be used makes the run save and stop.
#[derive(Clone)]
pub struct PromptsPlugin {
    /// The training data.
    pub training: Arc<PromptStream>,
    /// The demonstrations, if any are mixed in.
    pub expert: Option<Arc<PromptStream>>,
}

struct TakePrompts {
    usage: Usage,
    repeated: Vec<u64>,
    position: u64,
    count: usize,
}

/// Where the stream stood after a round's prompts were taken.
#[derive(Component)]
struct TakenUpTo(u64);

/// How many rows of the training data have been used, across epochs.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct StreamPosition(u64);

/// How many rows of the demonstrations have been used.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct ExpertPosition(u64);

impl Plugin for PromptsPlugin {
    fn build(&self, app: &mut App) {
        let Self { training, expert } = self.clone();
        let stop = app.world().resource::<Stop>().clone();
        app.register_kernel(move |TakePrompts { usage, repeated, position, count }, context| {
            let stream = if *usage == Usage::Expert {
                expert.as_ref().context("`data.expert` names no file")?
            } else {
                &training
            };
            let mut prompts = Vec::new();
            let mut take = |position, count| {
                let mut batch = stream.take(position, count)?;
                if let Some(error) = &batch.refusal {
                    stop.fail_with(format!("{error:#}"), |reason| input_error!("{reason}"));
                }
                prompts.append(&mut batch.prompts);
                anyhow::Ok(batch)
            };
            for &position in repeated {
                take(position, 1)?;
            }
            let PromptBatch { positions, next_position, .. } = take(*position, *count)?;
            let positions = RowPositions([repeated.clone(), positions].concat());
            context.output((Prompts(prompts.into()), positions, TakenUpTo(next_position)));
            Ok(())
        });
        app.init_resource::<StreamPosition>()
            .init_resource::<ExpertPosition>()
            .save_resource::<StreamPosition>("data_position")
            .save_resource::<ExpertPosition>("expert_position")
            .add_systems(Update, read_streams.in_set(AdvanceSystems::Prompt));
    }
}

/// A step has one request at a time, so each starts where the one before ended.
fn read_streams(
    mut commands: Commands,
    taken: Query<(&Experience, &TakenUpTo), Added<TakenUpTo>>,
    requests: Query<(Entity, &Experience, &PromptRequest, Option<&RepeatedRows>, &PartOf), Added<PromptRequest>>,
    mut training: ResMut<StreamPosition>,
    mut expert: ResMut<ExpertPosition>,
    host: Single<Entity, With<Host>>,
) {
    for (experience, &TakenUpTo(next)) in &taken {
        *if experience.usage == Usage::Expert { &mut expert.0 } else { &mut training.0 } = next;
    }
    for (round, &Experience { usage, .. }, &PromptRequest(count), repeated, &step) in &requests {
        let repeated = repeated.map(|rows| rows.0.clone()).unwrap_or_default();
        let position = if usage == Usage::Expert { expert.0 } else { training.0 };
        commands.spawn((
            Job::new("prompts", *host, [Stage::new(TakePrompts { usage, repeated, position, count })])
                .cadence(Cadence::EveryRound)
                .about(round),
            step,
        ));
    }
}
