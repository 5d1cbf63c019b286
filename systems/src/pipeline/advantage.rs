//! Applies any KL penalty and the advantage function, on the host's thread.

use anyhow::{Result, ensure};
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{
    Added, Commands, Component, Entity, IntoScheduleConfigs, Query, Res, ResMut, Resource, Single, With,
};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use tidepool_api::algorithm::{AdvantageContext, Need, Objective, Sample, apply_kl_penalty, log_expert_load};
use tidepool_api::config::{OldLogprobs, Purpose, RandomKey};
use tidepool_api::device::{RegisterKernel, StageContext};
use tidepool_api::model::{FrozenEncoder, Model};
use tidepool_api::train::SimulationScale;
use tidepool_api::world::{AdvanceSystems, CodeFailure, Host, Job, Metrics, PartOf, Stage, Stop};

use super::experience::{Advantaged, Experience, Samples, Scored, Usage};
use super::roles::Policy;
use crate::checkpoint::state::SaveResource;
use crate::distributed::ranks::peers::Peers;

/// The key of the metric of the main memory that a step's samples take.
pub const SAMPLE_BYTES: &str = "memory/sample_bytes";

/// Turns [`Samples`] and their [`Scored`] columns into [`Advantaged`].
#[derive(Resource, Clone)]
pub struct AdvantagePlugin {
    /// The penalty, the advantage function and the exclusions.
    pub objective: Objective,
    /// The run's seed.
    pub seed: u64,
}

/// The adaptive penalty's coefficient, once it has moved.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct AdaptedCoefficient(Option<f64>);

#[derive(Component)]
struct NextCoefficient(f64);

#[derive(Clone)]
struct ComputeAdvantages {
    experience: Experience,
    samples: Samples,
    scored: Scored,
    coefficient: Option<f64>,
    /// Set if the step can be abandoned here. An evaluation has to end, and other ranks would wait for the batch.
    stop: Option<Stop>,
}

impl ComputeAdvantages {
    /// Ends the run for `reason`, after saving its last whole step if that can be done.
    fn abandon(&self, reason: String) -> Result<()> {
        let Some(stop) = &self.stop else { return Err(CodeFailure::error(reason)) };
        stop.fail_with(reason, CodeFailure::error);
        Ok(())
    }
}

impl Plugin for AdvantagePlugin {
    fn build(&self, app: &mut App) {
        let plugin = self.clone();
        app.register_kernel(move |batch, context| plugin.compute(batch, context))
            .insert_resource(self.clone())
            .init_resource::<AdaptedCoefficient>()
            .save_resource::<AdaptedCoefficient>("kl_coefficient")
            .add_systems(Update, (request_advantages, count_sample_bytes).in_set(AdvanceSystems::Advantage));
    }
}

fn request_advantages(
    mut commands: Commands,
    batches: Query<(Entity, &Experience, &Samples, &Scored, &PartOf), Added<Scored>>,
    moved: Query<&NextCoefficient, Added<NextCoefficient>>,
    settings: Res<AdvantagePlugin>,
    mut adapted: ResMut<AdaptedCoefficient>,
    host: Single<Entity, With<Host>>,
    stop: Res<Stop>,
    peers: Option<Res<Peers>>,
) {
    let is_adaptive =
        settings.objective.kl_penalty.as_ref().is_some_and(|kl| kl.coefficient().target_and_horizon.is_some());
    adapted.0 = moved.iter().map(|next| next.0).next().or(adapted.0).filter(|_| is_adaptive);
    for (batch, &experience, samples, scored, &step) in &batches {
        let stop = (experience.usage == Usage::Training && peers.is_none()).then(|| stop.clone());
        let payload = ComputeAdvantages {
            experience,
            samples: samples.clone(),
            scored: scored.clone(),
            coefficient: adapted.0,
            stop,
        };
        let plugin = settings.clone();
        let stage = Stage::new(payload.clone()).simulated_output(move || plugin.nonzero_advantages(&payload));
        commands.spawn((experience.label(Job::new("advantage", *host, [stage])).about(batch), step));
    }
}

/// A batch takes the most main memory once it has its advantages.
fn count_sample_bytes(
    batches: Query<(&Samples, &Scored, &Advantaged, &SimulationScale), Added<Advantaged>>,
    policy: Single<&Model, With<Policy>>,
    mut metrics: Single<&mut Metrics>,
) {
    for (samples, Scored(columns), Advantaged(advantaged), scale) in &batches {
        let sample_bytes: usize = samples.all.iter().chain(advantaged.iter()).map(Sample::bytes).sum();
        let column_bytes: usize = columns.values().map(|column| size_of_val(column.as_slice())).sum();
        // The turns of an episode share its routes.
        let route_bytes: usize = samples.all.iter().filter(|one| one.turn == 0).map(|one| one.routes.bytes()).sum();
        let own_bytes = scale.real_size(sample_bytes + column_bytes + route_bytes);
        metrics.raise(SAMPLE_BYTES, (own_bytes + image_bytes(samples, &policy, *scale)) as f64);
    }
}

