//! Hands each built-in plugin its own settings.

mod engine;
mod inputs;
mod models;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bevy_app::{App, NoopPluginGroup, Plugin, PluginGroupBuilder};
use tidepool_algorithm::{GroupFilter, Need};
use tidepool_checkpoint::Store;
use tidepool_collective::Mesh;
use tidepool_config::{Log, OldLogprobs, RolloutLog, Schema};
use tidepool_model::{Export, WeightSource};
use tidepool_rollout::Sampling;
use tidepool_systems::*;
use tidepool_world::WorldPlugin;

pub(crate) use self::engine::{EngineAccess, connect_servers, open_engine};
pub(crate) use self::inputs::{evaluate_plugin, open_origins, reward_plugin, stream};
use crate::run_folder::HoldFolderPlugin;
use crate::shapes::Shapes;
use crate::workload::Workload;
use crate::{Setup, run_folder};

/// What differs between a real run and a simulated one, in the plugins that both have.
pub(crate) struct Particulars {
    pub devices: DevicesPlugin,
    pub steps: RangeInclusive<u64>,
    /// By section. A simulation has none.
    pub origins: BTreeMap<&'static str, Arc<WeightSource>>,
    pub export: Arc<Export>,
    /// Only in a simulation: how many tokens all its prompts share.
    pub worst_case: Option<usize>,
    /// The rank that the plugins are for.
    pub mesh: Arc<Mesh>,
    pub engine: EngineAccess,
    /// The policy's, in the first step.
    pub first_version: u64,
}

pub(crate) fn buffer_plugin(Workload { run, objective, .. }: &Workload) -> BufferPlugin {
    let groups_per_step = run.groups_per_step();
    let prompts_per_round =
        if objective.schema == Schema::Rollouts { run.rollout.prompts_per_step } else { groups_per_step };
    let steps_in_buffer = match (prompts_per_round, groups_per_step) {
        (round, step) if step.is_multiple_of(round) => 0,
        (round, step) if round.is_multiple_of(step) => round / step - 1,
        // It may also wait behind what is left of the round before.
        (round, step) => (round - 1).div_ceil(step).max(1),
    };
    let unavoidable = run.sync.lag() + steps_in_buffer as u64;
    let max_staleness = run.has_remote_engine().then(|| run.sync.max_staleness.unwrap_or(unavoidable));
    BufferPlugin {
        objective: objective.clone(),
        prompts_per_round,
        groups_per_step,
        generates_ahead: run.sync.asynchronous,
        max_staleness,
    }
}

/// The plugins that make and place jobs.
pub(crate) fn scheduling_plugins(workload: &Workload, shapes: &Shapes, particulars: Particulars) -> PluginGroupBuilder {
    let (Workload { run, objective, .. }, training) = (workload, workload.sampling());
    let held_out_tokens = run.eval.max_new_tokens.unwrap_or(training.max_new_tokens);
    let starts_from_sampler = objective.old_logprobs == OldLogprobs::Sampler;
    let mut needs = objective.advantage_needs();
    needs.retain(|&need| need != Need::OldLogprobs || !starts_from_sampler);
    needs.extend(run.log.sum_pi_squared.then_some(Need::SumPiSquared));
    let episode_runner = || {
        Some(EpisodeRunner {
            environment: workload.environment.clone()?,
            settings: run.environment.clone()?,
            tokenizer: workload.models.tokenizer.clone()?,
        })
    };
    let plugins = PluginGroupBuilder::start::<NoopPluginGroup>()
        .add(WorldPlugin)
        .add(PlacementPlugin)
        .add(particulars.devices.clone())
        .add(CollectPlugin)
        .add(OffloadPlugin { pinned: run.devices.pin.clone(), offloaded: run.devices.offload.clone() })
        .add(ColocatePlugin)
        .add(PrepareForInferencePlugin)
        .add(PrepareForTrainingPlugin)
        .add(FinishInferencePlugin)
        .add(FinishTrainingPlugin)
        .add(StepsPlugin { steps: particulars.steps.clone() })
        .add(ExperiencePlugin)
        .add(RolloutPlugin {
            seed: run.seed,
            completions_per_prompt: objective.group_size,
            held_out_completions: run.eval.samples,
            episode_runner: episode_runner(),
            evaluation: Sampling {
                temperature: run.eval.temperature,
                max_new_tokens: held_out_tokens,
                ..training.clone()
            },
            training,
            limits: shapes.engine,
        })
        .add(buffer_plugin(workload))
        .add(ScorePlugin { needs })
        .add(AdvantagePlugin { objective: objective.clone(), seed: run.seed })
        .add(SplitPlugin)
        .add(TrainPlugin { starts_from_sampler })
        .add(TallyPlugin { max_skipped_updates: run.train.max_skipped_updates })
        .add(ExportPlugin { export: particulars.export.clone() });
    let mut plugins =
        if workload.is_frozen || !particulars.mesh.trains() { plugins.disable::<ExportPlugin>() } else { plugins };
    if run.has_remote_engine() {
        plugins = plugins.add(PushPlugin {
            settings: run.sync.clone(),
            updater: particulars.engine.updater.clone(),
            merges_adapters: run.vllm.is_some(),
            first_version: particulars.first_version,
        });
    }
    if run.vllm.is_some() {
        plugins =
            plugins.add(ServerPlugin { server: particulars.engine.server.clone(), probe: engine::probe(workload) });
    }
    workload
        .plugins
        .iter()
        .fold(models::add_models(plugins, workload, shapes, &particulars), |group, change| change(group))
}

