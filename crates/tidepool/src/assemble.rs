//! Hands each built-in plugin its own settings.

use std::sync::Arc;

use bevy_app::{NoopPluginGroup, PluginGroupBuilder};
use tidepool_config::RolloutLog;
use tidepool_model::{Export, WeightFiles};
use tidepool_rollout::Sampling;
use tidepool_systems::*;
use tidepool_world::WorldPlugin;

use crate::shapes::Shapes;
use crate::workload::Workload;
use crate::{Setup, run_folder};

/// What differs between a real run and a simulated one, in the plugins that both have.
pub(crate) struct Particulars {
    pub devices: DevicesPlugin,
    pub last_step: u64,
    pub files: Arc<WeightFiles>,
    pub export: Arc<Export>,
    pub stop_ids: Vec<u32>,
}

/// The plugins that make and place jobs.
pub(crate) fn scheduling_plugins(workload: &Workload, shapes: &Shapes, particulars: Particulars) -> PluginGroupBuilder {
    let Workload { run, network, objective, .. } = workload;
    let Particulars { devices, last_step, files, export, stop_ids } = particulars;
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
        .add(StepsPlugin { last_step })
        .add(PolicyPlugin { network: network.clone(), files: files.clone(), optimizer: run.policy.optimizer.clone() })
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
        .add(TrainPlugin { loss: objective.loss.clone(), pass: shapes.pass })
        .add(ExportPlugin { export });
    if loss_inputs.reference { plugins.add(ReferencePlugin { network: network.clone(), files }) } else { plugins }
}

impl Setup {
    /// The plugins that carry out the run. They print nothing.
    pub fn plugins(&self) -> PluginGroupBuilder {
        let Workload { run, hardware, rewards, .. } = &self.workload;
        let real = RealDevice {
            device: hardware.device,
            threads: hardware.threads,
            spill_folder: self.plan.spill_folder(&self.folder),
        };
        let particulars = Particulars {
            devices: DevicesPlugin { name: hardware.name.clone(), budget: hardware.budget, real: Some(real) },
            last_step: run.steps,
            files: self.files.clone(),
            export: self.export.clone(),
            stop_ids: self.stop_ids.clone(),
        };
        let mut plugins = scheduling_plugins(&self.workload, &self.plan.shapes, particulars)
            .add(self.timing.clone())
            .add(PromptsPlugin {
                stream: self.training_prompts.clone(),
                prompts_per_step: run.rollout.prompts_per_step,
            })
            .add(RewardPlugin { rewards: rewards.clone(), tokenizer: self.tokenizer.clone() })
            .add(MetricsLogPlugin { path: self.folder.join(run_folder::METRICS) });
        if let Some(stream) = &self.held_out_prompts {
            plugins = plugins.add(EvaluatePlugin { stream: stream.clone(), every_steps: run.eval.every_steps });
        }
        if run.log.rollouts != RolloutLog::Off {
            let groups = if run.log.rollouts == RolloutLog::All { usize::MAX } else { 1 };
            plugins = plugins.add(RolloutLogPlugin { path: self.folder.join(run_folder::ROLLOUTS), groups });
        }
        plugins
    }
}
