//! Finds the vision tower of a checkpoint, so that it can be evaluated and served with images.
//!
//! A checkpoint's config describes the text model alone, and it holds the tower only if that was trained. The rest is in
//! the model that its run started from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tidepool_checkpoint::Checkpoint;
use tidepool_config::{self as config, input_error};
use tidepool_hub::ModelSource;

use super::adapter_base::BASE_INPUT;
use super::files::model_checksum;
use super::saved_folder::record_folder;
use crate::checkpoints::open_named;

/// The model that a checkpoint's run started from, if that run took images.
pub struct CheckpointTower {
    /// It has the whole `config.json` and the image processor.
    pub base: ModelSource,
    /// The run's settings for its policy.
    pub policy: config::Policy,
    base_checksum: Option<String>,
}

impl CheckpointTower {
    /// The source of the tower of `model`, if that is the policy of a checkpoint whose run took images.
    pub(super) fn of(model: &ModelSource) -> Result<Option<Self>> {
        let folder = record_folder(Path::new(model.name())).filter(|folder| Checkpoint::is_at(folder));
        let Some(checkpoint) = folder.map(|folder| open_named(&folder)).transpose()? else { return Ok(None) };
        let policy = checkpoint.run()?.policy;
        if policy.load_vision_tower != Some(true) || !policy.load_weights {
            return Ok(None);
        }
        let base = ModelSource::open(&policy.model, policy.revision.as_deref())
            .context("a checkpoint takes its vision tower from the model that its run started from")?;
        Ok(Some(Self { base, policy, base_checksum: checkpoint.fingerprints()?.get(BASE_INPUT).cloned() }))
    }

    /// The files that hold the tower's weights, where `model` is the checkpoint's policy.
    pub(super) fn weight_files(&self, model: &ModelSource) -> Result<Vec<PathBuf>> {
        if !self.policy.freeze_vision_tower {
            return model.weight_files();
        }
        let files = self.base.weight_files()?;
        if self.base_checksum != Some(model_checksum(&self.base, files.clone())?) {
            return Err(input_error!(
                "the files of {} are not those that the checkpoint's run started from, and it needs their vision \
                 tower; put those back, or use `tidepool export --base`",
                self.base.name()
            ));
        }
        Ok(files)
    }
}
