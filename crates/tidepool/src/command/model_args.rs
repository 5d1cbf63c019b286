//! How `eval`, `generate` and `serve` name a model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use serde_json::Value;
use tidepool_checkpoint::CONFIG;
use tidepool_config::{ByteSize, Config, Lora, Precision, Run, Source, input_error};
use tidepool_model::{ADAPTER_CONFIG, MODEL_CONFIG};
use tidepool_systems::{Policy, Role};

use super::Dtype;
use crate::service::{Running, Service};
use crate::{resume, run_folder};

#[derive(Args)]
pub struct ModelArgs {
    /// A hub id, or the folder of a model, an adapter, a checkpoint or a run
    pub model: String,
    /// The number format to compute in [default: bf16 where it is fast]
    #[arg(long, value_enum, ignore_case = true)]
    dtype: Option<Dtype>,
    /// What tensors may take, such as 4GiB [default: most of what is free]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    /// The longest sequence, in tokens [default: the model's, if that fits]
    #[arg(long, value_name = "N")]
    max_context: Option<usize>,
    /// A Jinja file in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

impl ModelArgs {
    pub fn start(&self) -> Result<(Service, Running)> {
        let mut run = Run::default();
        run.data.chat_template = self.chat_template.clone();
        choose_model(&mut run, &self.model)?;
        if run_folder::holds_run(self.model.as_ref()) {
            let trained = Config::from_file(&Path::new(&self.model).join(CONFIG), &[])?.run.data;
            let has_own = |source: &Source| source.system_prompt.is_some() || source.prompt_template.is_some();
            if trained.system_prompt.is_some() || trained.prompt_template.is_some() || trained.train.iter().any(has_own)
            {
                tracing::warn!("the run had a system prompt or a prompt template, and neither is added here");
            }
            (run.data.chat, run.data.chat_template_args) = (trained.chat, trained.chat_template_args);
        }
        run.policy.precision = self
            .dtype
            .map_or(Precision::Auto, |dtype| if dtype == Dtype::Bf16 { Precision::Bf16 } else { Precision::F32 });
        (run.devices.memory, run.devices.threads) = (self.memory, self.threads.map(Into::into));
        Service::start(run, self.max_context)
    }
}

/// Makes `name` the policy. A run folder stands for its final model, or else its newest checkpoint.
pub fn choose_model(run: &mut Run, name: &str) -> Result<()> {
    let (path, policy) = (Path::new(name), &mut run.policy);
    (policy.model, policy.revision, policy.lora, policy.load_weights) = (name.into(), None, None, true);
    if !path.exists() && !name.starts_with("./") && !name.starts_with("../") {
        return Ok(());
    }
    let holds_model = |folder: &PathBuf| [MODEL_CONFIG, ADAPTER_CONFIG].iter().any(|file| folder.join(file).exists());
    let folder = match [path.into(), path.join(run_folder::MODEL)].into_iter().find(holds_model) {
        Some(folder) => folder,
        None if run_folder::holds_run(path) => resume::open_named(path)?.folder().join(Policy::NAME),
        None => path.into(),
    };
    let folder = std::path::absolute(folder)?;
    policy.model = folder.display().to_string();
    let Ok(text) = std::fs::read(folder.join(ADAPTER_CONFIG)) else { return Ok(()) };
    let adapter: Value = serde_json::from_slice(&text).unwrap_or_default();
    let base = adapter["base_model_name_or_path"].as_str();
    policy.model = base
        .ok_or_else(|| {
            input_error!("{} names no `base_model_name_or_path`; add it", folder.join(ADAPTER_CONFIG).display())
        })?
        .into();
    policy.revision = adapter["revision"].as_str().map(Into::into);
    // It may have been trained with a template of its own.
    run.data.chat_template =
        run.data.chat_template.take().or(Some(folder.join("chat_template.jinja")).filter(|file| file.exists()));
    let mut lora = Lora::default();
    lora.adapter = Some(folder);
    policy.lora = Some(lora);
    Ok(())
}
