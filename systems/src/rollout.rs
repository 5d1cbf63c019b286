//! Generates each batch's completions with the policy's own weights.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_config::{Purpose, RandomKey};
use tidepool_model::Model;
use tidepool_rollout::{Completions, EngineLimits, FinishReason, Generation, Request, Sampling};
use tidepool_world::{AdvanceSystems, Job, Metrics, PartOf, WeightVersion};

use crate::Policy;
use crate::experience::{Experience, Prompts, Usage};

/// Turns [`Prompts`] into [`Completions`].
#[derive(Resource, Debug, Clone)]
pub struct RolloutPlugin {
    /// The run's seed.
    pub seed: u64,
    /// The size of a training group. An evaluation takes one completion for each prompt.
    pub completions_per_prompt: usize,
    /// How training batches are sampled.
    pub training: Sampling,
    /// How evaluations are sampled.
    pub evaluation: Sampling,
    /// The shapes to work in.
    pub limits: EngineLimits,
}

impl Plugin for RolloutPlugin {
    fn build(&self, app: &mut App) {
        tidepool_rollout::register_kernels(app);
        app.insert_resource(self.clone())
            .add_systems(Update, (generate, measure_completions).chain().in_set(AdvanceSystems::Generate));
    }
}

fn generate(
    mut commands: Commands,
    settings: Res<RolloutPlugin>,
    batches: Query<(Entity, &Experience, &Prompts, &PartOf), Added<Prompts>>,
    policy: Single<(&Model, &WeightVersion), With<Policy>>,
) {
    let (model, &version) = *policy;
    for (batch, experience, Prompts(prompts), &step) in
        batches.iter().filter(|(_, _, prompts, _)| !prompts.have_responses())
    {
        let (purpose, sampling, group_size) = match experience.usage {
            Usage::Evaluation => (Purpose::Evaluation, settings.evaluation.clone(), 1),
            Usage::Baseline => (Purpose::Rollout, Sampling { temperature: 0.0, ..settings.training.clone() }, 1),
            _ => (Purpose::Rollout, settings.training.clone(), settings.completions_per_prompt),
        };
        let key = RandomKey::new(settings.seed, purpose).with(experience.step);
        let requests = prompts.iter().zip(experience.first_group as u64..).map(|(prompt, group)| Request {
            prompt: prompt.ids.clone(),
            keys: (0..group_size as u64).map(|completion| key.with(group).with(completion)).collect(),
        });
        let generation =
            Generation { model: model.clone(), requests: requests.collect(), sampling, limits: settings.limits };
        let stages = generation.stages(&mut commands, version);
        commands.spawn((Job::new(experience.phase("generate"), model.device, stages).about(batch), step));
        commands.entity(batch).insert(version);
    }
}

fn measure_completions(
    batches: Query<(&Experience, &Completions, &PartOf), Added<Completions>>,
    mut steps: Query<&mut Metrics>,
) {
    for (experience, Completions(groups), &PartOf(step)) in &batches {
        let (Usage::Training, Ok(mut metrics)) = (experience.usage, steps.get_mut(step)) else { continue };
        for completion in groups.iter().flatten() {
            let tokens = completion.ids.len() as f64;
            metrics.average("train/mean_gen_tokens_per_sample", tokens, 1.0);
            metrics.average(
                "train/truncated_fraction",
                f64::from(completion.finish_reason == FinishReason::Length),
                1.0,
            );
            metrics.average("train/entropy", completion.total_entropy, tokens);
        }
    }
}
