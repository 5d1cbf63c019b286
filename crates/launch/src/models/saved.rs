//! Finds the model that a folder stands for: a model's own, an adapter's, a checkpoint's or a run's.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tidepool_checkpoint::CONFIG;
use tidepool_config::{Config, Run};
use tidepool_systems::{Policy, Role};

use super::adapter_base::BaseModel;
use super::saved_folder::{holds_model, is_adapter, record_folder};
use crate::checkpoints::open_named;
use crate::run_folder::{MODEL, holds_run};

/// A model or an adapter on this machine.
pub struct SavedModel {
    /// The folder of its weights.
    pub folder: PathBuf,
    /// The model that it adapts, if it is an adapter.
    pub base: Option<BaseModel>,
    /// The settings of the run that trained it, if it still lies in that run's folder or checkpoint.
    pub training: Option<Run>,
}

impl SavedModel {
    /// What `name` stands for. `None` if it is a hub id, or a path with no model, which opening it will explain.
    ///
    /// A run folder stands for its final model, or else for its newest checkpoint.
    pub fn find(name: &str) -> Result<Option<Self>> {
        let path = Path::new(name);
        if !path.is_absolute() {
            return Ok(None);
        }
        let folder = match [path.into(), path.join(MODEL)].into_iter().find(|folder: &PathBuf| holds_model(folder)) {
            Some(folder) => folder,
            None if holds_run(path) => open_named(path)?.folder().join(Policy::NAME),
            None => return Ok(None),
        };
        let record = record_folder(&folder);
        let training = record.as_ref().map(|record| Config::from_file(&record.join(CONFIG), &[])).transpose()?;
        let base = is_adapter(&folder).then(|| BaseModel::of(&folder)).transpose()?;
        Ok(Some(Self { folder, base, training: training.map(|config| config.run) }))
    }
}
