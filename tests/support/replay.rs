//! Trains on given rollouts in place of generated ones, and records what the trainer computes.

use std::sync::{Arc, Mutex};

use serde::Deserialize;
use tidepool::prelude::*;
use tidepool_data::Score;
use tidepool_rollout::{Completion, FinishReason};
use tidepool_systems::experience::{Completions, Prompts, Rewarded, Updates, Verdict};
use tidepool_systems::{RewardPlugin, RolloutPlugin, ScorePlugin};
use tidepool_torch::to_vec;
use tidepool_train::{Gradients, MicroBatch, Pass};

use super::{Outcome, Tensors, Trial};

/// A line of `rollouts.jsonl`, or of a fixture.
#[derive(Debug, Clone, Deserialize)]
pub struct Rollout {
    pub group: usize,
    pub prompt_ids: Vec<u32>,
    pub completion_ids: Vec<u32>,
    pub reward: Option<f64>,
    pub logprobs: Vec<f32>,
}

impl Rollout {
    pub fn new(group: usize, prompt_ids: &[u32], completion_ids: Vec<u32>, reward: f64) -> Self {
        Self {
            group,
            prompt_ids: prompt_ids.into(),
            logprobs: vec![0.0; completion_ids.len()],
            completion_ids,
            reward: Some(reward),
        }
    }

    pub fn tokens(&self) -> Vec<u32> {
        [&self.prompt_ids[..], &self.completion_ids].concat()
    }
}

#[derive(Default)]
pub struct Replayed {
    /// By update, before clipping.
    pub gradients: Vec<Tensors>,
    /// The micro-batches of the first step.
    pub micro_batches: Vec<Arc<MicroBatch>>,
    /// The tokens of each of their sequences, and its log-probabilities before any update.
    pub logprobs: Vec<(Vec<u32>, Vec<f32>)>,
}

#[derive(Resource)]
struct Given(Vec<Rollout>);

struct RecordGradients(Model, Gradients);
struct RecordScores(Arc<MicroBatch>, Entity);

impl Trial {
    /// Runs with `rollouts`, which are in order of group, as the batch of every step.
    pub fn replay(self, rollouts: &[Rollout]) -> (Replayed, Outcome) {
        let record = Arc::new(Mutex::new(Replayed::default()));
        let (gradients, scores) = (record.clone(), record.clone());
        let mut app = self.app(|plugins| plugins.disable::<RolloutPlugin>().disable::<RewardPlugin>());
        app.insert_resource(Given(rollouts.into()))
            .add_systems(Update, substitute_rollouts.in_set(AdvanceSystems::Generate))
            .add_systems(Update, score_first_batch.in_set(AdvanceSystems::Score))
            .add_systems(Update, watch_gradients.in_set(AdvanceSystems::Record))
            .register_kernel(move |RecordGradients(model, Gradients(buffers)), context| {
                let mut named = Tensors::new();
                for (shard, buffer) in buffers.iter() {
                    let (layout, buffer) = (model.network.trained_layout(shard), context.tensor(buffer)?);
                    named.extend(
                        layout
                            .parameters
                            .iter()
                            .map(|parameter| (parameter.name.clone(), parameter.view(&buffer).copy())),
                    );
                }
                gradients.lock().unwrap().gradients.push(named);
                Ok(())
            })
            .register_kernel(move |RecordScores(batch, resource), context| {
                let mut logprobs = to_vec::<f32>(&context.read(*resource)?.tensors[0]).into_iter();
                let mut record = scores.lock().unwrap();
                for sequence in &batch.sequences {
                    record
                        .logprobs
                        .push((sequence.tokens.clone(), logprobs.by_ref().take(sequence.completion().len()).collect()));
                }
                record.micro_batches.push(batch.clone());
                Ok(())
            });
        tidepool::run(&mut app).unwrap();
        (std::mem::take(&mut record.lock().unwrap()), self.outcome())
    }
}

fn substitute_rollouts(
    mut commands: Commands,
    given: Res<Given>,
    batch: Single<(Entity, &mut Prompts), Added<Prompts>>,
) {
    let (batch, mut prompts) = batch.into_inner();
    let groups = given.0.chunk_by(|a, b| a.group == b.group);
    let prompt = |group: &[Rollout]| {
        let mut prompt = prompts.0[0].clone();
        prompt.ids = group[0].prompt_ids.clone();
        prompt
    };
    prompts.0 = groups.clone().map(prompt).collect();
    let completion = |rollout: &Rollout| Completion {
        ids: rollout.completion_ids.clone(),
        logprobs: rollout.logprobs.clone(),
        total_entropy: 0.0,
        finish_reason: FinishReason::Stop,
    };
    let verdict =
        |rollout: &Rollout| Verdict { text: String::new(), score: Score { total: rollout.reward, parts: Vec::new() } };
    commands.entity(batch).insert((
        Completions(groups.clone().map(|group| group.iter().map(completion).collect()).collect()),
        Rewarded(groups.map(|group| group.iter().map(verdict).collect()).collect()),
    ));
}

fn score_first_batch(
    mut commands: Commands,
    settings: Res<ScorePlugin>,
    batch: Single<(&Updates, &PartOf), Added<Updates>>,
    policy: Single<&Model, With<Policy>>,
    step: Single<&Step>,
) {
    let (mut job, (updates, &part_of)) = (Job::new("record", policy.device, []), *batch);
    for micro_batch in updates.all.iter().flat_map(|update| &update.micro_batches).filter(|_| step.number == 1) {
        let scores = Pass::spawn(&mut commands, &policy, &micro_batch.batch, settings.pass).score(&mut job.stages);
        job.stages.push(Stage::new(RecordScores(micro_batch.batch.clone(), scores)).needs(Access::Consume, [scores]));
    }
    commands.spawn((job, part_of));
}

fn watch_gradients(
    mut jobs: Query<&mut Job, Added<Job>>,
    updates: Query<&Gradients>,
    policy: Single<&Model, With<Policy>>,
) {
    for mut job in jobs.iter_mut().filter(|job| job.phase == "train") {
        let gradients = updates.get(job.subject.unwrap()).unwrap();
        job.stages.push(
            Stage::new(RecordGradients(policy.clone(), gradients.clone())).needs(Access::Read, gradients.0.entities()),
        );
    }
}