impl Setup {
    /// The plugins that carry out the run. They print nothing.
    pub fn plugins(&self) -> PluginGroupBuilder {
        self.plugins_with(None)
    }

    pub(crate) fn plugins_with(&self, console: Option<ConsolePlugin>) -> PluginGroupBuilder {
        let Workload { run, hardware, .. } = &self.workload;
        let folder = self.folder();
        let particulars = Particulars {
            devices: hardware.plugin(self.plan.spill_folder(folder)),
            steps: self.first_step()..=run.steps,
            origins: self.origins.clone(),
            worst_case: None,
            export: self.export.clone(),
            mesh: hardware.mesh.clone(),
            engine: self.engine.clone(),
            first_version: self
                .restored
                .as_ref()
                .and_then(|restored| restored.checkpoint.record.weight_versions.get(Policy::NAME))
                .copied()
                .unwrap_or(0),
        };
        let logs = [run_folder::METRICS, run_folder::ROLLOUTS].map(|name| folder.join(name));
        let time_limit = run.time_limit_minutes.map(|minutes| Duration::from_secs_f64(60.0 * minutes));
        let mut plugins = scheduling_plugins(&self.workload, &self.plan.shapes, particulars)
            .add(self.timing.clone())
            .add(self.prompts.clone())
            .add(self.reward.clone())
            .add(self.health_plugin())
            .add(SinksPlugin { samples: run.log.samples })
            .add(DashboardsPlugin { settings: run.log.clone(), card: self.card() })
            .add(MetricsLogPlugin { path: folder.join(run_folder::METRICS) })
            .add(checkpoint_plugin(
                run.checkpoint.clone(),
                Store::of(folder),
                self.checkpoint_files.clone(),
                logs.into(),
                hardware.mesh.writers.clone(),
            ))
            .add(StopPlugin { deadline: time_limit.map(|limit| self.timing.started + limit) })
            .add(CompletionPlugin { path: folder.join(run_folder::FINISHED) })
            .add(HoldFolderPlugin(self.folder.clone()));
        if let Some(claimant) = &hardware.claimant {
            plugins = plugins.add(claimant.clone());
        }
        if let Some(restored) = &self.restored {
            plugins = plugins.add(RestorePlugin(restored.clone()));
        }
        if let Some(evaluate) = &self.evaluate {
            plugins = plugins.add(evaluate.clone());
        }
        if run.log.rollouts != RolloutLog::Off && self.rank() == 0 {
            let groups = if run.log.rollouts == RolloutLog::All { usize::MAX } else { 1 };
            plugins = plugins.add(RolloutLogPlugin { path: folder.join(run_folder::ROLLOUTS), groups });
        }
        if run.log.inspect {
            plugins = plugins.add(InspectionPlugin {
                folder: folder.into(),
                rank: (self.rank(), hardware.mesh.grid.ranks()),
                event_log_bytes: run.log.event_log.0,
                last_step: run.steps,
                message: None,
            });
        }
        if let Some(cluster) = self.cluster.clone() {
            plugins = plugins.add(RanksPlugin { cluster });
        }
        if !hardware.mesh.trains() {
            plugins = plugins.disable::<CheckpointPlugin>();
        }
        if self.rank() > 0 {
            plugins = plugins
                .disable::<SinksPlugin>()
                .disable::<DashboardsPlugin>()
                .disable::<MetricsLogPlugin>()
                .disable::<CompletionPlugin>();
        } else if let Some(console) = console {
            plugins = plugins.add(console);
        }
        self.plugin_changes.iter().fold(plugins, |group, change| change(group))
    }

    fn health_plugin(&self) -> HealthPlugin {
        let objective = &self.workload.objective;
        HealthPlugin {
            learns_from_rewards: objective.needs(Need::Rewards),
            // A filter drops such groups, and draws others in their place.
            compares_groups: objective.needs(Need::Groups) && objective.filter == GroupFilter::All,
            is_new_branch: self.restored.as_ref().is_some_and(|restored| restored.is_foreign && restored.is_branch),
        }
    }

    fn card(&self) -> RunCard {
        let (run, folder) =
            (&self.workload.run, std::path::absolute(self.folder()).unwrap_or_else(|_| self.folder().into()));
        RunCard {
            name: run
                .log
                .name
                .clone()
                .unwrap_or_else(|| folder.file_name().unwrap_or_default().to_string_lossy().into()),
            labels: run.log.labels.clone(),
            config: run.to_json(),
            folder,
        }
    }
}

/// Adds TensorBoard and Weights & Biases, as the config asks.
pub struct DashboardsPlugin {
    settings: Log,
    card: RunCard,
}

impl Plugin for DashboardsPlugin {
    fn build(&self, app: &mut App) {
        if self.settings.tensorboard {
            app.add_sink(
                "TensorBoard",
                TensorBoard::new(self.card.clone(), self.card.folder.join(run_folder::METRICS)),
            );
        }
        if let Some(settings) = &self.settings.wandb {
            app.add_sink("Weights & Biases", Wandb::new(self.card.clone(), settings.clone()));
        }
    }
}

/// The plugins of `setup`, with a console on rank 0.
pub fn plugins_with_console(setup: &Setup, console: ConsolePlugin) -> PluginGroupBuilder {
    setup.plugins_with(Some(console))
}
