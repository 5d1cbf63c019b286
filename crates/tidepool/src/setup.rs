//! From a config to a run that is known to fit, with its files at hand and a folder to write to.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use tidepool_config::{Config, Run};
use tidepool_data::{ModelSource, Order, PromptStream, Tokenizer};
use tidepool_model::{Export, WeightFiles};
use tidepool_systems::SetupTimingPlugin;

use crate::workload::{Split, Workload, unusable};
use crate::{Plan, run_folder};

/// A run that has passed its checks and has a folder. No weight is in memory yet.
pub struct Setup {
    pub(crate) workload: Workload,
    pub(crate) folder: PathBuf,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) stop_ids: Vec<u32>,
    pub(crate) training_prompts: Arc<PromptStream>,
    pub(crate) held_out_prompts: Option<Arc<PromptStream>>,
    pub(crate) files: Arc<WeightFiles>,
    pub(crate) export: Arc<Export>,
    pub(crate) timing: SetupTimingPlugin,
    pub(crate) plan: Plan,
}

impl Setup {
    /// Checks `config`, downloads its model if need be, and creates the run folder: `out`, or a new one under `runs/`.
    pub fn new(config: &Config, out: Option<&Path>) -> Result<Self> {
        Self::gather(config.run.clone(), out).map_err(|error| config.locate(error))
    }

    /// The run folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The model, objective and sampling settings that the config resolved to, as lines for a person to read.
    pub fn summary(&self) -> String {
        let Run { algorithm, rollout, .. } = &self.workload.run;
        let mut lines = self.plan.headlines();
        lines.push((
            "algorithm",
            format!("{}, {}", algorithm.name, algorithm.loss_agg_mode.as_deref().unwrap_or_default()),
        ));
        let parts = [
            ("  advantage", &algorithm.advantage),
            ("  policy loss", &algorithm.policy_loss),
            ("  KL loss", &algorithm.kl_loss),
            ("  entropy loss", &algorithm.entropy_loss),
        ];
        lines.extend(parts.into_iter().filter_map(|(label, part)| Some((label, part.as_ref()?.to_string()))));
        let top_k = rollout.top_k.map(|top_k| format!(", top-k {top_k}")).unwrap_or_default();
        let sampling = format!(
            "temperature {}{top_k}, top-p {}, stop ids {:?}",
            rollout.temperature, rollout.top_p, self.stop_ids
        );
        lines.extend([("sampling", sampling), ("run folder", self.folder.display().to_string())]);
        crate::plan::labelled(&lines)
    }

    fn gather(run: Run, out: Option<&Path>) -> Result<Self> {
        let started = Instant::now();
        out.map(run_folder::check).transpose()?;
        let mut workload = Workload::gather(run, None)?;
        let tokenizer = match workload.tokenizer.clone() {
            Some(tokenizer) => tokenizer,
            // This fails, and says what is missing.
            None => Arc::new(Tokenizer::load(&workload.source, &workload.run.data)?),
        };
        let plan = Plan::of(&workload)?;
        plan.require_fit()?;
        let shapes = plan.shapes;
        shapes.write_to(&mut workload.run);
        let Workload { run, network, source, .. } = &workload;
        plan.check_spill_folder(out.unwrap_or(".".as_ref()))?;

        let (headroom, context) = (plan.prompt_headroom(&workload), shapes.context(&workload));
        let stream = |split: &Split, order| {
            Arc::new(PromptStream::new(
                split.dataset.clone(),
                tokenizer.clone(),
                order,
                split.longest_prompt(headroom, context),
            ))
        };
        let training_prompts =
            stream(&workload.training, if run.data.shuffle { Order::Shuffled { seed: run.seed } } else { Order::File });
        let held_out_prompts = workload.held_out.as_ref().map(|split| stream(split, Order::File));
        let mut stop_ids = [tokenizer.end_of_sequence_ids(), &run.rollout.stop_token_ids].concat();
        stop_ids.sort_unstable();
        stop_ids.dedup();

        let fetch_started = Instant::now();
        let files = Arc::new(
            WeightFiles::open(&source.weight_files()?, &network.architecture).with_context(|| unusable(source))?,
        );
        let timing = SetupTimingPlugin {
            started,
            generation_init: workload.tokenizer_time,
            weight_fetch: fetch_started.elapsed(),
        };
        let companions = companions(source, run)?;
        let folder = run_folder::create(out, run)?;
        let export = Arc::new(Export { folder: folder.join(run_folder::MODEL), companions });
        Ok(Self {
            workload,
            folder,
            tokenizer,
            stop_ids,
            training_prompts,
            held_out_prompts,
            files,
            export,
            timing,
            plan,
        })
    }
}

/// The files that go with the exported weights. They are read now, so that nothing that happens to them can cost the run.
fn companions(source: &ModelSource, run: &Run) -> Result<Vec<(String, Vec<u8>)>> {
    let named = |path: PathBuf| (path.file_name().unwrap_or_default().to_string_lossy().into_owned(), path);
    // Last, so that the template that the model is trained with replaces its own.
    let custom_template = run.data.chat_template.clone().map(|path| ("chat_template.jinja".into(), path));
    let read = |(name, path): (String, PathBuf)| {
        Ok((name, fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?))
    };
    source.companion_files()?.into_iter().map(named).chain(custom_template).map(read).collect()
}
