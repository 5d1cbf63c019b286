//! The files of one model: its base weights, any adapter, and what goes with them when it is saved.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tch::Kind;
use tidepool_checkpoint::{Checksum, Fingerprints};
use tidepool_config::input_error;
use tidepool_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Companions, MODEL_CONFIG, Origin, WeightFiles};

use super::{Member, unusable, unusable_adapter};

impl Member {
    /// Opens and checks its weights, downloading them if need be. What no file holds is drawn from `seed`.
    pub fn open_origin(&self, seed: u64) -> Result<Origin> {
        let (network, mut files) = (&self.network, Vec::new());
        if self.loads_weights {
            files.push(
                WeightFiles::of_model(&self.source.weight_files()?, &network.architecture)
                    .with_context(|| unusable(&self.source))?,
            );
        }
        let open_adapter = |folder: &Path| -> Result<_> {
            let files = WeightFiles::open(&[folder.join(ADAPTER_WEIGHTS)])?;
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
        files.extend(
            self.adapter
                .as_deref()
                .map(|folder| open_adapter(folder).with_context(|| unusable_adapter(folder)))
                .transpose()?,
        );
        Ok(Origin { files, seed })
    }

    /// The checksums of its files, under the settings that name them.
    pub fn fingerprints(&self) -> Result<Fingerprints> {
        let (section, source) = (self.section, &self.source);
        let weights = if self.loads_weights { source.weight_files()? } else { Vec::new() };
        let model = source.file(MODEL_CONFIG)?.into_iter().chain(source.companion_files()?).chain(weights);
        let mut all = Fingerprints::from([(format!("{section}.model"), checksum(model)?)]);
        if let Some(folder) = &self.adapter {
            all.insert(
                format!("{section}.lora.adapter"),
                checksum([ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|name| folder.join(name)))?,
            );
        }
        Ok(all)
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

    /// That and its tokenizer. They are read now, so that nothing that happens to them can cost the run.
    pub fn companions(&self, chat_template: Option<&Path>) -> Result<Companions> {
        let named = |path: PathBuf| (path.file_name().unwrap_or_default().to_string_lossy().into_owned(), path);
        // The template that the model is trained with replaces its own.
        let custom_template = chat_template.map(|path| ("chat_template.jinja".into(), path.into()));
        let paths: BTreeMap<_, _> =
            self.source.companion_files()?.into_iter().map(named).chain(custom_template).collect();
        let read = |(name, path): (String, PathBuf)| {
            Ok((name, fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?))
        };
        paths.into_iter().map(read).chain([Ok(self.config_file())]).collect()
    }
}

/// The checksum of files, end to end.
pub fn checksum(paths: impl IntoIterator<Item = PathBuf>) -> Result<String> {
    let mut checksum = Checksum::default();
    for path in paths {
        checksum.add_file(&path).map_err(|error| input_error!("cannot read {}: {error}", path.display()))?;
    }
    Ok(checksum.text())
}
