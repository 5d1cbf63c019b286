//! From a config to a run that is known to fit, with its files at hand and a folder to write to.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tidepool_checkpoint::{CONFIG, Checkpoint, Fingerprints, INPUTS};
use tidepool_collective::{Cluster, Rank};
use tidepool_config::{Config, Run, input_error};
use tidepool_data::Order;
use tidepool_model::{Export, ModelFiles, WeightSource};
use tidepool_systems::{EvaluatePlugin, Policy, PromptsPlugin, Restored, RewardPlugin, Role, SetupTimingPlugin, Wandb};

use crate::assemble::{
    EngineAccess, connect_servers, evaluate_plugin, open_engine, open_origins, reward_plugin, stream,
};
use crate::hardware::{MemoryClaimant, Target, own_gpu};
use crate::ranks::{Briefing, agree};
use crate::resume::{NothingTrained, Start, hub_rules, plan_restoring, prepare_logs};
use crate::run_folder::RunFolder;
use crate::split::Split;
use crate::workload::{CODE, Workload};
use crate::{Library, Plan, header, idle_settings, models, ranks, run_folder, shapes};

/// A run that has passed its checks and has a folder. No weight is in memory yet.
pub struct Setup {
    pub(crate) workload: Workload,
    pub(crate) folder: Arc<RunFolder>,
    pub(crate) prompts: PromptsPlugin,
    pub(crate) reward: RewardPlugin,
    pub(crate) evaluate: Option<EvaluatePlugin>,
    pub(crate) origins: BTreeMap<&'static str, Arc<WeightSource>>,
    pub(crate) restored: Option<Arc<Restored>>,
    pub(crate) checkpoint_files: ModelFiles,
    /// How the run differs from the one that it continues.
    changes: Vec<String>,
    training_lines: header::Lines,
    pub(crate) export: Arc<Export>,
    pub(crate) timing: SetupTimingPlugin,
    pub(crate) plan: Plan,
    pub(crate) plugin_changes: Vec<crate::library::Change>,
    pub(crate) engine: EngineAccess,
    pub(crate) cluster: Option<Arc<Cluster>>,
    fingerprints: Fingerprints,
}

/// Where a run goes and what it starts from, and how it differs from the one that it continues.
type Footing = (RunFolder, Option<Restored>, Vec<String>);

impl Setup {
    /// Checks `config`, downloads its model if need be, and creates the run folder: `out`, or a new one under `runs/`.
    ///
    /// Under torchrun or Slurm this process joins the other ranks, each of which must call this too.
    ///
    /// If `out` holds this run already, it is resumed. If that has ended, the error is an [`AlreadyFinished`](crate::AlreadyFinished).
    pub fn new(config: &Config, out: Option<&Path>) -> Result<Self> {
        Self::with_library(config, out, &Library::default())
    }

