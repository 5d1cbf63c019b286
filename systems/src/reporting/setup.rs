//! Measures set-up, and logs it at the first step.

use std::time::{Duration, Instant};

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::world::{AdvanceSystems, Metrics, Step, TickSystems, Whole, record_failure};

use super::setup_timing::{PREFIX, SetupTiming, phase_seconds};
use crate::pipeline::roles::{Critic, Policy, Reference, RewardModel, Role, Teacher};

/// Gives the first step a [`SetupTiming`] and its metrics.
#[derive(Resource, Debug, Clone)]
pub struct SetupTimingPlugin {
    /// When set-up began.
    pub started: Instant,
    /// The time to load the tokenizer, which is all that generation needs beyond the policy.
    pub generation_init: Duration,
    /// The time to find, download and check the weight files.
    pub weight_fetch: Duration,
}

impl Plugin for SetupTimingPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(
            Update,
            measure_setup
                .pipe(record_failure)
                .in_set(TickSystems::Advance)
                .after(AdvanceSystems::Train)
                .before(AdvanceSystems::Record),
        );
    }
}

fn measure_setup(
    mut commands: Commands,
    settings: Res<SetupTimingPlugin>,
    mut whole: Query<(Entity, &Step, &mut Metrics), Added<Whole>>,
) -> Result<()> {
    let Ok((entity, Step { is_first: true, opened, .. }, mut metrics)) = whole.single_mut() else { return Ok(()) };
    let workers = settings.generation_init + opened.elapsed();
    let total = settings.started.elapsed();
    let load_time = |phase| metrics.get(&format!("timing/{phase}_s"));
    let mut timing = SetupTiming::default();
    timing.set("generation_init_time_s", settings.generation_init.as_secs_f64())?;
    timing.set(
        "policy_init_time_s",
        [Policy::LOAD_PHASE, Reference::LOAD_PHASE].into_iter().filter_map(load_time).sum(),
    )?;
    timing.set("worker_setup_time_s", workers.as_secs_f64())?;
    timing.set("other_setup_time_s", total.saturating_sub(workers).as_secs_f64())?;
    timing.set("total_setup_time_s", total.as_secs_f64())?;
    timing.set_extra("weight_fetch_time_s", settings.weight_fetch.as_secs_f64());
    for (field, phase) in [("value_init_time_s", Critic::LOAD_PHASE), ("teacher_init_time_s", Teacher::LOAD_PHASE)] {
        load_time(phase).map_or(Ok(()), |seconds| timing.set(field, seconds))?;
    }
    for (name, phase) in
        [("reference_init_time_s", Reference::LOAD_PHASE), ("reward_model_init_time_s", RewardModel::LOAD_PHASE)]
    {
        load_time(phase).into_iter().for_each(|seconds| timing.set_extra(name, seconds));
    }

    let entries = timing.to_metrics();
    for (phase, seconds) in phase_seconds(entries.iter().map(|(key, &value)| (key.as_str(), value.into()))) {
        tracing::debug!(phase, seconds, "set-up");
    }
    for (key, value) in entries {
        metrics.set(format!("{PREFIX}/{key}"), value);
    }
    commands.entity(entity).insert(timing);
    Ok(())
}
