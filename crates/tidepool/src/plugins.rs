//! Hands each built-in plugin its own settings.

use bevy_app::{NoopPluginGroup, PluginGroupBuilder};
use tidepool_config::RolloutLog;
use tidepool_rollout::Sampling;
use tidepool_systems::*;
use tidepool_world::WorldPlugin;

use crate::{Setup, run_folder};

impl Setup {
    /// The plugins that carry out the run. They print nothing.
    pub fn plugins(&self) -> PluginGroupBuilder {
        let Self { run, network, files, shapes, objective, .. } = self;
        let loss_inputs = objective.loss.inputs();
        let mut plugins = PluginGroupBuilder::start::<NoopPluginGroup>()
            .add(WorldPlugin)
            .add(DevicesPlugin { device: self.hardware.device, threads: self.hardware.threads })
            .add(PlacementPlugin)
            .add(StepsPlugin { last_step: run.steps })
            .add(self.timing.clone())
            .add(PolicyPlugin {
                network: network.clone(),
                files: files.clone(),
                optimizer: run.policy.optimizer.clone(),
            })
            .add(ExperiencePlugin)
            .add(PromptsPlugin {
                stream: self.training_prompts.clone(),
                prompts_per_step: run.rollout.prompts_per_step,
            })
            .add(self.rollout_plugin())
            .add(RewardPlugin { rewards: self.rewards.clone(), tokenizer: self.tokenizer.clone() })
            .add(AdvantagePlugin { function: objective.advantage.clone() })
            .add(SplitPlugin {
                updates_per_step: run.train.updates_per_step,
                micro_batch_tokens: shapes.micro_batch_tokens,
                max_new_tokens: run.rollout.max_new_tokens,
                keep_zero_advantages: loss_inputs.zero_advantages,
            })
            .add(ScorePlugin { pass: shapes.pass })
            .add(TrainPlugin { loss: objective.loss.clone(), pass: shapes.pass })
            .add(ExportPlugin { export: self.export.clone() })
            .add(MetricsLogPlugin { path: self.folder.join(run_folder::METRICS) });
        if loss_inputs.reference {
            plugins = plugins.add(ReferencePlugin { network: network.clone(), files: files.clone() });
        }
        if let Some(stream) = &self.held_out_prompts {
            plugins = plugins.add(EvaluatePlugin { stream: stream.clone(), every_steps: run.eval.every_steps });
        }
        if run.log.rollouts != RolloutLog::Off {
            let groups = if run.log.rollouts == RolloutLog::All { usize::MAX } else { 1 };
            plugins = plugins.add(RolloutLogPlugin { path: self.folder.join(run_folder::ROLLOUTS), groups });
        }
        plugins
    }

    fn rollout_plugin(&self) -> RolloutPlugin {
        let (rollout, eval) = (&self.run.rollout, &self.run.eval);
        let training = Sampling {
            temperature: rollout.temperature,
            top_k: rollout.top_k,
            top_p: rollout.top_p,
            max_new_tokens: rollout.max_new_tokens,
            stop_ids: self.stop_ids.clone(),
        };
        let max_new_tokens = eval.max_new_tokens.unwrap_or(rollout.max_new_tokens);
        RolloutPlugin {
            seed: self.run.seed,
            completions_per_prompt: rollout.completions_per_prompt,
            evaluation: Sampling { temperature: eval.temperature, max_new_tokens, ..training.clone() },
            training,
            limits: self.shapes.engine,
        }
    }
}
