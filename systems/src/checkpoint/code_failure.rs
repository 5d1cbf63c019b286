//! Notes that the user's own code has ended a run, so that mending that code does not keep the run from resuming.

use std::path::PathBuf;

use anyhow::Result;
use bevy_app::{App, Plugin};
use bevy_ecs::prelude::On;
use tidepool_api::checkpoint::{Store, replace_file};
use tidepool_api::world::RunEnded;

/// Writes the number of the step that the run would resume from, if it ends with a `CodeFailure`.
#[derive(Clone)]
pub struct CodeFailurePlugin {
    /// The run folder.
    pub folder: PathBuf,
    /// The name of the file in it.
    pub file_name: &'static str,
}

impl Plugin for CodeFailurePlugin {
    fn build(&self, app: &mut App) {
        let plugin = self.clone();
        app.add_observer(move |ended: On<RunEnded>| {
            if ended.is_code_failure
                && let Err(error) = plugin.write_note()
            {
                tracing::warn!("cannot note the failure in the run folder: {error:#}");
            }
        });
    }
}

impl CodeFailurePlugin {
    fn write_note(&self) -> Result<()> {
        let step = Store::of(&self.folder).steps()?.into_iter().max().unwrap_or(0);
        Ok(replace_file(&self.folder.join(self.file_name), format!("{step}\n").as_bytes())?)
    }
}
