//! `tidepool export`: a checkpoint's policy as a folder that other libraries load. It holds one tensor at a time.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::Map;
use tch::Kind;
use tidepool_checkpoint::Checkpoint;
use tidepool_config::{Run, input_error};
use tidepool_hub::ModelSource;
use tidepool_model::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, EncoderUse, ExportWriter, FileEncoding, MODEL_CONFIG, MODEL_WEIGHTS, ModelFiles,
    Network, Output, Parameter, WeightFiles, WeightSource,
};
use tidepool_systems::{Policy, Role};

use crate::checkpoints::open_named;
use crate::library::Library;
use crate::models::{BASE_CHECKSUM, BASE_QUANTIZATION, RunModel, weight_format};
use crate::run_folder::FINISHED;

/// The file that marks a checkpoint of a whole model, if an export of it needs the base model's files.
pub(crate) const NEEDS_BASE: &str = "export_needs_base.txt";
/// The file of a merged model that says which weights its adapter was added to.
const MERGE_NOTE: &str = "merged.txt";

/// How a checkpoint is exported.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Whether adapters are added to the base model's weights, which gives a whole model.
    pub merge: bool,
    /// Whether adapters that were trained on quantised weights are merged into the unquantised ones instead.
    pub unquantized_base: bool,
    /// Whether the weights are rounded to bf16.
    pub bf16: bool,
    /// The base model to merge into or to take the layout from, if it has moved since the run. Its files must be the same.
    pub base_model: Option<PathBuf>,
}

/// What goes into the folder.
struct Contents {
    /// What it is, for the message that ends the export.
    what: String,
    /// The name of the file of weights.
    file: &'static str,
    /// The name and the contents of the file that describes the weights.
    config: (String, Vec<u8>),
    weights: WeightSource,
    parameters: Vec<Parameter>,
    /// If adapters are merged, the network that has them.
    merged: Option<Arc<Network>>,
    /// The model whose layout the folder has, if that is not the checkpoint's, and its files.
    base: Option<(RunModel, WeightFiles)>,
}

/// Writes the policy of `from`, a checkpoint or a run folder, to the new folder `to`. Returns a line that says what it
/// wrote.
pub fn export(from: &Path, to: &Path, options: &ExportOptions) -> Result<String> {
    export_with_library(from, to, options, &Library::default())
}

/// Like [`export`], where the model may be of any architecture in `library`.
pub fn export_with_library(from: &Path, to: &Path, options: &ExportOptions, library: &Library) -> Result<String> {
    // This drops any slash at the end of the path, so that it can take an extension.
    let to: PathBuf = to.components().collect();
    let is_free = to.symlink_metadata().is_err() || to.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    if !is_free || to.file_name().is_none() {
        return Err(input_error!("{} exists, and nothing is overwritten; give `--to` a new folder", to.display()));
    }
    let checkpoint = open_named(from)?;
    let finished_at =
        std::fs::read_to_string(from.join(FINISHED)).ok().and_then(|text| text.trim().parse::<u64>().ok());
    if let Some(last) = finished_at.filter(|&last| last > checkpoint.record.step) {
        tracing::warn!(
            "the run finished at step {last}, which has no checkpoint; its `model` folder is newer than this export"
        );
    }
    let kind = if options.bf16 { Kind::BFloat16 } else { Kind::Float };
    let is_adapter = checkpoint.file(&in_policy(ADAPTER_WEIGHTS)).is_some();
    if options.merge && !is_adapter {
        tracing::warn!("the run trained all its weights, so there is nothing to merge");
    }
    let moved_base = options.base_model.as_deref();
    if moved_base.is_some() && !(is_adapter && options.merge) && checkpoint.file(NEEDS_BASE).is_none() {
        return Err(input_error!("`--base` applies only when an adapter is merged, or a layout is kept; leave it out"));
    }
    if options.unquantized_base && !(options.merge && weight_format(checkpoint.run()?.policy.quantization).is_some()) {
        return Err(input_error!("`--unquantized-base` applies only to the merge of a run on quantised weights"));
    }
    let Contents { what, file, config, weights, parameters, merged, base } =
        tidepool_torch::catch(|| match (is_adapter, options.merge) {
            (false, _) => whole_model(&checkpoint, moved_base, kind, library),
            (true, false) => adapter(&checkpoint),
            (true, true) => merged_model(&checkpoint, options, kind, library),
        })?;
    let mut model_files = tokenizer_files(&checkpoint)?;
    model_files.push(config);
    if merged.is_some() {
        model_files.retain(|(name, _)| name != BASE_CHECKSUM && name != BASE_QUANTIZATION);
        model_files.push((MERGE_NOTE.into(), format!("This is {what}.\n").into()));
    }
    let mut tensors =
        Vec::from_iter(parameters.iter().map(|parameter| (parameter.name.clone(), parameter.shape.clone())));
    if let Some((model, files)) = &base {
        model_files = model.with_base_files(model_files, kind)?;
        tensors = files.exported_tensors(&model.network.architecture)?;
    }
    let write = || {
        let mut writer = ExportWriter::start(&to, &model_files, file, kind, tensors)?;
        for (parameter, weight) in parameters.iter().zip(weights.read_merged(parameters.clone(), merged.as_deref())) {
            match &base {
                Some((_, files)) => files.append_parameter(&mut writer, parameter, &weight?)?,
                None => writer.append(&weight?)?,
            }
        }
        if let Some((_, files)) = &base {
            files.append_untrained(&mut writer)?;
        }
        writer.finish()
    };
    tidepool_torch::catch(write).with_context(|| format!("cannot write the model to {}", to.display()))?;
    let precision = if options.bf16 { "bf16" } else { "f32" };
    Ok(format!("wrote step {} to {}, in {precision}, as {what}", checkpoint.record.step, to.display()))
}

