//! Hands each built-in plugin its own settings.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bevy_app::{NoopPluginGroup, PluginGroupBuilder};
use tidepool_checkpoint::Store;
use tidepool_config::RolloutLog;
use tidepool_model::{Blueprint, Export, Origin};
use tidepool_rollout::Sampling;
use tidepool_systems::*;
use tidepool_world::WorldPlugin;

use crate::run_folder::HoldFolderPlugin;
use crate::shapes::Shapes;
use crate::workload::Workload;
use crate::{Setup, run_folder};

/// What differs between a real run and a simulated one, in the plugins that both have.
pub(crate) struct Particulars {
    pub devices: DevicesPlugin,
    pub steps: RangeInclusive<u64>,
    pub origin: Arc<Origin>,
    pub export: Arc<Export>,
    pub stop_ids: Vec<u32>,
}

/// The plugins that make and place jobs.
pub(crate) fn scheduling_plugins(workload: &Workload, shapes: &Shapes, particulars: Particulars) -> PluginGroupBuilder {
    let Workload { run, network, objective, .. } = workload;
    let Particulars { devices, steps, origin, export, stop_ids } = particulars;
    let (loss_inputs, training) = (objective.loss.inputs(), workload.sampling(stop_ids));
    let held_out_tokens = run.eval.max_new_tokens.unwrap_or(training.max_new_tokens);
    let plugins = PluginGroupBuilder::start::<NoopPluginGroup>()
        .add(WorldPlugin)
        .add(PlacementPlugin)
        .add(devices)
        .add(CollectPlugin)
        .add(OffloadPlugin { pinned: run.devices.pin.clone(), offloaded: run.devices.offload.clone() })
        .add(ColocatePlugin)
        .add(PrepareForInferencePlugin)
        .add(PrepareForTrainingPlugin)
        .add(FinishInferencePlugin)
        .add(FinishTrainingPlugin)
        .add(StepsPlugin { steps })
        .add(PolicyPlugin {
            blueprint: Blueprint { network: network.clone(), origin: origin.clone() },
            optimizer: run.policy.optimizer.clone(),
        })
        .add(ExperiencePlugin)
        .add(RolloutPlugin {
            seed: run.seed,
            completions_per_prompt: run.rollout.completions_per_prompt,
            evaluation: Sampling {
                temperature: run.eval.temperature,
                max_new_tokens: held_out_tokens,
                ..training.clone()
            },
            training,
            limits: shapes.engine,
        })
        .add(AdvantagePlugin { function: objective.advantage.clone() })
        .add(SplitPlugin {
            updates_per_step: run.train.updates_per_step,
            micro_batch_tokens: shapes.micro_batch_tokens,
            max_new_tokens: run.rollout.max_new_tokens,
            keep_zero_advantages: loss_inputs.zero_advantages,
        })
        .add(ScorePlugin { pass: shapes.pass })
        .add(TrainPlugin {
            loss: objective.loss.clone(),
            pass: shapes.pass,
            max_skipped_updates: run.train.max_skipped_updates,
        })
        .add(ExportPlugin { export });
    if !loss_inputs.reference {
        return plugins;
    }
    // New adapters change nothing, so only those that the run starts from are part of the reference.
    let starts_from_adapter = run.policy.lora.as_ref().is_some_and(|lora| lora.adapter.is_some());
    let network = Arc::new(network.as_ref().clone().with_lora(network.lora.clone().filter(|_| starts_from_adapter)));
    plugins.add(ReferencePlugin { blueprint: Blueprint { network, origin } })
}

impl Setup {
    /// The plugins that carry out the run. They print nothing.
    pub fn plugins(&self) -> PluginGroupBuilder {
        let Workload { run, hardware, rewards, .. } = &self.workload;
        let folder = self.folder();
        let real = RealDevice {
            device: hardware.device,
            threads: hardware.threads,
            spill_folder: self.plan.spill_folder(folder),
        };
        let particulars = Particulars {
            devices: DevicesPlugin { name: hardware.name.clone(), budget: hardware.budget, real: Some(real) },
            steps: self.first_step()..=run.steps,
            origin: self.origin.clone(),
            export: self.export.clone(),
            stop_ids: self.stop_ids.clone(),
        };
        let logs = [run_folder::METRICS, run_folder::ROLLOUTS].map(|name| folder.join(name));
        let time_limit = run.time_limit_minutes.map(|minutes| Duration::from_secs_f64(60.0 * minutes));
        let mut plugins = scheduling_plugins(&self.workload, &self.plan.shapes, particulars)
            .add(self.timing.clone())
            .add(PromptsPlugin {
                stream: self.training_prompts.clone(),
                prompts_per_step: run.rollout.prompts_per_step,
            })
            .add(RewardPlugin { rewards: rewards.clone(), tokenizer: self.tokenizer.clone() })
            .add(MetricsLogPlugin { path: folder.join(run_folder::METRICS) })
            .add(checkpoint_plugin(
                run.checkpoint.clone(),
                Store::of(folder),
                self.checkpoint_files.clone(),
                logs.into(),
            ))
            .add(StopPlugin { deadline: time_limit.map(|limit| self.timing.started + limit) })
            .add(CompletionPlugin { path: folder.join(run_folder::FINISHED) })
            .add(HoldFolderPlugin(self.folder.clone()));
        if let Some(restored) = &self.restored {
            plugins = plugins.add(RestorePlugin(restored.clone()));
        }
        if let Some(stream) = &self.held_out_prompts {
            plugins = plugins.add(EvaluatePlugin { stream: stream.clone(), every_steps: run.eval.every_steps });
        }
        if run.log.rollouts != RolloutLog::Off {
            let groups = if run.log.rollouts == RolloutLog::All { usize::MAX } else { 1 };
            plugins = plugins.add(RolloutLogPlugin { path: folder.join(run_folder::ROLLOUTS), groups });
        }
        plugins
    }
}
