//! From a config to a run that is known to fit, with its files at hand and a folder to write to.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tidepool_algorithm::Library;
use tidepool_checkpoint::{CONFIG, Fingerprints, INPUTS};
use tidepool_config::{Config, Data, Run, setting_error};
use tidepool_data::{Order, PromptStream, Tokenizer};
use tidepool_model::{Companions, Export, Origin};
use tidepool_systems::{Judge, Policy, PromptsPlugin, Restored, Role, SetupTimingPlugin};

use crate::resume::{Start, prepare_logs};
use crate::run_folder::RunFolder;
use crate::split::Split;
use crate::workload::Workload;
use crate::{Plan, idle_settings, models, run_folder, shapes};

/// A run that has passed its checks and has a folder. No weight is in memory yet.
pub struct Setup {
    pub(crate) workload: Workload,
    pub(crate) folder: Arc<RunFolder>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) stop_ids: Vec<u32>,
    pub(crate) prompts: PromptsPlugin,
    pub(crate) judge: Option<Judge>,
    pub(crate) held_out_prompts: Option<Arc<PromptStream>>,
    pub(crate) origins: BTreeMap<&'static str, Arc<Origin>>,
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
        Self::with_library(config, out, &Library::default())
    }

    /// The same, where the config may name any algorithm or part in `library`.
    pub fn with_library(config: &Config, out: Option<&Path>, library: &Library) -> Result<Self> {
        Self::gather(config.run.clone(), out, library).map_err(|error| config.locate(error))
    }

    /// The number of the run's last step.
    pub fn steps(&self) -> u64 {
        self.workload.run.steps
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
        let parts = algorithm
            .parts()
            .into_iter()
            .filter_map(|(setting, part)| Some((setting, part.filter(|part| part.name != "none")?)));
        lines.extend(parts.map(|(setting, part)| ("", format!("{setting}: {part}"))));
        if [&self.workload.training].into_iter().chain(&self.workload.held_out).any(Split::generates) {
            let top_k = rollout.top_k.map(|top_k| format!(", top-k {top_k}")).unwrap_or_default();
            lines.push((
                "sampling",
                format!(
                    "temperature {}{top_k}, top-p {}, stop ids {:?}",
                    rollout.temperature, rollout.top_p, self.stop_ids
                ),
            ));
        }
        lines.push(("run folder", self.folder().display().to_string()));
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

    fn gather(mut run: Run, out: Option<&Path>, library: &Library) -> Result<Self> {
        let started = Instant::now();
        let start = Start::find(&mut run, out, library)?;
        let (workload, tokenizer, plan) = start.keeping_shapes(run, |run| settle(run, library))?;
        let Workload { run, models, .. } = &workload;
        idle_settings::warn(&workload, library);
        plan.check_spill_folder(out.unwrap_or(".".as_ref()))?;
        let judge = judge(&workload, &plan)?;

        let fetch_started = Instant::now();
        let origins = models
            .all()
            .map(|member| Ok((member.section, Arc::new(member.open_origin(run.seed)?))))
            .collect::<Result<_>>()?;
        let fingerprints = fingerprints(&workload)?;
        let timing = SetupTimingPlugin {
            started,
            generation_init: models.tokenizer_time,
            weight_fetch: fetch_started.elapsed(),
        };
        let changes = start.compare(run, &fingerprints)?;
        let companions = models.policy.companions(run.data.chat_template.as_deref())?;

        let (folder, restored) = start.take_folder(&workload, &fingerprints, out)?;
        let mut checkpoint_files =
            vec![(INPUTS.into(), serde_json::to_vec_pretty(&fingerprints)?), (CONFIG.into(), run.to_ron()?.into())];
        folder.describe(&checkpoint_files)?;
        prepare_logs(&folder.path, restored.as_ref())?;
        let by_model = companions
            .iter()
            .map(|file| (Policy::NAME, file.clone()))
            .chain(models.critic.iter().map(|critic| (critic.section, critic.config_file())));
        checkpoint_files.extend(by_model.map(|(section, (name, contents))| (format!("{section}/{name}"), contents)));

        let stream = |split: &Split, order, limit: Option<usize>| {
            Arc::new(PromptStream::new(
                split.dataset.clone(),
                tokenizer.clone(),
                order,
                limit.expect("it has been settled"),
            ))
        };
        let order = if run.data.shuffle { Order::Shuffled { seed: run.seed } } else { Order::File };
        let expert_limit = run.data.max_prompt_tokens.map(|tokens| tokens + run.rollout.max_new_tokens);
        let mut stop_ids = [tokenizer.end_of_sequence_ids(), &run.rollout.stop_token_ids].concat();
        stop_ids.sort_unstable();
        stop_ids.dedup();
        Ok(Self {
            prompts: PromptsPlugin {
                training: stream(&workload.training, order, run.data.max_prompt_tokens),
                expert: workload.expert.as_ref().map(|split| stream(split, order, expert_limit)),
            },
            held_out_prompts: workload
                .held_out
                .as_ref()
                .map(|split| stream(split, Order::File, run.eval.max_prompt_tokens)),
            export: Arc::new(Export { folder: folder.path.join(run_folder::MODEL), companions }),
            folder: Arc::new(folder),
            restored: restored.map(Arc::new),
            workload,
            tokenizer,
            judge,
            stop_ids,
            origins,
            checkpoint_files,
            changes,
            timing,
            plan,
        })
    }
}