    /// The same, where the config may name anything in `library`.
    pub fn with_library(config: &Config, out: Option<&Path>, library: &Library) -> Result<Self> {
        let mut run = config.run.clone();
        let cluster = ranks::join(&mut run).map_err(|error| config.locate(error))?;
        let lead =
            |run, target| Self::lead(run, config.file(), out, library, target).map_err(|error| config.locate(error));
        let Some(cluster) = cluster else { return lead(run, Target::Here(Rank::default())) };

        let own_rank = cluster.launch.own_rank;
        let (mut gpu, ()) = agree(&cluster, own_gpu(&run, own_rank).map_err(|error| config.locate(error)), |_| ())?;
        ranks::level_free_memory(&cluster, &mut gpu)?;
        let target = Target::Measured(own_rank, gpu.as_ref());

        let led = (own_rank.rank == 0)
            .then(|| lead(run, target))
            .transpose()
            .and_then(|setup| setup.map(|one| Ok((one.briefing()?, one))).transpose());
        let (led, briefing) = agree(&cluster, led, |led| led.as_ref().map(|(briefing, _)| briefing.clone()))?;
        let own = led
            .map_or_else(|| Self::follow(&briefing.expect("rank 0 has one"), library, target), |(_, setup)| Ok(setup));
        let (setup, ()) = agree(&cluster, own, |_| ())?;
        let hardware = &setup.workload.hardware;
        hardware.mesh.connect(&cluster, hardware.device)?;
        Ok(Self { cluster: Some(Arc::new(cluster)), ..setup })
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
        let rollout = &self.workload.run.rollout;
        let mut lines = self.plan.headlines();
        lines.extend(self.training_lines.clone());
        if [&self.workload.training].into_iter().chain(&self.workload.held_out).any(Split::generates) {
            let top_k = rollout.top_k.map(|top_k| format!(", top-k {top_k}")).unwrap_or_default();
            let min_p = if rollout.min_p > 0.0 { format!(", min-p {}", rollout.min_p) } else { String::new() };
            lines.push((
                "sampling",
                format!(
                    "temperature {}{top_k}, top-p {}{min_p}, stop ids {:?}",
                    rollout.temperature,
                    rollout.top_p,
                    self.workload.stop_ids()
                ),
            ));
        }
        lines.extend(self.engine.server.iter().map(|server| ("generation", format!("vLLM at {}", server.address()))));
        lines.extend(self.workload.run.plugins.iter().map(|(name, settings)| ("plugin", format!("{name} {settings}"))));
        let secrets = self.workload.run.secret_settings();
        lines.extend((!secrets.is_empty()).then(|| ("not saved", format!("the secrets in {}", secrets.join(", ")))));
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

    /// Which rank this process is. Only rank 0 writes logs and feeds metric sinks.
    pub fn rank(&self) -> usize {
        self.workload.hardware.mesh.rank
    }

    /// `config_file` is the file that `run` was loaded from.
    fn lead(
        run: Run,
        config_file: Option<&Path>,
        out: Option<&Path>,
        library: &Library,
        target: Target<'_>,
    ) -> Result<Self> {
        match Self::lead_from(Start::find, run.clone(), config_file, out, library, target) {
            Err(error) if error.is::<NothingTrained>() => {
                Self::lead_from(Start::replacing, run, config_file, out, library, target)
            }
            outcome => outcome,
        }
    }

    fn lead_from(
        find_start: fn(&mut Run, Option<&Path>, &Library) -> Result<Start>,
        mut run: Run,
        config_file: Option<&Path>,
        out: Option<&Path>,
        library: &Library,
        target: Target<'_>,
    ) -> Result<Self> {
        let started = Instant::now();
        let start = find_start(&mut run, out, library)?;
        let (workload, plan) = start.keeping_shapes(run, |run| settle(run, library, false, target))?;
        idle_settings::warn(&workload, library);
        plan.check_spill_folder(out.unwrap_or(".".as_ref()))?;
        workload.run.log.wandb.as_ref().map_or(Ok(()), |_| Wandb::check())?;
        Self::gather(workload, plan, library, started, |workload, fingerprints| {
            // A run that has begun is held to its own record of its models.
            if start.is_afresh() {
                workload.models.require_trained_bases()?;
            }
            let changes = start.compare(&workload.run, fingerprints)?;
            let (folder, restored) = start.take_folder(workload, fingerprints, out)?;
            folder.describe(&workload.run, fingerprints, config_file)?;
            prepare_logs(&folder.path, restored.as_ref())?;
            Ok((folder, restored, changes))
        })
    }

    fn briefing(&self) -> Result<Briefing> {
        let origin =
            |restored: &Restored| anyhow::Ok((std::path::absolute(restored.checkpoint.folder())?, restored.is_foreign));
        Ok(Briefing {
            config: self.workload.run.to_ron_with_secrets()?,
            fingerprints: self.fingerprints.clone(),
            folder: std::path::absolute(self.folder())?,
            checkpoint: self.restored.as_deref().map(origin).transpose()?,
        })
    }

    fn follow(briefing: &Briefing, library: &Library, target: Target<'_>) -> Result<Self> {
        let (started, config) =
            (Instant::now(), Config::from_text("rank 0's config", &briefing.config, "".as_ref(), &[])?);
        let (workload, plan) = settle(config.run, library, false, target)?;
        Self::gather(workload, plan, library, started, |workload, fingerprints| {
            if let Some((name, _)) =
                briefing.fingerprints.iter().find(|&(name, sum)| fingerprints.get(name) != Some(sum))
            {
                return Err(input_error!("the files of `{name}` are not those that rank 0 has; copy them again"));
            }
            let patience = Duration::from_secs_f64((workload.run.devices.timeout_s / 2.0).min(90.0));
            let folder = RunFolder::shared(&briefing.folder, patience)?;
            let restore = |(path, is_foreign): &(std::path::PathBuf, bool)| {
                let opened = Checkpoint::open_verified(path);
                let checkpoint = opened.map_err(|fault| input_error!("the checkpoint {} {fault}", path.display()))?;
                plan_restoring(checkpoint, *is_foreign, workload, fingerprints)
            };
            Ok((folder, briefing.checkpoint.as_ref().map(restore).transpose()?, Vec::new()))
        })
    }

    /// `take_folder` comes once nothing else can fail. It gets the inputs' checksums.
    fn gather(
        workload: Workload,
        plan: Plan,
        library: &Library,
        started: Instant,
        take_folder: impl FnOnce(&Workload, &Fingerprints) -> Result<Footing>,
    ) -> Result<Self> {
        let Workload { run, models, .. } = &workload;
        let mut reward = reward_plugin(&workload, &plan)?;
        let order = if run.data.shuffle { Order::Shuffled { seed: run.seed } } else { Order::File };
        let expert_limit = run.data.max_prompt_tokens.map(|tokens| tokens + run.rollout.max_new_tokens);
        let prompts = PromptsPlugin {
            training: stream(&workload, &workload.training, order, run.data.max_prompt_tokens)?,
            expert: workload.expert.as_ref().map(|split| stream(&workload, split, order, expert_limit)).transpose()?,
        };
        let evaluate = evaluate_plugin(&workload)?;
        let servers = connect_servers(&workload)?;

        let training_lines = header::describe_training(&workload, library)?;

        let fetch_started = Instant::now();
        let origins = open_origins(&workload)?;
        let fingerprints = fingerprints(&workload)?;
        let timing = SetupTimingPlugin {
            started,
            generation_init: models.tokenizer_time,
            weight_fetch: fetch_started.elapsed(),
        };
        let mut model_files = models.policy.model_files(run.data.chat_template.as_deref(), &workload.stop_ids())?;
        model_files.extend(models.base_checksum_file(&fingerprints));

        let mut checkpoint_files =
            vec![(INPUTS.into(), serde_json::to_vec_pretty(&fingerprints)?), (CONFIG.into(), run.to_ron()?.into())];
        let (folder, restored, changes) = take_folder(&workload, &fingerprints)?;
        let engine = open_engine(&workload, servers, &folder.path)?;
        let rank = workload.hardware.mesh.rank;
        tidepool_inspect::Writer::withdraw_snapshot(&folder.path, rank);
        reward.failure_note = (rank == 0).then(|| folder.path.join(run_folder::CODE_FAILED));
        let by_model = model_files
            .iter()
            .map(|file| (Policy::NAME, file.clone()))
            .chain(models.critic.iter().map(|critic| (critic.section, critic.config_file())));
        checkpoint_files.extend(by_model.map(|(section, (name, contents))| (format!("{section}/{name}"), contents)));

        Ok(Self {
            export: Arc::new(Export { folder: folder.path.join(run_folder::MODEL), model_files }),
            folder: Arc::new(folder),
            restored: restored.map(Arc::new),
            training_lines,
            workload,
            prompts,
            reward,
            evaluate,
            origins,
            checkpoint_files,
            changes,
            timing,
            plan,
            plugin_changes: library.changes.clone(),
            engine,
            cluster: None,
            fingerprints,
        })
    }
}

/// Checks that `run` fits, and fills in every setting that it left open.
pub(crate) fn settle(mut run: Run, library: &Library, is_frozen: bool, target: Target<'_>) -> Result<(Workload, Plan)> {
    shapes::note_open_shapes(&mut run);
    let claimant = MemoryClaimant::announce(&run, target);
    let mut workload = Workload { is_frozen, ..Workload::gather(run, library, target)? };
    workload.models.require_tokenizer()?;
    let plan = claimant.plan(&mut workload)?;
    plan.require_fit()?;
    plan.shapes.write_to(&mut workload.run);
    let (headroom, context) = (plan.prompt_headroom(&workload), plan.shapes.context(&workload));
    workload.run.data.max_prompt_tokens = Some(workload.training.limit_to(headroom, context));
    if let Some(split) = &mut workload.held_out {
        workload.run.eval.max_prompt_tokens = Some(split.limit_to(headroom, context));
    }
    Ok((workload, plan))
}

fn fingerprints(
    Workload { run, models, training, held_out, expert, rewards, environment, .. }: &Workload,
) -> Result<Fingerprints> {
    let mut all = Fingerprints::new();
    for member in models.all() {
        all.extend(member.fingerprints()?);
    }
    for (setting, split) in
        [("data.train", Some(training)), ("data.eval", held_out.as_ref()), ("data.expert", expert.as_ref())]
    {
        all.extend(split.map(|split| (setting.into(), split.dataset.checksum().into())));
    }
    all.extend(hub_rules(run));
    all.extend(rewards.checksums().map(|(index, checksum)| (format!("rewards[{index}]{CODE}"), checksum)));
    all.extend(
        environment.as_ref().and_then(|one| one.checksum()).map(|checksum| (format!("environment{CODE}"), checksum)),
    );
    if let Some(template) = &run.data.chat_template {
        all.insert("data.chat_template".into(), models::checksum([template.clone()])?);
    }
    Ok(all)
}
