//! Where, when and with which ranks checkpoints are written.

use std::path::PathBuf;
use std::sync::Arc;

use bevy_ecs::prelude::*;
use tidepool_api::checkpoint::Store;
use tidepool_api::config::Checkpoints;
use tidepool_api::distributed::ProcessGroup;
use tidepool_api::model::ModelFiles;

/// Writes checkpoints when they are due and when the run is stopped, and removes those that are no longer wanted.
#[derive(Resource, Debug, Clone)]
pub struct CheckpointPlugin {
    pub(crate) settings: Checkpoints,
    pub(crate) store: Store,
    /// The files that every checkpoint holds unchanged.
    pub(crate) files: Arc<ModelFiles>,
    /// The logs that reach the disk before a checkpoint does, so that a power cut leaves no gap in them.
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
