//! Marks a run folder as finished.

use std::path::PathBuf;

use anyhow::Context;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Added, Commands, Entity, IntoScheduleConfigs, Single, With};
use tidepool_api::checkpoint::replace_file;
use tidepool_api::device::RegisterKernel;
use tidepool_api::world::{AdvanceSystems, Finished, Host, Job, PartOf, Stage, Step};

/// Writes the last step's number to a file, after that step's model and logs.
#[derive(Debug, Clone)]
pub struct CompletionPlugin {
    /// The file that marks the run as finished.
    pub path: PathBuf,
}

struct MarkFinished(u64);

impl Plugin for CompletionPlugin {
    fn build(&self, app: &mut App) {
        let path = self.path.clone();
        app.register_kernel(move |MarkFinished(step), _| {
            replace_file(&path, format!("{step}\n").as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))
        })
        .add_systems(Update, mark_finished.in_set(AdvanceSystems::Retire));
    }
}

fn mark_finished(
    mut commands: Commands,
    finished: Single<(Entity, &Step), Added<Finished>>,
    host: Single<Entity, With<Host>>,
) {
    if let (step, &Step { number, is_last: true, .. }) = *finished {
        commands.spawn((Job::new("log", *host, [Stage::new(MarkFinished(number))]), PartOf(step)));
    }
}
