//! From a config to a training run that is known to fit, with its files at hand and a folder to write to.

mod fingerprints;
mod follower;
mod header;
mod leader;
mod prepared;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::PluginGroupBuilder;
use tidepool_checkpoint::Fingerprints;
use tidepool_collective::{Cluster, Rank};
use tidepool_config::{Config, Run};
use tidepool_model::Export;
use tidepool_systems::{ConsolePlugin, Restored};

use self::leader::Leader;
use self::prepared::{PreparedRun, StartingPoint};
use crate::app::{self, Mode, TrainingResources, open_engine};
use crate::hardware::{Target, own_gpu};
use crate::inputs::Task;
use crate::library::Library;
use crate::plan::Plan;
use crate::ranks::{self, CheckpointChoice, RunBroadcast, share_outcome};
use crate::resolve::PlannedRun;
use crate::resolved::ResolvedRun;
use crate::run_folder;
use crate::text::labelled;

/// A run that has passed its checks and has a folder. No weight is in memory yet.
pub struct Setup {
    resolved: ResolvedRun,
    plan: Plan,
    resources: TrainingResources,
    fingerprints: Fingerprints,
    /// What the summary says of the data, the optimizer and the algorithm.
    training_lines: header::Lines,
    /// How the run differs from the one that it continues.
    changes: Vec<String>,
}

impl Setup {
    /// Checks `config`, downloads its model if need be, and creates the run folder: `out`, or a new one under `runs/`.
    ///
    /// Under torchrun or Slurm this process joins the other ranks, each of which must call this too.
    ///
    /// If `out` holds this run already, it is resumed. If that has ended, the error is an
    /// [`AlreadyFinished`](crate::AlreadyFinished).
    pub fn new(config: &Config, out: Option<&Path>) -> Result<Self> {
        Self::with_library(config, out, &Library::default())
    }

    /// Like [`Setup::new`], where the config may name anything in `library`.
    pub fn with_library(config: &Config, out: Option<&Path>, library: &Library) -> Result<Self> {
        let mut run = config.run.clone();
        match ranks::join(&mut run).map_err(|error| config.locate(error))? {
            Some(cluster) => Self::among_ranks(cluster, config, &run, out, library),
            None => Self::lead(config, &run, out, library, Target::Here(Rank::default())),
        }
    }

    /// The plugins that carry out the run. They print nothing.
    pub fn plugins(&self) -> PluginGroupBuilder {
        app::plugins(Mode::Train(&self.resolved, &self.resources, None))
    }

    /// The number of the run's last step.
    pub fn steps(&self) -> u64 {
        self.resolved.inputs().last_step()
    }

    /// The run folder.
    pub fn folder(&self) -> &Path {
        &self.resources.folder.path
    }

    /// Which rank this process is. Only rank 0 writes logs and feeds metric sinks.
    pub fn rank(&self) -> usize {
        self.resolved.inputs().hardware.mesh.rank
    }

    /// The model, objective and sampling settings that the config resolved to, as lines for a person to read.
    pub fn summary(&self) -> String {
        let inputs = self.resolved.inputs();
        let mut lines = self.plan.headlines();
        lines.extend(self.training_lines.clone());
        lines.extend(header::describe_sampling(inputs).map(|text| ("sampling", text)));
        if let Some(server) = &self.resources.engine.server {
            let name = inputs.run.rollout.engine.as_ref().map_or("vLLM", |engine| engine.name.as_str());
            lines.push(("generation", format!("{name} at {}", server.address())));
        }
        lines.extend(inputs.run.plugins.iter().map(|(name, settings)| ("plugin", format!("{name} {settings}"))));
        let secrets = inputs.run.secret_settings();
        if !secrets.is_empty() {
            lines.push(("not saved", format!("the secrets in {}", secrets.join(", "))));
        }
        lines.push(("run folder", self.folder().display().to_string()));
        if let Some(Restored { checkpoint, is_branch, left_out, .. }) = self.resources.restored.as_deref() {
            let label = if *is_branch { "branched from" } else { "resumed from" };
            lines.push((label, format!("{} (step {})", checkpoint.folder().display(), checkpoint.record.step)));
            let sections = inputs.models.trained().map(|model| model.section);
            let without_state = sections.filter(|section| left_out.contains(&Restored::optimizer_of(section)));
            lines.extend(without_state.map(|section| ("  fresh", format!("the {section}'s optimizer"))));
        }
        lines.extend(self.changes.iter().map(|change| ("  changed", change.clone())));
        labelled(&lines)
    }

