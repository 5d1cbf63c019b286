//! The one place where an app is put together. Each plugin is handed its own settings, and sees no other's.
//!
//! What the [`Library`](crate::Library) has to say reaches the app through the resolved run, which holds the
//! algorithm, the rewards and the plugins that were built from it.

mod dashboards;
mod data;
mod engine;
mod mode_settings;
mod models;
mod scheduling;
mod training;

use std::sync::Arc;

use bevy_app::PluginGroupBuilder;
use tidepool_collective::Mesh;
use tidepool_systems::{
    BufferPlugin, ConsolePlugin, EvaluatePlugin, RewardPlugin, SimulatedOutputsPlugin, StepsPlugin, StopPlugin,
};
use tidepool_world::Budget;

pub use self::dashboards::DashboardsPlugin;
pub use self::data::{WeightSources, evaluate_plugin, open_weight_sources, prompts_plugin, reward_plugin};
use self::engine::EngineAccess;
pub use self::engine::{connect_servers, open_engine};
use self::mode_settings::ModeSettings;
pub use self::scheduling::buffer_plugin;
use self::scheduling::{core_plugins, scheduling_plugins};
pub use self::training::TrainingResources;
use self::training::training_plugins;
use crate::hardware::spill_folder;
use crate::inference::InferenceModel;
use crate::resolved::ResolvedRun;

/// What an app is for, with all that it takes to build one for that.
pub enum Mode<'a> {
    /// Trains, with a progress bar on rank 0 if there is a console.
    Train(&'a ResolvedRun, &'a TrainingResources, Option<ConsolePlugin>),
    /// Places the jobs of a run on a device that only counts bytes and time.
    Simulate(&'a ResolvedRun, Box<SimulatedRank>),
    /// Goes through the held-out data once.
    Evaluate(&'a ResolvedRun, Box<EvaluationResources>),
    /// Holds one model, for a plugin that generates with it on request.
    Serve(&'a InferenceModel),
}

/// The rank that a simulation follows, and what stands in for its data.
pub struct SimulatedRank {
    pub mesh: Arc<Mesh>,
    pub budget: Budget,
    pub last_step: u64,
    /// The run's buffer, made as much smaller as the simulated rounds are.
    pub buffer: BufferPlugin,
    pub simulated_outputs: SimulatedOutputsPlugin,
    /// How many tokens all the simulated prompts share.
    pub shared_tokens: usize,
}

/// The files and streams that have been opened for an evaluation.
pub struct EvaluationResources {
    pub weight_sources: WeightSources,
    pub reward: RewardPlugin,
    pub evaluate: EvaluatePlugin,
}

/// The plugins of an app in `mode`. In training, the program may add to them and leave some out.
pub fn plugins(mode: Mode<'_>) -> PluginGroupBuilder {
    match mode {
        Mode::Train(resolved, resources, console) => {
            let built_in = training_plugins(resolved, resources, console);
            resolved.inputs().program_plugins.iter().fold(built_in, |plugins, edit| edit(plugins))
        }
        Mode::Simulate(resolved, rank) => simulation_plugins(resolved, *rank),
        Mode::Evaluate(resolved, resources) => evaluation_plugins(resolved, *resources),
        Mode::Serve(model) => serving_plugins(model),
    }
}

/// The plugins of an app that holds `model`. The caller adds the one that gives it jobs.
pub fn plugins_for_serving(model: &InferenceModel) -> PluginGroupBuilder {
    plugins(Mode::Serve(model))
}

fn simulation_plugins(resolved: &ResolvedRun, rank: SimulatedRank) -> PluginGroupBuilder {
    let settings = ModeSettings {
        devices: resolved.inputs().hardware.simulated(rank.budget),
        mesh: rank.mesh,
        steps: 0..=rank.last_step,
        buffer: rank.buffer,
        weight_sources: WeightSources::new(),
        export: Arc::default(),
        simulated_shared_tokens: Some(rank.shared_tokens),
        engine: EngineAccess::default(),
        first_weight_version: 0,
    };
    scheduling_plugins(resolved, &settings).add(rank.simulated_outputs)
}

fn evaluation_plugins(resolved: &ResolvedRun, resources: EvaluationResources) -> PluginGroupBuilder {
    let inputs = resolved.inputs();
    let settings = ModeSettings {
        devices: inputs.hardware.plugin(spill_folder(&inputs.run, &std::env::temp_dir())),
        mesh: inputs.hardware.mesh.clone(),
        steps: 0..=inputs.last_step(),
        buffer: buffer_plugin(inputs),
        weight_sources: resources.weight_sources,
        export: Arc::default(),
        simulated_shared_tokens: None,
        engine: EngineAccess::default(),
        first_weight_version: 0,
    };
    scheduling_plugins(resolved, &settings).add(resources.reward).add(resources.evaluate).add(StopPlugin::default())
}

fn serving_plugins(model: &InferenceModel) -> PluginGroupBuilder {
    core_plugins(model.hardware().plugin(spill_folder(model.run(), &std::env::temp_dir())))
        .add(StepsPlugin { steps: 0..=0 })
        .add(tidepool_model::register_kernels)
        .add(tidepool_rollout::register_kernels)
}
