//! The sinks for TensorBoard and Weights & Biases.

use std::path::Path;

use bevy_app::{App, Plugin};
use tidepool_config::{Log, Run};
use tidepool_systems::{AddSink, RunCard, TensorBoard, Wandb};

use crate::run_folder;

/// Adds TensorBoard and Weights & Biases, as the config asks.
pub struct DashboardsPlugin {
    settings: Log,
    card: RunCard,
}

impl DashboardsPlugin {
    pub(super) fn new(run: &Run, folder: &Path) -> Self {
        let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
        let folder_name = || folder.file_name().unwrap_or_default().to_string_lossy().into();
        let name = run.log.name.clone().unwrap_or_else(folder_name);
        let card = RunCard { name, labels: run.log.labels.clone(), config: run.to_json(), folder };
        Self { settings: run.log.clone(), card }
    }
}

impl Plugin for DashboardsPlugin {
    fn build(&self, app: &mut App) {
        if self.settings.tensorboard {
            app.add_sink(
                "TensorBoard",
                TensorBoard::new(self.card.clone(), self.card.folder.join(run_folder::METRICS)),
            );
        }
        if let Some(settings) = &self.settings.wandb {
            app.add_sink("Weights & Biases", Wandb::new(self.card.clone(), settings.clone()));
        }
    }
}