    /// Sets up rank 0 first and the others from what it found. After each part, all ranks learn whether any has failed.
    fn among_ranks(
        cluster: Cluster,
        config: &Config,
        run: &Run,
        out: Option<&Path>,
        library: &Library,
    ) -> Result<Self> {
        let own_rank = cluster.launch.own_rank;
        let gpu = own_gpu(run, own_rank).map_err(|error| config.locate(error));
        let (mut gpu, ()) = share_outcome(&cluster, gpu, |_| ())?;
        ranks::level_free_memory(&cluster, &mut gpu)?;
        let target = Target::Measured(own_rank, gpu.as_ref());

        let outcome = if own_rank.rank == 0 {
            let outcome =
                Self::lead(config, run, out, library, target).and_then(|setup| Ok((setup.broadcast()?, setup)));
            let ((_, setup), _) = share_outcome(&cluster, outcome, |(broadcast, _)| Some(broadcast.clone()))?;
            Ok(setup)
        } else {
            let ((), broadcast) = share_outcome(&cluster, Ok(()), |()| None::<RunBroadcast>)?;
            let broadcast = broadcast.expect("rank 0 sends the run unless it has failed");
            follower::set_up(&broadcast, library, target).and_then(|(prepared, start)| Self::open(prepared, start))
        };
        let (mut setup, ()) = share_outcome(&cluster, outcome, |_| ())?;

        let hardware = &setup.resolved.inputs().hardware;
        hardware.mesh.connect(&cluster, hardware.device)?;
        setup.resources.cluster = Some(Arc::new(cluster));
        Ok(setup)
    }

    /// Sets up `run`, which is that of `config` with its number of ranks filled in, on rank 0 or on the only rank.
    fn lead(config: &Config, run: &Run, out: Option<&Path>, library: &Library, target: Target<'_>) -> Result<Self> {
        let leader = Leader { run, task: Task::Train, config_file: config.file(), out, library, target };
        leader.set_up().and_then(|(prepared, start)| Self::open(prepared, start)).map_err(|error| config.locate(error))
    }

    /// Opens what could not be opened before the run had a folder.
    fn open(prepared: PreparedRun, start: StartingPoint) -> Result<Self> {
        let PlannedRun { resolved, plan, claimant } = prepared.planned;
        let folder = &start.folder.path;
        let engine = open_engine(resolved.inputs(), prepared.servers, folder)?;
        let rank = resolved.inputs().hardware.mesh.rank;
        tidepool_inspect::Writer::withdraw_snapshot(folder, rank);
        let export = Export {
            folder: folder.join(run_folder::MODEL),
            model_files: prepared.model_files,
            base: prepared.export_base,
        };
        let resources = TrainingResources {
            folder: Arc::new(start.folder),
            restored: start.restored.map(Arc::new),
            weight_sources: prepared.weight_sources,
            prompts: prepared.prompts,
            reward: prepared.reward,
            evaluate: prepared.evaluate,
            checkpoint_files: prepared.checkpoint_files,
            export: Arc::new(export),
            timing: prepared.timing,
            engine,
            cluster: None,
            claimant,
        };
        Ok(Self {
            resolved,
            plan,
            resources,
            fingerprints: prepared.fingerprints,
            training_lines: prepared.training_lines,
            changes: start.changes,
        })
    }

    fn broadcast(&self) -> Result<RunBroadcast> {
        let checkpoint = match &self.resources.restored {
            Some(restored) => Some(CheckpointChoice {
                folder: std::path::absolute(restored.checkpoint.folder())?,
                is_foreign: restored.is_foreign,
            }),
            None => None,
        };
        Ok(RunBroadcast {
            config: self.resolved.inputs().run.to_ron_with_secrets()?,
            fingerprints: self.fingerprints.clone(),
            folder: std::path::absolute(self.folder())?,
            checkpoint,
        })
    }
}

/// The plugins of `setup`, with `console` on rank 0.
pub fn plugins_with_console(setup: &Setup, console: ConsolePlugin) -> PluginGroupBuilder {
    app::plugins(Mode::Train(&setup.resolved, &setup.resources, Some(console)))
}

/// Sets up a run in one process, without the plugins that the program adds or disables, to test the machine.
pub fn set_up_self_test(config: &Config, out: &Path, library: &Library) -> Result<Setup> {
    let target = Target::Here(Rank::default());
    let leader = Leader { run: &config.run, task: Task::SelfTest, config_file: None, out: Some(out), library, target };
    let (prepared, start) = leader.set_up()?;
    Setup::open(prepared, start)
}
