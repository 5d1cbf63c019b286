//! The plugins that make and place jobs. A real run and its plan have the same ones.

use std::sync::{Arc, OnceLock};

use bevy_app::{NoopPluginGroup, PluginGroupBuilder};
use tidepool_algorithm::{GroupFilter, Need};
use tidepool_config::{OldLogprobs, Schema};
use tidepool_rollout::Sampling;
use tidepool_systems::{
    AdvantagePlugin, AgentRunner, BufferPlugin, CollectPlugin, ColocatePlugin, DevicesPlugin, EpisodeRunner,
    ExperiencePlugin, ExportPlugin, FinishInferencePlugin, FinishTrainingPlugin, OffloadPlugin, PartialRolloutsPlugin,
    PlacementPlugin, PrepareForInferencePlugin, PrepareForTrainingPlugin, PushPlugin, Replacing, RolloutPlugin,
    ScorePlugin, ServerPlugin, SplitPlugin, StepsPlugin, TallyPlugin, TrainPlugin,
};
use tidepool_world::WorldPlugin;

use super::engine::probe_tokens;
use super::mode_settings::ModeSettings;
use super::models::add_models;
use crate::inputs::{Inputs, Task};
use crate::resolved::ResolvedRun;

/// The plugins that every app starts with: the world, its devices, and placement.
pub(super) fn core_plugins(devices: DevicesPlugin) -> PluginGroupBuilder {
    PluginGroupBuilder::start::<NoopPluginGroup>().add(WorldPlugin).add(PlacementPlugin).add(devices).add(CollectPlugin)
}

/// The plugins that take prompts through generation and scoring to updates, and then those that the config names.
pub(super) fn scheduling_plugins(resolved: &ResolvedRun, mode: &ModeSettings) -> PluginGroupBuilder {
    let inputs = resolved.inputs();
    let Inputs { run, objective, .. } = inputs;
    let starts_from_sampler = objective.old_logprobs == OldLogprobs::Sampler;
    let mut needs = objective.advantage_needs();
    needs.retain(|&need| need != Need::OldLogprobs || !starts_from_sampler);
    needs.extend(run.log.sum_pi_squared.then_some(Need::SumPiSquared));

    let mut plugins = core_plugins(mode.devices.clone())
        .add(OffloadPlugin { pinned: run.devices.pin.clone(), offloaded: run.devices.offload.clone() })
        .add(ColocatePlugin)
        .add(PrepareForInferencePlugin)
        .add(PrepareForTrainingPlugin)
        .add(FinishInferencePlugin)
        .add(FinishTrainingPlugin)
        .add(StepsPlugin { steps: mode.steps.clone() })
        .add(ExperiencePlugin)
        .add(rollout_plugin(resolved))
        .add(mode.buffer.clone())
        .add(ScorePlugin { needs })
        .add(AdvantagePlugin { objective: objective.clone(), seed: run.seed })
        .add(SplitPlugin)
        .add(TrainPlugin { starts_from_sampler })
        .add(TallyPlugin { max_skipped_updates: run.train.max_skipped_updates })
        .add(ExportPlugin { export: mode.export.clone() });
    if inputs.task == Task::Evaluate || !mode.mesh.trains() {
        plugins = plugins.disable::<ExportPlugin>();
    }
    if run.has_remote_engine() {
        plugins = plugins.add(PushPlugin {
            settings: run.sync.clone(),
            updater: mode.engine.updater.clone(),
            merges_adapters: run.has_server(),
            first_version: mode.first_weight_version,
        });
    }
    if run.has_server() {
        plugins = plugins.add(ServerPlugin { server: mode.engine.server.clone(), probe: probe_tokens(inputs) });
    }
    plugins = add_models(plugins, resolved, mode);
    inputs.config_plugins.iter().fold(plugins, |plugins, add| add(plugins))
}

