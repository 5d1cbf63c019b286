//! The model under an adapter: what it is called, and where it is.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;
use tidepool_checkpoint::{Fingerprints, INPUTS};
use tidepool_config::{Quantization, input_error};
use tidepool_model::ADAPTER_CONFIG;
use tidepool_systems::{Policy, Role};

use super::saved_folder::{current_place, record_folder};

/// The file beside an adapter with the checksum of the model that it was trained on. PEFT would warn of a new key in
/// its own config.
pub(crate) const BASE_CHECKSUM: &str = "base_model_checksum";
/// The file beside an adapter that was trained on quantised weights. It has their format, as a JSON string.
pub(crate) const BASE_QUANTIZATION: &str = "base_model_quantization";
/// The name of the base model's checksum among a run's fingerprints.
pub(super) const BASE_INPUT: &str = "policy.model";

/// The model under an adapter.
pub struct BaseModel {
    /// A hub id, or a folder.
    pub name: String,
    /// Its revision on the hub, if the adapter names one.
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

/// How the base was held when `adapter` was trained on it, if that is recorded.
pub(super) fn recorded_quantization(adapter: &Path) -> Result<Option<Quantization>> {
    let file = adapter.join(BASE_QUANTIZATION);
    if !file.exists() {
        return Ok(None);
    }
    serde_json::from_value(read_json(&file)?).map_err(|error| input_error!("{} is damaged: {error}", file.display()))
}

/// The checksum of the model that `adapter` was trained on: from its own folder, or else from the run that holds it.
pub(super) fn recorded_checksum(adapter: &Path) -> Option<String> {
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
