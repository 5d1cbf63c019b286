//! Checks that the model under an adapter is still the one that the adapter was trained on.

use anyhow::Result;
use serde_json::json;
use tidepool_checkpoint::Fingerprints;
use tidepool_config::{Run, input_error};
use tidepool_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles};

use super::adapter_base::{BASE_CHECKSUM, BASE_INPUT, BASE_QUANTIZATION, BaseModel, recorded_checksum};
use super::gather::Models;
use super::model::RunModel;

impl Models {
    /// Fails if a model is not the one that its adapter was trained on. It reads all the weights under each such
    /// adapter.
    pub fn require_trained_bases(&self) -> Result<()> {
        self.all().try_for_each(RunModel::require_trained_base)
    }

    /// The files that tie the policy's adapter to its base, if it has an adapter. `inputs` are those of `run`.
    pub fn adapter_base_files(&self, run: &Run, inputs: &Fingerprints) -> ModelFiles {
        if self.policy.network.lora.is_none() {
            return Vec::new();
        }
        let checksum = inputs.get(BASE_INPUT).map(|checksum| (BASE_CHECKSUM, checksum.clone()));
        let quantization = run.policy.quantization.map(|format| (BASE_QUANTIZATION, json!(format).to_string()));
        checksum.into_iter().chain(quantization).map(|(name, line)| (name.into(), format!("{line}\n").into())).collect()
    }
}

impl RunModel {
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
