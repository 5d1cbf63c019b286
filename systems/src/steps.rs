//! Opens each step when the one before has nothing left to wait for.

use bevy_app::{App, AppExit, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_world::{AdvanceSystems, Finished, Metrics, Parts, Step, Trained, Waker};

/// Runs steps 0 to `last_step`, then ends the run.
#[derive(Resource, Debug, Clone)]
pub struct StepsPlugin {
    /// The number of the last step.
    pub last_step: u64,
}

impl Plugin for StepsPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(Update, advance_step.in_set(AdvanceSystems::Step));
    }
}

/// Makes one change in a tick, so that other systems can give the step parts before it moves on.
fn advance_step(
    mut commands: Commands,
    settings: Res<StepsPlugin>,
    mut steps: Query<(Entity, &Step, &mut Metrics, Has<Parts>, Has<Trained>, Has<Finished>)>,
    waker: Res<Waker>,
    mut exit: MessageWriter<AppExit>,
) {
    let open = |number| Step::new(number, number == settings.last_step);
    let Ok((entity, step, mut metrics, has_parts, is_trained, is_finished)) = steps.single_mut() else {
        commands.spawn(open(0));
        return waker.wake();
    };
    if has_parts {
        return;
    }
    if !is_trained {
        if step.number > 0 {
            metrics.add("timing/step_s", step.opened.elapsed().as_secs_f64());
        }
        commands.entity(entity).insert(Trained);
    } else if !is_finished {
        commands.entity(entity).insert(Finished);
    } else if step.is_last {
        exit.write(AppExit::Success);
    } else {
        commands.entity(entity).despawn();
        commands.spawn(open(step.number + 1));
    }
    waker.wake();
}