/// Checks that `run` fits, and fills in every setting that it left open.
fn settle(mut run: Run, library: &Library) -> Result<(Workload, Arc<Tokenizer>, Plan)> {
    shapes::note_open_shapes(&mut run);
    let mut workload = Workload::gather(run, library, None)?;
    let tokenizer = match workload.models.tokenizer.clone() {
        Some(tokenizer) => tokenizer,
        // This fails, and says what is missing.
        None => Arc::new(Tokenizer::load(&workload.models.policy.source, &workload.run.data)?),
    };
    let plan = Plan::of(&workload)?;
    plan.require_fit()?;
    plan.shapes.write_to(&mut workload.run);
    let (headroom, context) = (plan.prompt_headroom(&workload), plan.shapes.context(&workload));
    workload.run.data.max_prompt_tokens = Some(workload.training.limit_to(headroom, context));
    if let Some(split) = &mut workload.held_out {
        workload.run.eval.max_prompt_tokens = Some(split.limit_to(headroom, context));
    }
    Ok((workload, tokenizer, plan))
}

fn judge(workload: &Workload, plan: &Plan) -> Result<Option<Judge>> {
    let max_tokens = workload.judged_tokens(1, plan.shapes.context(workload));
    let (Some(member), Some(settings), Some(max_tokens)) =
        (&workload.models.reward_model, &workload.run.reward_model, max_tokens)
    else {
        return Ok(None);
    };
    let tokenizer = Arc::new(Tokenizer::load(&member.source, &Data::default())?);
    let architecture = &member.network.architecture;
    if tokenizer.vocabulary_size() as i64 > architecture.vocab_size {
        return Err(setting_error!("reward_model.model", "its tokenizer has more tokens than it embeds"));
    }
    for split in [&workload.training].into_iter().chain(&workload.held_out).filter(|split| split.generates()) {
        split.sample.iter().try_for_each(|prompt| tokenizer.encode_scored(&prompt.example.prompt, "").map(drop))?;
    }
    let pad_token_id = architecture.pad_token_id.and_then(|id| id.try_into().ok());
    Ok(Some(Judge { tokenizer, pad_token_id, max_tokens, weight: settings.weight }))
}

fn fingerprints(Workload { run, models, training, held_out, expert, .. }: &Workload) -> Result<Fingerprints> {
    let mut all = Fingerprints::new();
    for member in models.all() {
        all.extend(member.fingerprints()?);
    }
    for (setting, split) in
        [("data.train", Some(training)), ("data.eval", held_out.as_ref()), ("data.expert", expert.as_ref())]
    {
        all.extend(split.map(|split| (setting.into(), split.dataset.checksum().into())));
    }
    if let Some(template) = &run.data.chat_template {
        all.insert("data.chat_template".into(), models::checksum([template.clone()])?);
    }
    Ok(all)
}
