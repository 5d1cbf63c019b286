//! How `eval`, `generate` and `serve` name a model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use tidepool_config::{ByteSize, Data, Precision, Quantization, Run, Source};

use tidepool_launch::{InferenceModel, Library, SavedModel, use_as_policy};

/// A number format to compute in.
#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    F32,
    Bf16,
    F16,
}

/// How to hold the matrices.
#[derive(Clone, Copy, ValueEnum)]
enum MatrixFormat {
    Nf4,
    Int8,
    Off,
}

#[derive(Args)]
pub struct ModelArgs {
    /// A hub id, or the folder of a model, an adapter, a checkpoint or a run
    pub model: String,
    /// The number format to compute in [default: 16 bits where they are fast]
    #[arg(long, value_enum, ignore_case = true)]
    dtype: Option<Dtype>,
    /// Hold the matrices in fewer bits [default: as a bitsandbytes model has them, or as an adapter was trained]
    #[arg(long, value_enum, ignore_case = true)]
    quantization: Option<MatrixFormat>,
    /// What tensors may take, such as 4GiB [default: most of what is free]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    /// The longest sequence, in tokens [default: the model's, if that fits]
    #[arg(long, value_name = "N")]
    pub max_context: Option<usize>,
    /// A Jinja file in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

impl ModelArgs {
    /// Finds the model, which is prompted as the run that trained it did. No weight is loaded yet.
    ///
    /// `load_vision_tower` is as in a config.
    pub fn resolve(&self, library: &Library, load_vision_tower: Option<bool>) -> Result<InferenceModel> {
        let mut run = Run::default();
        run.data.chat_template = self.chat_template.clone();
        if let Some(training) = choose_model(&mut run, &self.model)? {
            prompt_as_trained(&mut run, &training, |_| false);
            if training.data.prompt_template.is_some() || has_own_template(&training.data.train) {
                tracing::warn!("the run had a prompt template, which needs a row's columns and is not applied here");
            }
        }
        run.policy.precision = match self.dtype {
            None => Precision::Auto,
            Some(Dtype::F32) => Precision::F32,
            Some(Dtype::Bf16) => Precision::Bf16,
            Some(Dtype::F16) => Precision::F16,
        };
        run.policy.quantization = self.quantization.map(|format| match format {
            MatrixFormat::Nf4 => Quantization::Nf4,
            MatrixFormat::Int8 => Quantization::Int8,
            MatrixFormat::Off => Quantization::Off,
        });
        run.policy.load_vision_tower = load_vision_tower;
        run.devices.memory = self.memory;
        run.devices.threads = self.threads.map(Into::into);
        InferenceModel::resolve(run, library)
    }
}

/// Makes `name` the policy. Returns the settings of the run that trained it, if those are known.
pub fn choose_model(run: &mut Run, name: &str) -> Result<Option<Run>> {
    let is_path = Path::new(name).exists() || name.starts_with("./") || name.starts_with("../");
    let policy = &mut run.policy;
    policy.model = if is_path { std::path::absolute(name)?.display().to_string() } else { name.into() };
    policy.revision = None;
    policy.lora = None;
    policy.quantization = None;
    policy.reference_quantization = None;
    policy.reference = None;
    policy.load_weights = true;
    policy.load_vision_tower = None;
    policy.freeze_vision_tower = true;
    let Some(saved) = SavedModel::find(&policy.model)? else { return Ok(None) };
    if let Some(training) = saved.training.as_ref().filter(|one| saved.base.is_some() && !one.policy.load_weights) {
        // The adapter's base weights were random, and are drawn again.
        run.seed = training.seed;
    }
    use_as_policy(run, &saved)?;
    Ok(saved.training)
}

/// Has `run` build prompts and end completions as `training` did, wherever it has no setting of its own.
///
/// `is_overridden` tells the settings that the user has given, even if as empty.
pub fn prompt_as_trained(run: &mut Run, training: &Run, is_overridden: impl Fn(&str) -> bool) {
    let data = &mut run.data;
    if !is_overridden("data.chat") {
        data.chat &= training.data.chat;
    }
    if !is_overridden("data.chat_template_args") {
        for (name, value) in &training.data.chat_template_args {
            data.chat_template_args.entry(name).or_insert_with(|| value.clone());
        }
    }
    if !is_overridden("data.template_date") && data.template_date.is_none() {
        data.template_date.clone_from(&training.data.template_date);
    }
    if !is_overridden("data.system_prompt") && data.system_prompt.is_none() {
        data.system_prompt = trained_system_prompt(&training.data);
    }
    if !is_overridden("policy.processor_overrides") && run.policy.processor_overrides.is_empty() {
        run.policy.processor_overrides.clone_from(&training.policy.processor_overrides);
    }
    if !is_overridden("rollout.stop") && run.rollout.stop.is_empty() {
        run.rollout.stop.clone_from(&training.rollout.stop);
    }
}

/// The value that all `sources` have for a setting, which is their `own` or else `usual`. `None` if they differ.
pub fn shared_setting<'a>(
    sources: &'a [Source],
    usual: &'a Option<String>,
    own: impl Fn(&Source) -> &Option<String>,
) -> Option<Option<&'a String>> {
    let mut values = sources.iter().map(|source| own(source).as_ref().or(usual.as_ref()));
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)
}

fn trained_system_prompt(data: &Data) -> Option<String> {
    let shared = shared_setting(&data.train, &data.system_prompt, |source| &source.system_prompt);
    if shared.is_none() {
        tracing::warn!(
            "the run's sources had different system prompts; only its `data.system_prompt`, if any, is used"
        );
    }
    shared.unwrap_or(data.system_prompt.as_ref()).filter(|text| !text.is_empty()).cloned()
}

fn has_own_template(sources: &[Source]) -> bool {
    sources.iter().any(|source| source.prompt_template.is_some())
}