fn rollout_plugin(resolved: &ResolvedRun) -> RolloutPlugin {
    let inputs = resolved.inputs();
    let run = &inputs.run;
    let training = inputs.sampling();
    let evaluation = Sampling {
        temperature: run.eval.temperature,
        max_new_tokens: run.eval.max_new_tokens.unwrap_or(training.max_new_tokens),
        ..training.clone()
    };
    RolloutPlugin {
        seed: run.seed,
        completions_per_prompt: inputs.objective.group_size,
        held_out_completions: run.eval.samples,
        extra_groups: run.rollout.partial.as_ref().map(|_| run.rollout.extra_groups()),
        episode_runner: episode_runner(inputs),
        agent_runner: agent_runner(inputs).map(Arc::new),
        evaluation,
        training,
        limits: resolved.shapes().engine,
        recorded_routes: inputs.replayed_routes(),
    }
}

fn episode_runner(inputs: &Inputs) -> Option<EpisodeRunner> {
    Some(EpisodeRunner {
        environment: inputs.environment.clone()?,
        settings: inputs.run.environment.clone()?,
        tokenizer: inputs.models.tokenizer.clone()?,
    })
}

fn agent_runner(inputs: &Inputs) -> Option<AgentRunner> {
    let settings = inputs.run.agent.clone()?;
    Some(AgentRunner {
        agent: inputs.agent.clone()?,
        context: settings.max_context?,
        settings,
        tokenizer: inputs.models.tokenizer.clone()?,
        model: inputs.run.policy.model.clone(),
        vocabulary: inputs.network().architecture.outline.vocab_size as usize,
        system_prompt: inputs.run.data.system_prompt.clone(),
        training_temperature: inputs.training_temperature(),
        has_fixed_sampling: inputs.run.vllm.is_some() || inputs.run.rollout.engine.is_some(),
        endpoint: OnceLock::new(),
    })
}

/// The buffer that holds groups between the round that generates them and the step that trains on them.
pub fn buffer_plugin(inputs: &Inputs) -> BufferPlugin {
    let Inputs { run, objective, .. } = inputs;
    let groups_per_step = run.groups_per_step();
    let prompts_per_round =
        if objective.schema == Schema::Rollouts { run.rollout.prompts_per_step } else { groups_per_step };
    let steps_in_buffer = match (prompts_per_round, groups_per_step) {
        (round, step) if step.is_multiple_of(round) => 0,
        (round, step) if round.is_multiple_of(step) => round / step - 1,
        // It may also wait behind what is left of the round before.
        (round, step) => (round - 1).div_ceil(step).max(1),
    };
    let partial = partial_rollouts_plugin(inputs);
    let default_staleness =
        partial.as_ref().map_or(run.sync.lag() + steps_in_buffer as u64, |partial| partial.max_staleness);
    let max_staleness = run.has_remote_engine().then(|| run.sync.max_staleness.unwrap_or(default_staleness));
    BufferPlugin {
        objective: objective.clone(),
        prompts_per_round,
        groups_per_step,
        generates_ahead: run.sync.asynchronous,
        max_staleness,
        has_partial_rounds: partial.is_some(),
    }
}

/// The plugin that makes a run's rounds partial, if its settings ask for that.
pub(super) fn partial_rollouts_plugin(inputs: &Inputs) -> Option<PartialRolloutsPlugin> {
    let Inputs { run, objective, hardware, .. } = inputs;
    let max_staleness = run.rollout.partial.as_ref()?.max_staleness;
    // A reward model needs the device that is generating. Of ranks that generate together, only one has the rewards.
    let knows_rewards_early = run.reward_model.is_none() && hardware.mesh.grid.ranks_per_generator() == 1;
    let replacing = match objective.filter {
        GroupFilter::DynamicSampling { max_gen_batches, .. } if knows_rewards_early => Some(Replacing {
            objective: objective.clone(),
            reserve_groups: (max_gen_batches - 1).saturating_mul(run.rollout.prompts_per_step),
        }),
        _ => None,
    };
    Some(PartialRolloutsPlugin { extra_groups: run.rollout.extra_groups(), max_staleness, replacing })
}
