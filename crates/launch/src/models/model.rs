//! One model of a run, opened from its section of the config. None of its weights is read yet.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tidepool_config::{self as config, Quantization, SettingError, setting_error};
use tidepool_hub::ModelSource;
use tidepool_model::{Architecture, Lora, Network, Output};
use tidepool_systems::{Policy, Role};

use super::adapter_base::recorded_quantization;
use super::checkpoint_tower::CheckpointTower;
use super::quantization::{settle_format, weight_format};
use super::vision::{Images, VisionSettings};
use crate::hardware::Hardware;
use crate::library::Library;

/// The policy, the critic, the teacher or the reward model.
pub struct RunModel {
    /// Its section in the config.
    pub section: &'static str,
    pub source: ModelSource,
    pub network: Arc<Network>,
    /// The adapter that it starts from.
    pub adapter: Option<PathBuf>,
    /// The folder of the trained tensors that its reference has, if those are not the ones that it starts from.
    pub reference: Option<PathBuf>,
    /// Whether its base weights come from its files. Otherwise they are drawn at random.
    pub loads_weights: bool,
    /// What the config lays over the settings of its image processor.
    pub processor_overrides: Map<String, Value>,
    /// Where its vision tower comes from, if it is a checkpoint that is only run.
    pub checkpoint_tower: Option<CheckpointTower>,
}

/// What the config's section for a model says of it.
pub(super) struct ModelSettings<'a> {
    pub section: &'static str,
    pub model: &'a str,
    pub revision: &'a mut Option<String>,
    pub overrides: &'a Map<String, Value>,
    pub lora: Option<&'a mut config::Lora>,
    pub quantization: &'a mut Option<Quantization>,
    /// Whether updates change it, or else its adapters.
    pub is_trained: bool,
    pub loads_weights: bool,
    pub vision: VisionSettings<'a>,
}

impl ModelSettings<'_> {
    /// Reads the model's `config.json` and any adapter's, and writes its commit back into the config.
    ///
    /// `count_tokens` gives the size of the tokenizer, if that is known.
    pub fn open(
        self,
        output: Output,
        hardware: &Hardware,
        library: &Library,
        count_tokens: impl FnOnce(&ModelSource) -> Result<Option<usize>>,
    ) -> Result<RunModel> {
        let Self { section, model, revision, overrides, lora, quantization, is_trained, loads_weights, vision } = self;
        let source = ModelSource::open(model, revision.as_deref())?;
        *revision = source.commit().map(Into::into);
        let in_own_section = |error: anyhow::Error| match error.downcast_ref::<SettingError>() {
            Some(fault) => setting_error!(fault.path.replacen(Policy::NAME, section, 1), "{}", fault.message),
            None => error,
        };
        let may_borrow_tower = !is_trained && vision.images != Images::Never;
        let checkpoint_tower = if may_borrow_tower { CheckpointTower::of(&source)? } else { None };
        let described_by = checkpoint_tower.as_ref().map_or(&source, |tower| &tower.base);
        let mut all_overrides =
            checkpoint_tower.as_ref().map(|tower| tower.policy.config_overrides.clone()).unwrap_or_default();
        all_overrides.extend(overrides.clone());
        let parse = |encoder_use| {
            let parsed =
                library.families.parse_with_encoder(output, described_by.config(), &all_overrides, encoder_use);
            parsed.map_err(in_own_section).with_context(|| unusable(&source))
        };
        let adapter = lora.as_ref().and_then(|lora| lora.adapter.clone());
        let (architecture, image_processor) =
            vision.open(section, described_by, adapter.as_deref(), is_trained, parse)?;
        let adapters =
            lora.map(|settings| resolve_lora(settings, &architecture, &format!("{section}.lora"))).transpose()?;
        if let Some(folder) = adapter.as_ref().filter(|_| quantization.is_none()) {
            *quantization = recorded_quantization(folder)?;
        }
        let path = format!("{section}.quantization");
        let format = if adapters.is_some() || !is_trained {
            settle_format(quantization, &architecture, &path)?
        } else if weight_format(*quantization).is_some() {
            return Err(setting_error!(path, "quantised weights are frozen; add `{section}.lora`, or leave this out"));
        } else {
            None
        };
        let tokens = count_tokens(&source)?.unwrap_or(architecture.outline.vocab_size as usize);
        let kernels =
            if section == Policy::NAME { hardware.kernels_to_generate(&architecture) } else { hardware.kernels };
        let network = Network::new(architecture, hardware.kind, tokens, hardware.device.is_cuda(), hardware.threads)
            .with_kernels(kernels)
            .with_lora(adapters)
            .with_weight_format(format)
            .with_image_processor(image_processor);
        if is_trained {
            vision.check_training(&network)?;
        }
        let processor_overrides = vision.processor_overrides.clone();
        Ok(RunModel {
            section,
            source,
            network: Arc::new(network),
            adapter,
            reference: None,
            loads_weights,
            processor_overrides,
            checkpoint_tower,
        })
    }
}

/// The adapters that `settings`, which are at `path` in the config, ask for. What they left open is filled in.
fn resolve_lora(settings: &mut config::Lora, architecture: &Architecture, path: &str) -> Result<Lora> {
    let lora = match &settings.adapter {
        Some(folder) => {
            let lora = tidepool_model::read_adapter(folder, architecture).with_context(|| unusable_adapter(folder))?;
            lora.require_match(settings, architecture, path).map(|()| lora)?
        }
        None => Lora::new(settings, architecture, path)?,
    };
    lora.write_to(settings);
    Ok(lora)
}

pub(super) fn unusable(source: &ModelSource) -> String {
    format!("cannot use the model {}", source.name().escape_debug())
}

pub(super) fn unusable_adapter(folder: &Path) -> String {
    format!("cannot use the adapter {}", folder.display())
}
