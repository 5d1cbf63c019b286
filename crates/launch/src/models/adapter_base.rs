//! The model under an adapter: where it is, and whether it is still the one that the adapter was trained on.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;
use tidepool_checkpoint::{Fingerprints, INPUTS};
use tidepool_config::input_error;
use tidepool_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use tidepool_systems::{Policy, Role};

use super::saved::{current_place, record_folder};
use super::{Member, Models};

/// Beside an adapter, the checksum of the model that it was trained on. PEFT would warn of a new key in its own config.
const BASE_CHECKSUM: &str = "base_model_checksum";
/// The name of that checksum among a run's inputs.
const BASE_INPUT: &str = "policy.model";

/// The model under an adapter.
pub struct BaseModel {
    /// A hub id, or a folder.
    pub name: String,
    pub revision: Option<String>,
}

impl BaseModel {
    /// The base of the adapter in the folder `adapter`.
    ///
    /// As in PEFT, a relative name is a folder under the working directory if there is one, and otherwise a hub id.
    pub(super) fn of(adapter: &Path) -> Result<Self> {
        let file = adapter.join(ADAPTER_CONFIG);
        let config = read_json(&file)?;
        let name = config["base_model_name_or_path"]
            .as_str()
            .ok_or_else(|| input_error!("{} names no `base_model_name_or_path`; add it", file.display()))?;
        let path = Path::new(name);
        let path = if path.is_dir() { std::path::absolute(path)? } else { path.into() };
        if path.starts_with(".") || path.starts_with("..") {
            return Err(input_error!(
                "{} names the base model {name:?}, which is no folder under the working directory; \
                 run the command where the adapter was trained, or write the whole path there",
                file.display()
            ));
        }
        let inputs = Fingerprints::from_iter(recorded_checksum(adapter).map(|checksum| (BASE_INPUT.into(), checksum)));
        let place = current_place(&path, Policy::NAME, &inputs);
        Ok(Self { name: place.display().to_string(), revision: config["revision"].as_str().map(Into::into) })
    }
}

impl Models {
    /// Fails if a model is not the one that its adapter was trained on. It reads all the weights under each such adapter.
    pub fn require_trained_bases(&self) -> Result<()> {
        self.all().try_for_each(Member::require_trained_base)
    }

    /// The file that ties the policy's adapter to its base, if it has an adapter. `inputs` are those of the run.
    pub fn base_checksum_file(&self, inputs: &Fingerprints) -> Option<(String, Vec<u8>)> {
        let checksum = inputs.get(BASE_INPUT).filter(|_| self.policy.network.lora.is_some())?;
        Some((BASE_CHECKSUM.into(), format!("{checksum}\n").into()))
    }
}

impl Member {
    fn require_trained_base(&self) -> Result<()> {
        let Some(adapter) = &self.adapter else { return Ok(()) };
        let Some(recorded) = recorded_checksum(adapter) else { return Ok(()) };
        let base = BaseModel::of(adapter)?;
        // A commit cannot change, although other files may be chosen from it than when the checksum was taken.
        let is_same_commit = self.source.commit().is_some_and(|commit| base.revision.as_deref() == Some(commit));
        if is_same_commit || self.base_checksum()? == recorded {
            return Ok(());
        }
        let model = self.source.name();
        let remedy = match &base.revision {
            Some(revision) => format!("it was trained on {} at the revision {revision}", base.name),
            None if base.name != model => format!("it was trained on {}", base.name),
            None => format!("put those back, or name their folder in its {ADAPTER_CONFIG}"),
        };
        Err(input_error!(
            "the files of {model} are not those that the adapter {} was trained on; {remedy}. To use it on \
             another model, copy only its {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} to a new folder",
            adapter.display()
        ))
    }
}

/// The checksum of the model that `adapter` was trained on: from its own folder, or else from the run that holds it.
fn recorded_checksum(adapter: &Path) -> Option<String> {
    if let Ok(checksum) = fs::read_to_string(adapter.join(BASE_CHECKSUM)) {
        return Some(checksum.trim().into());
    }
    let inputs = read_json(&record_folder(adapter)?.join(INPUTS)).ok()?;
    inputs[BASE_INPUT].as_str().map(Into::into)
}

/// Reads one of the files beside an adapter.
pub(super) fn read_json(file: &Path) -> Result<Value> {
    let text = fs::read_to_string(file).map_err(|error| input_error!("cannot read {}: {error}", file.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| input_error!("{} is damaged: {error}", file.display()))
}