/// The main memory of the files of the images in `samples`, and of the features that a frozen encoder keeps of them.
fn image_bytes(samples: &Samples, policy: &Model, scale: SimulationScale) -> usize {
    let mut seen = HashSet::new();
    let mut file_bytes = 0;
    let mut feature_bytes = 0;
    for sample in samples.all() {
        for placed in sample.images.iter().filter(|placed| seen.insert((sample.group, placed.image.id()))) {
            file_bytes += placed.image.bytes().len();
            feature_bytes += placed.num_tokens() * policy.network.feature_bytes() as usize;
        }
    }
    let most_kept = if policy.frozen_encoder.is_some() { FrozenEncoder::MOST_FEATURE_BYTES } else { 0 };
    scale.real_groups(file_bytes) + scale.real_groups(feature_bytes).min(most_kept)
}

impl AdvantagePlugin {
    fn compute(&self, batch: &ComputeAdvantages, context: &mut StageContext<'_>) -> Result<()> {
        let objective = &self.objective;
        let is_training = batch.experience.usage == Usage::Training;
        let with_columns = batch.samples.all.iter().map(|sample| self.with_columns(sample.clone(), &batch.scored));
        let (experts, sequences): (Vec<_>, Vec<_>) = with_columns.partition(|sample| sample.is_expert);
        let mut logged = Metrics::default();
        let mut own = Metrics::default();
        log_expert_load(&sequences, &mut logged);
        // An episode has one reward and counts once in its group, however many sequences it has.
        let mut samples = Sample::rejoin(sequences);
        samples.iter_mut().for_each(Sample::place_reward);
        for sum in samples.iter().flat_map(|sample| sample.trained(&sample.sum_pi_squared)) {
            logged.average("actor/sum_pi_squared", sum, 1.0);
        }
        if let Some(kl) = objective.kl_penalty.as_deref() {
            let next =
                apply_kl_penalty(kl, batch.coefficient.unwrap_or(kl.coefficient().initial), &mut samples, &mut own)?;
            if is_training {
                context.output(NextCoefficient(next));
            }
        }
        if let Some(function) = objective.advantage.as_ref().filter(|_| !samples.is_empty()) {
            let key = RandomKey::new(self.seed, Purpose::Advantage).with(batch.experience.step);
            if let Err(error) = function.compute(&mut samples, &mut AdvantageContext::new(key, &mut own)) {
                return batch.abandon(format!("the advantage function: {error:#}"));
            }
            let needs_returns = function.needs().contains(&Need::Values);
            let is_whole = |sample: &Sample| {
                let lengths = [sample.mask.len(), sample.advantages.len()]
                    .into_iter()
                    .chain(needs_returns.then_some(sample.returns.len()));
                lengths.into_iter().all(|length| length == sample.response.len())
                    && sample.offset + sample.response.len() <= batch.samples.num_targets
            };
            ensure!(
                samples.iter().all(is_whole),
                "the advantage function must give each token an advantage, and a return if it needs values"
            );
        }
        if objective.exclusions != Default::default() {
            let before = samples.len();
            samples.retain(|sample| !objective.exclusions.excludes(sample));
            logged.add("sample/excluded_samples", (before - samples.len()) as f64);
        }
        if is_training && samples.is_empty() && experts.is_empty() {
            tracing::warn!("step {}: every completion was filtered out, so nothing is trained", batch.experience.step);
        }
        if is_training {
            logged.merge(own.restated(1.0, |name| format!("advantage/{name}")));
            context.metrics().merge(logged);
        }
        context.output(Advantaged(samples.into_iter().flat_map(Sample::into_sequences).chain(experts).collect()));
        Ok(())
    }

    /// A plan's advantages. None is 0, so every sample is trained on, which takes the most memory.
    fn nonzero_advantages(&self, batch: &ComputeAdvantages) -> Advantaged {
        let with_advantages = |sample: &Sample| {
            let mut sample = self.with_columns(sample.clone(), &batch.scored);
            sample.set_score(1.0);
            sample
        };
        Advantaged(batch.samples.all().iter().map(with_advantages).collect())
    }

    fn with_columns(&self, mut sample: Sample, Scored(columns): &Scored) -> Sample {
        let tokens = sample.offset..sample.offset + sample.response.len();
        for (&need, values) in columns.iter() {
            if let Some(column) = sample.scored_column(need) {
                *column = values[tokens.clone()].iter().map(|&value| value.into()).collect();
            }
        }
        if self.objective.old_logprobs == OldLogprobs::Sampler {
            sample.old_logprobs = sample.sampled_logprobs.clone();
        }
        sample.place_reward();
        sample
    }
}
