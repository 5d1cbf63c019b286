//! Opens each step when the one before has nothing left to wait for.

use std::ops::RangeInclusive;

use bevy_app::{App, AppExit, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::world::{
    AdvanceSystems, Evaluated, Finished, Metrics, MidUpdate, Parts, Step, Trained, Waker, Whole,
};

use crate::reporting::metric_keys::{GENERATED_TOKENS, PUSH_SECONDS, STEP_SECONDS};

/// Runs the steps, then ends the run.
#[derive(Resource, Debug, Clone)]
pub struct StepsPlugin {
    /// The numbers of the steps. The first step only loads.
    pub steps: RangeInclusive<u64>,
}

impl Plugin for StepsPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(Update, advance_step.in_set(AdvanceSystems::Step));
    }
}

/// Makes one change in a tick, so that other systems can give the step parts before it moves on.
pub(crate) fn advance_step(
    mut commands: Commands,
    settings: Res<StepsPlugin>,
    mut steps: Query<(
        Entity,
        &Step,
        &mut Metrics,
        Has<Parts>,
        (Has<Trained>, Has<Whole>, Has<Evaluated>, Has<Finished>),
    )>,
    waker: Res<Waker>,
    mut exit: MessageWriter<AppExit>,
) {
    let Ok((entity, step, mut metrics, has_parts, (is_trained, is_whole, is_evaluated, is_finished))) =
        steps.single_mut()
    else {
        commands.spawn(Step::new(*settings.steps.start(), &settings.steps));
        return waker.wake();
    };
    if has_parts {
        return;
    }
    let is_resumed = step.is_first && step.number > 0;
    if !is_trained && !is_resumed {
        if step.number > 0 {
            let seconds = step.opened.elapsed().as_secs_f64();
            metrics.add(STEP_SECONDS, seconds);
            if let Some(tokens) = metrics.get(GENERATED_TOKENS) {
                metrics.add("timing/tokens_per_s", tokens / seconds);
            }
        }
        commands.entity(entity).insert(Trained);
    } else if !is_whole {
        if let Some(seconds) = metrics.get(PUSH_SECONDS).filter(|_| !step.is_first) {
            metrics.add(STEP_SECONDS, seconds);
        }
        commands.entity(entity).insert(Whole);
        commands.remove_resource::<MidUpdate>();
    } else if !is_evaluated {
        commands.entity(entity).insert(Evaluated);
    } else if !is_finished {
        commands.entity(entity).insert(Finished);
    } else if step.is_last {
        exit.write(AppExit::Success);
    } else {
        commands.entity(entity).despawn();
        commands.spawn(Step::new(step.number + 1, &settings.steps));
    }
    waker.wake();
}
