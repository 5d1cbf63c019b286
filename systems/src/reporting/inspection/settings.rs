//! Where a rank publishes its state.

use std::path::PathBuf;

use bevy_ecs::prelude::*;

/// Keeps the `inspect` folder of a run up to date.
#[derive(Resource, Debug, Clone)]
pub struct InspectionPlugin {
    /// The run folder.
    pub folder: PathBuf,
    /// Which rank this is, and how many there are.
    pub rank: (usize, usize),
    /// What the event log may take.
    pub event_log_bytes: u64,
    /// The step that the run is to end with.
    pub last_step: u64,
    /// A note on the run, which `tidepool inspect` shows.
    pub message: Option<String>,
}
