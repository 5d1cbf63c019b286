//! What a folder of weights holds, which run it belongs to, and where it lies after that run has renamed it.

use std::fs;
use std::path::{Path, PathBuf};

use tidepool_checkpoint::{Checkpoint, Fingerprints};
use tidepool_hub::ModelSource;
use tidepool_model::{ADAPTER_CONFIG, MODEL_CONFIG};
use tidepool_systems::{Policy, Role};

use super::files::{adapter_checksum, model_checksum};
use crate::run_folder::{MODEL, holds_run};

/// Where the model that was at `folder` lies now. A run that is trained further renames its `model`.
///
/// It is known by its checksum among `inputs`, which are those of a run that had it as its `section`.
pub(super) fn current_place(folder: &Path, section: &str, inputs: &Fingerprints) -> PathBuf {
    let Some(run_folder) = folder.parent().filter(|parent| folder.ends_with(MODEL) && holds_run(parent)) else {
        return folder.into();
    };
    let has_recorded_files = |other: &PathBuf| {
        let (input, checksum) = if is_adapter(other) {
            ("lora.adapter", adapter_checksum(other))
        } else {
            let source = ModelSource::open(&other.to_string_lossy(), None);
            ("model", source.and_then(|source| model_checksum(&source, source.weight_files()?)))
        };
        checksum.is_ok_and(|checksum| inputs.get(&format!("{section}.{input}")) == Some(&checksum))
    };
    let entries = fs::read_dir(run_folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.filter(|other| is_earlier_model(other)).find(has_recorded_files).unwrap_or_else(|| folder.into())
}

pub(super) fn holds_model(folder: &Path) -> bool {
    folder.join(MODEL_CONFIG).exists() || is_adapter(folder)
}

pub(super) fn is_adapter(folder: &Path) -> bool {
    folder.join(ADAPTER_CONFIG).exists()
}

/// Whether `folder` is named as a run names a final model that it has trained further.
fn is_earlier_model(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    ["_step_", "_earlier"].iter().any(|suffix| name.starts_with(&format!("{MODEL}{suffix}")))
}

/// The run folder or the checkpoint whose policy is in `folder`.
pub(super) fn record_folder(folder: &Path) -> Option<PathBuf> {
    let folder = folder.canonicalize().ok()?;
    let parent = folder.parent().filter(|parent| holds_run(parent))?;
    let is_policy = if Checkpoint::is_at(parent) {
        folder.ends_with(Policy::NAME)
    } else {
        folder.ends_with(MODEL) || is_earlier_model(&folder)
    };
    is_policy.then(|| parent.into())
}
