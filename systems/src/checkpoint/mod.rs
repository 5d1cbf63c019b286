//! Saves the run in the background, and restores it.
//!
//! A save is one stage that streams every [`Saved`](tidepool_world::Saved) resource. So it copies nothing on the device,
//! reads each resource from the tier where it lies, and holds up only a stage that would change one before it is written.

pub(crate) mod completion;
pub(crate) mod export;
pub(crate) mod restore;
mod save;
mod scribe;
mod shared;
pub(crate) mod state;
pub(crate) mod stop;
mod write;

use std::path::PathBuf;
use std::sync::Arc;

use bevy_app::{App, Plugin, Startup, Update};
use bevy_ecs::prelude::*;
use tidepool_checkpoint::Store;
use tidepool_collective::ProcessGroup;
use tidepool_config::Checkpoints;
use tidepool_device::RegisterKernel;
use tidepool_model::ModelFiles;
use tidepool_world::{AdvanceSystems, TickSystems, record_failure};

use self::state::SaveResource;

/// Writes checkpoints when they are due and when the run is stopped, and removes those that are no longer wanted.
#[derive(Resource, Debug, Clone)]
pub struct CheckpointPlugin {
    pub(crate) settings: Checkpoints,
    pub(crate) store: Store,
    /// What every checkpoint holds unchanged.
    pub(crate) files: Arc<ModelFiles>,
    /// They reach the disk before a checkpoint does, so that a power cut leaves no gap in them.
    pub(crate) logs: Vec<PathBuf>,
    /// The ranks that each write a part. The first commits and removes checkpoints.
    pub(crate) writers: ProcessGroup,
}

/// The plugin that saves into `store`, with `files` in each checkpoint and `logs` synced before it.
pub fn checkpoint_plugin(
    settings: Checkpoints,
    store: Store,
    files: ModelFiles,
    logs: Vec<PathBuf>,
    writers: ProcessGroup,
) -> CheckpointPlugin {
    CheckpointPlugin { settings, store, files: Arc::new(files), logs, writers }
}

impl Plugin for CheckpointPlugin {
    fn build(&self, app: &mut App) {
        let systems = (
            save::note_milestone,
            save::collect_outcomes,
            save::rank_step,
            save::start_save.pipe(record_failure),
            save::report_last_failure.pipe(record_failure),
        );
        app.insert_resource(self.clone())
            .init_resource::<save::Scores>()
            .save_resource::<save::Scores>("scores")
            .init_resource::<save::Milestones>()
            .save_resource::<save::Milestones>("milestones")
            .register_kernel(write::stream_resources)
            .add_systems(Startup, save::start.pipe(record_failure))
            .add_systems(Update, state::take_snapshot.in_set(AdvanceSystems::Snapshot))
            .add_systems(Update, systems.chain().in_set(TickSystems::Save));
    }
}
