//! The files of a model that a run names: its base weights, any adapter, and what goes with them when it is saved.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tch::Kind;
use tidepool_checkpoint::{Checksum, Fingerprints};
use tidepool_config::{self as config, input_error};
use tidepool_data::ModelSource;
use tidepool_model::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, Architecture, Companions, Lora, MODEL_CONFIG, Network, Origin, WeightFiles,
};

/// The context of an error in the model's files.
pub fn unusable(source: &ModelSource) -> String {
    format!("cannot use the model {}", source.name().escape_debug())
}

fn unusable_adapter(folder: &Path) -> String {
    format!("cannot use the adapter {}", folder.display())
}

/// The adapters that `settings`, which are at `path` in the config, ask for. What they left open is filled in.
pub fn resolve_lora(settings: &mut config::Lora, architecture: &Architecture, path: &str) -> Result<Lora> {
    let lora = match &settings.adapter {
        Some(folder) => {
            let lora = Lora::read(folder, architecture).with_context(|| unusable_adapter(folder))?;
            lora.require_match(settings, architecture, path).map(|()| lora)?
        }
        None => Lora::new(settings, architecture, path)?,
    };
    lora.write_to(settings);
    Ok(lora)
}

/// Opens and checks the weights of `network`: those of `source`, and those of the `adapter` folder.
pub fn open_origin(source: &ModelSource, network: &Network, adapter: Option<&Path>, seed: u64) -> Result<Origin> {
    let base =
        WeightFiles::of_model(&source.weight_files()?, &network.architecture).with_context(|| unusable(source))?;
    let open_adapter = |folder: &Path| -> Result<_> {
        let files = WeightFiles::open(&[folder.join(ADAPTER_WEIGHTS)])?;
        let mut tensors = network.architecture.shards().flat_map(|shard| network.trained_layout(shard).tensors());
        tensors.try_for_each(|(name, shape)| {
            files.require(&name, &shape, "check its `r`, and that it was made for this model")
        })?;
        Ok(files)
    };
    let adapter = adapter.map(|folder| open_adapter(folder).with_context(|| unusable_adapter(folder))).transpose()?;
    Ok(Origin { files: [base].into_iter().chain(adapter).collect(), seed })
}

/// The checksums of a model and its first adapter, under the names of the settings in the section `section`.
pub fn fingerprints(section: &str, source: &ModelSource, adapter: Option<&Path>) -> Result<Fingerprints> {
    let model = source.file(MODEL_CONFIG)?.into_iter().chain(source.companion_files()?).chain(source.weight_files()?);
    let mut all = Fingerprints::from([(format!("{section}.model"), checksum(model)?)]);
    if let Some(folder) = adapter {
        all.insert(
            format!("{section}.lora.adapter"),
            checksum([ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|name| folder.join(name)))?,
        );
    }
    Ok(all)
}

/// The checksum of files, end to end.
pub fn checksum(paths: impl IntoIterator<Item = PathBuf>) -> Result<String> {
    let mut checksum = Checksum::default();
    for path in paths {
        checksum.add_file(&path).map_err(|error| input_error!("cannot read {}: {error}", path.display()))?;
    }
    Ok(checksum.text())
}

/// The files that go with the trained weights. They are read now, so that nothing that happens to them can cost the run.
pub fn companions(source: &ModelSource, network: &Network, chat_template: Option<&Path>) -> Result<Companions> {
    let named = |path: PathBuf| (path.file_name().unwrap_or_default().to_string_lossy().into_owned(), path);
    // The template that the model is trained with replaces its own.
    let custom_template = chat_template.map(|path| ("chat_template.jinja".into(), path.into()));
    let paths: std::collections::BTreeMap<_, _> =
        source.companion_files()?.into_iter().map(named).chain(custom_template).collect();
    let read = |(name, path): (String, PathBuf)| {
        Ok((name, fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?))
    };
    let config = match &network.lora {
        Some(lora) => {
            let config = lora.peft_config(&network.architecture, source.name(), source.commit());
            (ADAPTER_CONFIG.into(), format!("{config:#}\n").into())
        }
        None => network.architecture.config_file(Kind::Float),
    };
    paths.into_iter().map(read).chain([Ok(config)]).collect()
}