fn whole_model(checkpoint: &Checkpoint, moved_base: Option<&Path>, kind: Kind, library: &Library) -> Result<Contents> {
    let config = serde_json::from_slice(&checkpoint.read(&in_policy(MODEL_CONFIG))?)?;
    let mut architecture = library.families.parse(Output::Tokens, &config, &Map::new())?;
    let mut base = None;
    if checkpoint.file(NEEDS_BASE).is_some() {
        let model = open_base(checkpoint, moved_base, library)?;
        // The checkpoint's own config describes the text model alone, even if it holds a vision tower too.
        architecture = model.network.architecture.clone();
        base = model.export_base(&model.open_weights(0)?).cloned().map(|files| (model, files));
    }
    let files = WeightFiles::of_model(&[checkpoint.folder().join(in_policy(MODEL_WEIGHTS))], &architecture)?;
    Ok(Contents {
        base,
        what: "a Hugging Face model".into(),
        file: MODEL_WEIGHTS,
        config: architecture.config_file(kind),
        weights: WeightSource { files: vec![files], seed: 0 },
        parameters: architecture.parameters().collect(),
        merged: None,
    })
}

fn adapter(checkpoint: &Checkpoint) -> Result<Contents> {
    if !checkpoint.run()?.policy.config_overrides.is_empty() {
        tracing::warn!(
            "an adapter cannot carry `policy.config_overrides`; apply them to the base model when you load it, \
             or use `--merge`"
        );
    }
    let files = WeightFiles::open(&[checkpoint.folder().join(in_policy(ADAPTER_WEIGHTS))])?;
    Ok(Contents {
        base: None,
        what: "a PEFT adapter".into(),
        file: ADAPTER_WEIGHTS,
        config: (ADAPTER_CONFIG.into(), checkpoint.read(&in_policy(ADAPTER_CONFIG))?),
        parameters: files.parameters().collect(),
        weights: WeightSource { files: vec![files], seed: 0 },
        merged: None,
    })
}

fn merged_model(checkpoint: &Checkpoint, options: &ExportOptions, kind: Kind, library: &Library) -> Result<Contents> {
    let Run { policy, seed, .. } = checkpoint.run()?;
    let folder = checkpoint.folder().join(Policy::NAME);
    let mut model = open_base(checkpoint, options.base_model.as_deref(), library)?;
    let architecture = &model.network.architecture;
    let name = model.source.name().escape_debug();
    if options.unquantized_base && matches!(architecture.file_encoding, Some(FileEncoding::Bitsandbytes { .. })) {
        return Err(input_error!("the files of {name} are quantised themselves; leave out `--unquantized-base`"));
    }
    let base = match weight_format(policy.quantization) {
        Some(format) if options.unquantized_base => format!("{name} unquantised, though it was trained on {format:?}"),
        Some(format) => format!("{name} rounded to {format:?}, as it was trained"),
        None => name.to_string(),
    };

    let lora = tidepool_model::read_adapter(&folder, architecture)?;
    let format = weight_format(policy.quantization).filter(|_| !options.unquantized_base);
    model.network = Arc::new(model.network.as_ref().clone().with_lora(Some(lora)).with_weight_format(format));
    model.adapter = Some(folder);
    let weights = model.open_weights(seed)?;
    Ok(Contents {
        what: format!("a merged model, whose base is {base}"),
        file: MODEL_WEIGHTS,
        config: model.network.architecture.config_file(kind),
        parameters: model.network.architecture.parameters().collect(),
        merged: Some(model.network.clone()),
        base: model.export_base(&weights).cloned().map(|files| (model, files)),
        weights,
    })
}

/// The model that the run of `checkpoint` started from, without any adapter.
fn open_base(checkpoint: &Checkpoint, moved_base: Option<&Path>, library: &Library) -> Result<RunModel> {
    let Run { policy, .. } = checkpoint.run()?;
    let source = match moved_base {
        Some(path) => ModelSource::open(&std::path::absolute(path)?.to_string_lossy(), None)?,
        None => ModelSource::open(&policy.model, policy.revision.as_deref())
            .context("this export needs the base model, which `--base` can name")?,
    };
    // A tower that was not trained is copied from the files, like any other tensor that the run did not use.
    let encoder_use = if policy.freeze_vision_tower { EncoderUse::Unused } else { EncoderUse::Trained };
    let architecture =
        library.families.parse_with_encoder(Output::Tokens, source.config(), &policy.config_overrides, encoder_use)?;
    let size = architecture.outline.vocab_size as usize;
    let base = RunModel {
        section: Policy::NAME,
        source,
        network: Arc::new(Network::new(architecture, Kind::Float, size, false, 1)),
        adapter: None,
        reference: None,
        loads_weights: policy.load_weights,
        processor_overrides: policy.processor_overrides,
        checkpoint_tower: None,
    };
    let recorded = checkpoint.fingerprints()?;
    if base.fingerprints()?.iter().any(|(name, sum)| recorded.get(name) != Some(sum)) {
        return Err(input_error!(
            "the files of {} are not those that the run started from; name those with `--base`",
            base.source.name()
        ));
    }
    Ok(base)
}

fn tokenizer_files(checkpoint: &Checkpoint) -> Result<ModelFiles> {
    let prefix = in_policy("");
    let names = checkpoint.names().filter_map(|name| name.strip_prefix(&prefix));
    let others = names.filter(|name| !name.ends_with(".safetensors") && ![MODEL_CONFIG, ADAPTER_CONFIG].contains(name));
    others.map(|name| Ok((name.into(), checkpoint.read(&in_policy(name))?))).collect()
}

fn in_policy(name: &str) -> String {
    format!("{}/{name}", Policy::NAME)
}
