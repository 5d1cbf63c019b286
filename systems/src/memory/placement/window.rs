//! Keeps a device supplied with stages, while no more of them exist than it needs to stay busy.

use bevy_ecs::prelude::{Commands, Entity, Mut, Query, With};
use tidepool_api::world::{Deferred, InFlight, Job, JobProgress, Stage};

/// How many stages are made and placed at a time.
const WINDOW_STAGES: usize = 2048;
/// The next window is made when the device has fewer than this left to run.
const FEWEST_STAGES_AHEAD: usize = WINDOW_STAGES / 2;

/// How many of a queue's `unplaced` stages may be placed now. None if none of them is deferred.
///
/// The part before the deferred stages waits for the next window. It shows what those will use, so that eviction
/// chooses as it would with the whole queue in view.
pub(super) fn num_placeable<'a>(unplaced: impl Iterator<Item = &'a Stage>) -> Option<usize> {
    first_deferred(unplaced).map(|(index, deferred)| index.saturating_sub(deferred.stages_per_part()))
}

pub(super) fn make_deferred_stages(
    mut commands: Commands,
    devices: Query<Entity, With<InFlight>>,
    mut jobs: Query<(&mut Job, &mut JobProgress)>,
) {
    for device in &devices {
        let mut queue = Vec::from_iter(jobs.iter_mut().filter(|(job, _)| job.device == device));
        let num_ahead: usize = queue.iter().map(|(_, progress)| progress.placements.len() - progress.finished).sum();
        if num_ahead < FEWEST_STAGES_AHEAD {
            queue.sort_by_key(|(job, _)| job.ticket());
            fill_window(&mut commands, queue);
        }
    }
}

/// Makes deferred stages, in order, until the queue has a window of stages to place or none is left deferred.
fn fill_window(commands: &mut Commands, queue: Vec<(Mut<Job>, Mut<JobProgress>)>) {
    let mut num_unplaced = 0;
    for (mut job, mut progress) in queue {
        while let Some((offset, deferred)) = first_deferred(&job.stages[progress.placements.len()..]) {
            let wanted = (WINDOW_STAGES + deferred.stages_per_part()).saturating_sub(num_unplaced + offset);
            if wanted == 0 {
                return;
            }
            job.drop_finished_stages(&mut progress);
            let index = progress.placements.len() + offset;
            job.stages.splice(index..=index, deferred.make(commands, wanted));
        }
        num_unplaced += job.stages.len() - progress.placements.len();
    }
}

fn first_deferred<'a>(stages: impl IntoIterator<Item = &'a Stage>) -> Option<(usize, Deferred)> {
    stages.into_iter().enumerate().find_map(|(index, stage)| Some((index, Deferred::of(stage)?.clone())))
}
