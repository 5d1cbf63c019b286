//! The files of one model: its base weights, any adapter, and what goes with them when it is saved.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tch::Kind;
use tidepool_checkpoint::{Checksum, Fingerprints};
use tidepool_config::{input_error, setting_error};
use tidepool_hub::ModelSource;
use tidepool_model::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, EncoderUse, FileEncoding, MODEL_CONFIG, ModelFiles, WeightFiles, WeightSource,
};

use super::model::{RunModel, unusable, unusable_adapter};
use super::vision::{IMAGE_PROCESSOR, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG};

const CHAT_TEMPLATE: &str = "chat_template.jinja";
const GENERATION_CONFIG: &str = "generation_config.json";
/// What tells transformers and servers how to prepare the images and videos of a multimodal model.
const PROCESSOR_FILES: [&str; 3] = [PREPROCESSOR_CONFIG, PROCESSOR_CONFIG, "video_preprocessor_config.json"];

impl RunModel {
    /// Opens and checks its weights, downloading them if need be. What no file holds is drawn from `seed`.
    pub fn open_weights(&self, seed: u64) -> Result<WeightSource> {
        let network = &self.network;
        let mut files = Vec::new();
        if self.loads_weights {
            files.push(
                WeightFiles::of_model(&self.source.weight_files()?, &network.architecture)
                    .with_context(|| unusable(&self.source))?,
            );
        }
        self.warn_of_plain_matrices(files.first());
        if self.loads_weights && network.architecture.encoder_use() == EncoderUse::Frozen {
            let paths = match &self.checkpoint_tower {
                Some(tower) => tower.weight_files(&self.source)?,
                None => self.source.weight_files()?,
            };
            let encoder = WeightFiles::of_frozen_encoder(&paths, &network.architecture);
            files.push(encoder.with_context(|| unusable(&self.source))?);
        }
        let open_adapter = |folder: &Path| -> Result<_> {
            let files = WeightFiles::of_adapter(folder, &network.architecture.outline)?;
            let parameters = network.architecture.shards().flat_map(|shard| &network.trained_layout(shard).parameters);
            for parameter in parameters.filter(|parameter| !parameter.is_of_value_head()) {
                files.require(
                    &parameter.name,
                    &parameter.shape,
                    "check its `r`, and that it was made for this model",
                )?;
            }
            Ok(files)
        };
        if let Some(folder) = &self.adapter {
            files.push(open_adapter(folder).with_context(|| unusable_adapter(folder))?);
        }
        Ok(WeightSource { files, seed })
    }

    /// Warns of matrices that are quantised here although the `files` of a bitsandbytes model hold them unquantised.
    fn warn_of_plain_matrices(&self, files: Option<&WeightFiles>) {
        let Some(FileEncoding::Bitsandbytes { format, .. }) = self.network.architecture.file_encoding else { return };
        let is_plain = |name: &&String| files.is_some_and(|files| !files.holds_quantised(name, format));
        let plain = Vec::from_iter(self.network.quantised_parameters().map(|one| &one.name).filter(is_plain));
        if let Some(example) = plain.first() {
            let count = plain.len();
            tracing::warn!("the files hold {count} tensors unquantised that are quantised here, such as {example:?}");
        }
    }

    /// Opens the weights of its reference, if those are not the ones that it starts from.
    pub fn open_reference(&self, seed: u64) -> Result<Option<WeightSource>> {
        let Some(folder) = &self.reference else { return Ok(None) };
        let network = &self.network;
        let open = || -> Result<_> {
            let files = WeightFiles::open(&[folder.join(network.trained_file())])?;
            for (name, shape) in network.architecture.shards().flat_map(|shard| network.trained_layout(shard).tensors())
            {
                files.require(&name, &shape, "it must hold the tensors that the policy trains")?;
            }
            Ok(files)
        };
        let trained = open().map_err(|error| {
            setting_error!("policy.reference", "{error:#}; name the `reference` folder of the run, wherever it is now")
        })?;
        let mut source = self.open_weights(seed)?;
        // A tensor is read from the first files that hold it.
        source.files.insert(0, trained);
        Ok(Some(source))
    }

    /// The checksums of its files, under the settings that name them.
    pub fn fingerprints(&self) -> Result<Fingerprints> {
        let section = self.section;
        let mut all = Fingerprints::from([(format!("{section}.model"), self.base_checksum()?)]);
        if let Some(folder) = &self.adapter {
            all.insert(format!("{section}.lora.adapter"), adapter_checksum(folder)?);
        }
        if let Some(folder) = &self.reference {
            all.insert(format!("{section}.reference"), checksum([folder.join(self.network.trained_file())])?);
        }
        Ok(all)
    }

    /// The checksum of its files, without any adapter.
    pub(super) fn base_checksum(&self) -> Result<String> {
        let weights = if self.loads_weights { self.source.weight_files()? } else { Vec::new() };
        model_checksum(&self.source, weights)
    }

