//! From a config to a run that is known to fit, with its files at hand and a folder to write to.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tidepool_checkpoint::{CONFIG, Fingerprints, INPUTS};
use tidepool_config::{Config, Run};
use tidepool_data::{Order, PromptStream, Tokenizer};
use tidepool_model::{Companions, Export, Origin};
use tidepool_systems::{Policy, Restored, SetupTimingPlugin};

use crate::resume::{Start, prepare_logs};
use crate::run_folder::RunFolder;
use crate::workload::{Split, Workload};
use crate::{Plan, idle_settings, model_files, run_folder};

/// A run that has passed its checks and has a folder. No weight is in memory yet.
pub struct Setup {
    pub(crate) workload: Workload,
    pub(crate) folder: Arc<RunFolder>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) stop_ids: Vec<u32>,
    pub(crate) training_prompts: Arc<PromptStream>,
    pub(crate) held_out_prompts: Option<Arc<PromptStream>>,
    pub(crate) origin: Arc<Origin>,
    pub(crate) restored: Option<Arc<Restored>>,
    pub(crate) checkpoint_files: Companions,
    /// How the run differs from the one that it continues.
    changes: Vec<String>,
    pub(crate) export: Arc<Export>,
    pub(crate) timing: SetupTimingPlugin,
    pub(crate) plan: Plan,
}

impl Setup {
    /// Checks `config`, downloads its model if need be, and creates the run folder: `out`, or a new one under `runs/`.
    ///
    /// If `out` holds this run already, it is resumed. If that has ended, the error is an [`AlreadyFinished`](crate::AlreadyFinished).
    pub fn new(config: &Config, out: Option<&Path>) -> Result<Self> {
        Self::gather(config.run.clone(), out).map_err(|error| config.locate(error))
    }

    /// The run folder.
    pub fn folder(&self) -> &Path {
        &self.folder.path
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
        lines.extend([("sampling", sampling), ("run folder", self.folder().display().to_string())]);
        if let Some(Restored { checkpoint, is_branch, .. }) = self.restored.as_deref() {
            let label = if *is_branch { "branched from" } else { "resumed from" };
            lines.push((label, format!("{} (step {})", checkpoint.folder().display(), checkpoint.record.step)));
        }
        lines.extend(self.changes.iter().map(|change| ("  changed", change.clone())));
        crate::plan::labelled(&lines)
    }

    pub(crate) fn first_step(&self) -> u64 {
        self.restored.as_ref().map_or(0, |restored| restored.checkpoint.record.step)
    }

    fn gather(mut run: Run, out: Option<&Path>) -> Result<Self> {
        let started = Instant::now();
        let start = Start::find(&mut run, out)?;
        let (workload, tokenizer, plan) = start.keeping_shapes(run, settle)?;
        let Workload { run, network, source, .. } = &workload;
        idle_settings::warn(run);
        plan.check_spill_folder(out.unwrap_or(".".as_ref()))?;

        let fetch_started = Instant::now();
        let adapter = run.policy.lora.as_ref().and_then(|lora| lora.adapter.as_deref());
        let origin = Arc::new(model_files::open_origin(source, network, adapter, run.seed)?);
        let fingerprints = fingerprints(&workload, adapter)?;
        let timing = SetupTimingPlugin {
            started,
            generation_init: workload.tokenizer_time,
            weight_fetch: fetch_started.elapsed(),
        };
        let changes = start.compare(run, &fingerprints)?;
        let companions = model_files::companions(source, network, run.data.chat_template.as_deref())?;

        let (folder, restored) = start.take_folder(run, &fingerprints, out)?;
        let mut checkpoint_files =
            vec![(INPUTS.into(), serde_json::to_vec_pretty(&fingerprints)?), (CONFIG.into(), run.to_ron()?.into())];
        folder.describe(&checkpoint_files)?;
        prepare_logs(&folder.path, restored.as_ref())?;
        checkpoint_files
            .extend(companions.iter().map(|(name, contents)| (format!("{}/{name}", Policy::NAME), contents.clone())));

        let stream = |split: &Split, order, limit: Option<usize>| {
            Arc::new(PromptStream::new(
                split.dataset.clone(),
                tokenizer.clone(),
                order,
                limit.expect("it has been settled"),
            ))
        };
        let order = if run.data.shuffle { Order::Shuffled { seed: run.seed } } else { Order::File };
        let mut stop_ids = [tokenizer.end_of_sequence_ids(), &run.rollout.stop_token_ids].concat();
        stop_ids.sort_unstable();
        stop_ids.dedup();
        Ok(Self {
            training_prompts: stream(&workload.training, order, run.data.max_prompt_tokens),
            held_out_prompts: workload
                .held_out
                .as_ref()
                .map(|split| stream(split, Order::File, run.eval.max_prompt_tokens)),
            export: Arc::new(Export { folder: folder.path.join(run_folder::MODEL), companions }),
            folder: Arc::new(folder),
            restored: restored.map(Arc::new),
            workload,
            tokenizer,
            stop_ids,
            origin,
            checkpoint_files,
            changes,
            timing,
            plan,
        })
    }
}

/// Checks that `run` fits, and fills in every setting that it left open.
fn settle(run: Run) -> Result<(Workload, Arc<Tokenizer>, Plan)> {
    let mut workload = Workload::gather(run, None)?;
    let tokenizer = match workload.tokenizer.clone() {
        Some(tokenizer) => tokenizer,
        // This fails, and says what is missing.
        None => Arc::new(Tokenizer::load(&workload.source, &workload.run.data)?),
    };
    let plan = Plan::of(&workload)?;
    plan.require_fit()?;
    plan.shapes.write_to(&mut workload.run);
    let (headroom, context) = (plan.prompt_headroom(&workload), plan.shapes.context(&workload));
    workload.run.data.max_prompt_tokens = Some(workload.training.longest_prompt(headroom, context));
    if let Some(split) = &workload.held_out {
        workload.run.eval.max_prompt_tokens = Some(split.longest_prompt(headroom, context));
    }
    Ok((workload, tokenizer, plan))
}

fn fingerprints(workload: &Workload, adapter: Option<&Path>) -> Result<Fingerprints> {
    let mut all = model_files::fingerprints(Policy::NAME, &workload.source, adapter)?;
    all.insert("data.train".into(), workload.training.dataset.checksum().into());
    all.extend(workload.held_out.as_ref().map(|split| ("data.eval".into(), split.dataset.checksum().into())));
    if let Some(template) = &workload.run.data.chat_template {
        all.insert("data.chat_template".into(), model_files::checksum([template.clone()])?);
    }
    Ok(all)
}
