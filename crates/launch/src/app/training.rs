//! The plugins that only a real training run has: its prompts and rewards, logs, checkpoints and ranks.

use std::sync::Arc;
use std::time::Duration;

use bevy_app::PluginGroupBuilder;
use tidepool_algorithm::{GroupFilter, Need};
use tidepool_checkpoint::Store;
use tidepool_collective::Cluster;
use tidepool_config::RolloutLog;
use tidepool_model::{Export, ModelFiles};
use tidepool_systems::{
    CheckpointPlugin, CodeFailurePlugin, CompletionPlugin, ConsolePlugin, EvaluatePlugin, HealthPlugin,
    InspectionPlugin, MetricsLogPlugin, Policy, PromptsPlugin, RanksPlugin, RestorePlugin, Restored, RewardPlugin,
    Role, RolloutLogPlugin, SetupTimingPlugin, SinksPlugin, StopPlugin, checkpoint_plugin,
};

use super::dashboards::DashboardsPlugin;
use super::data::WeightSources;
use super::engine::EngineAccess;
use super::mode_settings::ModeSettings;
use super::scheduling::{buffer_plugin, partial_rollouts_plugin, scheduling_plugins};
use crate::hardware::{MemoryClaimant, spill_folder};
use crate::inputs::Inputs;
use crate::resolved::ResolvedRun;
use crate::run_folder::{self, HoldFolderPlugin, RunFolder};

/// The files, streams and connections that set-up has opened for a training run.
pub struct TrainingResources {
    pub folder: Arc<RunFolder>,
    /// The checkpoint that the run starts from.
    pub restored: Option<Arc<Restored>>,
    pub weight_sources: WeightSources,
    pub prompts: PromptsPlugin,
    pub reward: RewardPlugin,
    pub evaluate: Option<EvaluatePlugin>,
    /// The files that every checkpoint holds beside its tensors and state.
    pub checkpoint_files: ModelFiles,
    pub export: Arc<Export>,
    pub timing: SetupTimingPlugin,
    pub engine: EngineAccess,
    /// The connection to the other ranks, if there are any.
    pub cluster: Option<Arc<Cluster>>,
    pub claimant: MemoryClaimant,
}

pub(super) fn training_plugins(
    resolved: &ResolvedRun,
    resources: &TrainingResources,
    console: Option<ConsolePlugin>,
) -> PluginGroupBuilder {
    let inputs = resolved.inputs();
    let run = &inputs.run;
    let mesh = &inputs.hardware.mesh;
    let folder = resources.folder.path.as_path();
    let logs = [run_folder::METRICS, run_folder::ROLLOUTS].map(|name| folder.join(name));
    let time_limit = run.time_limit_minutes.map(|minutes| Duration::from_secs_f64(60.0 * minutes));

    let mut plugins = scheduling_plugins(resolved, &mode_settings(inputs, resources))
        .add(resources.timing.clone())
        .add(resources.prompts.clone())
        .add(resources.reward.clone())
        .add(health_plugin(inputs, resources.restored.as_deref()))
        .add(SinksPlugin { samples: run.log.samples })
        .add(DashboardsPlugin::new(run, folder))
        .add(MetricsLogPlugin { path: folder.join(run_folder::METRICS) })
        .add(checkpoint_plugin(
            run.checkpoint.clone(),
            Store::of(folder),
            resources.checkpoint_files.clone(),
            logs.into(),
            mesh.writers.clone(),
        ))
        .add(StopPlugin { deadline: time_limit.map(|limit| resources.timing.started + limit) })
        .add(CompletionPlugin { path: folder.join(run_folder::FINISHED) })
        .add(CodeFailurePlugin { folder: folder.into(), file_name: run_folder::CODE_FAILED })
        .add(HoldFolderPlugin(resources.folder.clone()))
        .add(resources.claimant.clone());
    if let Some(restored) = &resources.restored {
        plugins = plugins.add(RestorePlugin(restored.clone()));
    }
    if let Some(partial) = partial_rollouts_plugin(inputs) {
        plugins = plugins.add(partial);
    }
    if let Some(evaluate) = &resources.evaluate {
        plugins = plugins.add(evaluate.clone());
    }
    if run.log.rollouts != RolloutLog::Off && mesh.rank == 0 {
        let groups = if run.log.rollouts == RolloutLog::All { usize::MAX } else { 1 };
        plugins = plugins.add(RolloutLogPlugin { path: folder.join(run_folder::ROLLOUTS), groups });
    }
    if run.log.inspect {
        plugins = plugins.add(InspectionPlugin {
            folder: folder.into(),
            rank: (mesh.rank, mesh.grid.ranks()),
            event_log_bytes: run.log.event_log.0,
            last_step: run.steps,
            message: None,
        });
    }
    if let Some(cluster) = resources.cluster.clone() {
        plugins = plugins.add(RanksPlugin { cluster });
    }
    if !mesh.trains() {
        plugins = plugins.disable::<CheckpointPlugin>();
    }
    if mesh.rank > 0 {
        // Rank 0 reports for all.
        plugins = plugins
            .disable::<SinksPlugin>()
            .disable::<DashboardsPlugin>()
            .disable::<MetricsLogPlugin>()
            .disable::<CodeFailurePlugin>()
            .disable::<CompletionPlugin>();
    } else if let Some(console) = console {
        plugins = plugins.add(console);
    }
    plugins
}

fn mode_settings(inputs: &Inputs, resources: &TrainingResources) -> ModeSettings {
    let record = resources.restored.as_ref().map(|restored| &restored.checkpoint.record);
    let first_step = record.map_or(0, |record| record.step);
    let saved_version = record.and_then(|record| record.weight_versions.get(Policy::NAME));
    ModeSettings {
        devices: inputs.hardware.plugin(spill_folder(&inputs.run, &resources.folder.path)),
        mesh: inputs.hardware.mesh.clone(),
        steps: first_step..=inputs.last_step(),
        buffer: buffer_plugin(inputs),
        weight_sources: resources.weight_sources.clone(),
        export: resources.export.clone(),
        simulated_shared_tokens: None,
        engine: resources.engine.clone(),
        first_weight_version: saved_version.copied().unwrap_or(0),
    }
}

fn health_plugin(inputs: &Inputs, restored: Option<&Restored>) -> HealthPlugin {
    let objective = &inputs.objective;
    HealthPlugin {
        learns_from_rewards: objective.needs(Need::Rewards),
        // A filter drops the groups whose rewards are all equal, and draws others in their place.
        compares_groups: objective.needs(Need::Groups) && objective.filter == GroupFilter::All,
        is_new_branch: restored.is_some_and(|restored| restored.is_foreign && restored.is_branch),
    }
}