    /// The file that describes its trained tensors.
    pub fn config_file(&self) -> (String, Vec<u8>) {
        let architecture = &self.network.architecture;
        let Some(lora) = &self.network.lora else { return architecture.config_file(Kind::Float) };
        (
            ADAPTER_CONFIG.into(),
            format!("{:#}\n", lora.peft_config(architecture, self.source.name(), self.source.commit())).into(),
        )
    }

    /// The files that are saved with its weights: its config and its tokenizer. They are read now, so that nothing that
    /// happens to them can cost the run.
    ///
    /// They describe the model as it is trained: with any `chat_template` in place of its own, and ending at
    /// `stop_ids`.
    pub fn model_files(&self, chat_template: Option<&Path>, stop_ids: &[u32]) -> Result<ModelFiles> {
        let named = |path: PathBuf| (path.file_name().unwrap_or_default().to_string_lossy().into_owned(), path);
        let mut paths = BTreeMap::from_iter(self.source.companion_files()?.into_iter().map(named));
        if let Some(path) = chat_template {
            paths.insert(CHAT_TEMPLATE.into(), path.into());
        } else {
            let additional = self.source.additional_chat_templates()?.into_iter();
            paths.extend(additional.map(|(name, path)| (format!("additional_chat_templates/{name}.jinja"), path)));
        }
        let mut files = BTreeMap::new();
        for (name, path) in paths {
            files.insert(name, fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?);
        }
        if !files.contains_key(CHAT_TEMPLATE) {
            files.extend(self.source.processor_chat_template()?.map(|text| (CHAT_TEMPLATE.into(), text.into())));
        }
        let generation_config = self.generation_config_with(stop_ids)?;
        files.extend(generation_config.map(|config| (GENERATION_CONFIG.into(), format!("{config:#}\n").into())));
        Ok(files.into_iter().chain([self.config_file()]).collect())
    }

    /// The base model's files among its [`weights`](Self::open_weights), if a whole export [has to follow their layout](WeightFiles::shape_exports).
    pub fn export_base<'a>(&self, weights: &'a WeightSource) -> Option<&'a WeightFiles> {
        weights.files.first().filter(|base| self.loads_weights && base.shape_exports(&self.network.architecture))
    }

    /// `model_files` for an export in the layout of the [base](Self::export_base), with weights of `kind`.
    pub fn with_base_files(&self, mut model_files: ModelFiles, kind: Kind) -> Result<ModelFiles> {
        let architecture = &self.network.architecture;
        model_files.retain(|(name, _)| name != MODEL_CONFIG);
        model_files.push(architecture.whole_config_file(kind));
        for name in PROCESSOR_FILES.into_iter().filter(|_| architecture.is_nested()) {
            model_files.extend(self.processor_file(name)?.map(|contents| (name.into(), contents)));
        }
        Ok(model_files)
    }

    /// Its file `name`, with the run's overrides in any settings of the image processor.
    fn processor_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(mut file) = self.source.json(name)? else { return Ok(None) };
        let settings = if name == PREPROCESSOR_CONFIG { Some(&mut file) } else { file.get_mut(IMAGE_PROCESSOR) };
        if let Some(Value::Object(settings)) = settings {
            settings.extend(self.processor_overrides.clone());
        }
        Ok(Some(format!("{file:#}\n").into()))
    }

    /// Its generation config with all of `stop_ids`, or `None` if it has them already.
    fn generation_config_with(&self, stop_ids: &[u32]) -> Result<Option<Value>> {
        // transformers reads `config.json` for these only if there is no generation config.
        let from_model_config = || {
            let names = ["bos_token_id", "eos_token_id", "pad_token_id"].into_iter();
            let config = self.source.config();
            let value_of =
                |name| config.get(name).filter(|id| !id.is_null()).or_else(|| config["text_config"].get(name));
            Value::from_iter(names.filter_map(|name| Some((name, value_of(name)?.clone()))))
        };
        let mut config = self.source.json(GENERATION_CONFIG)?.unwrap_or_else(from_model_config);
        let mut ids = match config["eos_token_id"].clone() {
            Value::Null => Vec::new(),
            Value::Array(ids) => ids,
            id => vec![id],
        };
        let missing = Vec::from_iter(stop_ids.iter().map(|&id| Value::from(id)).filter(|id| !ids.contains(id)));
        if missing.is_empty() {
            return Ok(None);
        }
        ids.extend(missing);
        config["eos_token_id"] = ids.into();
        Ok(Some(config))
    }
}

/// The checksum of the model `source`, with its `weights`.
pub(super) fn model_checksum(source: &ModelSource, weights: Vec<PathBuf>) -> Result<String> {
    checksum(source.file(MODEL_CONFIG)?.into_iter().chain(source.companion_files()?).chain(weights))
}

/// The checksum of the adapter in `folder`.
pub(super) fn adapter_checksum(folder: &Path) -> Result<String> {
    checksum([ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|name| folder.join(name)))
}

/// The checksum of files, end to end.
pub fn checksum(paths: impl IntoIterator<Item = PathBuf>) -> Result<String> {
    let mut checksum = Checksum::default();
    for path in paths {
        checksum.add_file(&path).map_err(|error| input_error!("cannot read {}: {error}", path.display()))?;
    }
    Ok(checksum.text())
}
