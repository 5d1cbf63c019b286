//! Trains on given rollouts in place of generated ones, and records what the trainer computes.

use std::sync::{Arc, Mutex};

use serde::Deserialize;
use tidepool::prelude::*;
use tidepool_algorithm::{Need, Routes, Sample};
use tidepool_collective::Mesh;
use tidepool_reward::Score;
use tidepool_rollout::{Completion, FinishReason};
use tidepool_systems::experience::{Advantaged, Completions, Prompts, Rewarded, Samples, ScoredCompletion, Updates};
use tidepool_systems::{RewardPlugin, RolloutPlugin, Scorer};
use tidepool_torch::to_vec;
use tidepool_train::{Gradients, MicroBatch, MicroBatchLimits, Pass, ScoreColumns, SimulationScale};

use super::{Outcome, Tensors, Trial};

/// A line of `rollouts.jsonl`, or of a fixture.
#[derive(Debug, Clone, Deserialize)]
pub struct Rollout {
    pub group: usize,
    pub prompt_ids: Vec<u32>,
    pub completion_ids: Vec<u32>,
    pub reward: Option<f64>,
    pub logprobs: Vec<f32>,
    #[serde(default)]
    pub routes: Routes,
}

impl Rollout {
    pub fn new(group: usize, prompt_ids: &[u32], completion_ids: Vec<u32>, reward: f64) -> Self {
        Self {
            group,
            prompt_ids: prompt_ids.into(),
            logprobs: vec![0.0; completion_ids.len()],
            completion_ids,
            reward: Some(reward),
            routes: Routes::default(),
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
    /// The first step's, with their advantages.
    pub samples: Vec<Sample>,
    /// The micro-batches of the first step.
    pub micro_batches: Vec<Arc<MicroBatch>>,
    /// The tokens of each of their sequences, and its log-probabilities before any update.
    pub logprobs: Vec<(Vec<u32>, Vec<f32>)>,
}

impl Replayed {
    /// The largest difference between the trainer's log-probabilities and those that `rollouts` record.
    pub fn largest_gap(&self, rollouts: &[Rollout]) -> f32 {
        let gap = |rollout: &Rollout| {
            let (_, logprobs) = self.logprobs.iter().find(|(tokens, _)| *tokens == rollout.tokens()).unwrap();
            super::largest_gap(logprobs, &rollout.logprobs)
        };
        rollouts.iter().map(gap).fold(0.0, f32::max)
    }
}

#[derive(Resource)]
struct Given(Vec<Rollout>);

struct RecordGradients(Model, Gradients);
struct RecordScores(Vec<Arc<MicroBatch>>, Entity, Advantaged);

impl Trial {
    /// Runs with `rollouts`, which are in order of group, as the batch of every step.
    pub fn replay(self, rollouts: &[Rollout]) -> (Replayed, Outcome) {
        self.replay_with(&Library::default(), rollouts)
    }

    /// Like [`replay`](Self::replay), with the parts in `library`.
    pub fn replay_with(self, library: &Library, rollouts: &[Rollout]) -> (Replayed, Outcome) {
        let groups = rollouts.chunk_by(|a, b| a.group == b.group).count();
        let trial = self.set(format!("rollout.prompts_per_step={groups}"));
        let setup = Setup::with_library(&trial.config(), Some(&trial.path("out")), library).unwrap();
        let mut app = App::new();
        app.add_plugins(setup.plugins().disable::<RolloutPlugin>().disable::<RewardPlugin>());
        drop(setup);
        app.insert_resource(Given(rollouts.into()))
            .add_systems(Update, substitute_rollouts.in_set(AdvanceSystems::Generate));
        trial.record_in(app)
    }

    /// Runs as it is, and records the same.
    pub fn record(self) -> (Replayed, Outcome) {
        let app = self.app(|plugins| plugins);
        self.record_in(app)
    }

    pub fn record_in(self, mut app: App) -> (Replayed, Outcome) {
        let record = Arc::new(Mutex::new(Replayed::default()));
        let gradients = record.clone();
        let scores = record.clone();
        app.add_systems(Update, score_first_batch.after(AdvanceSystems::Split).before(AdvanceSystems::Train))
            .add_systems(Update, watch_gradients.in_set(AdvanceSystems::Record))
            .register_kernel(move |RecordGradients(model, Gradients(buffers)), context| {
                let mut named = Tensors::new();
                for (shard, buffer) in buffers.iter() {
                    let layout = model.network.trained_layout(shard);
                    let buffer = context.tensor(buffer)?;
                    named.extend(layout.parameters.iter().map(|parameter| {
                        (parameter.name.clone(), parameter.view(&buffer).copy().to(tch::Device::Cpu))
                    }));
                }
                gradients.lock().unwrap().gradients.push(named);
                Ok(())
            })
            .register_kernel(move |RecordScores(batches, column, Advantaged(samples)), context| {
                let logprobs = to_vec::<f32>(&context.tensor(*column)?);
                let mut record = scores.lock().unwrap();
                for Sample { prompt, response, offset, .. } in batches.iter().flat_map(|batch| batch.samples()) {
                    record
                        .logprobs
                        .push(([&prompt[..], response].concat(), logprobs[*offset..][..response.len()].into()));
                }
                record.micro_batches = batches.clone();
                record.samples = samples.to_vec();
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
    if prompts.have_responses() {
        return;
    }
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
        routes: rollout.routes.clone(),
    };
    let verdict = |rollout: &Rollout| ScoredCompletion { text: String::new(), score: Score::of(rollout.reward) };
    commands.entity(batch).insert((
        Completions(groups.clone().map(|group| group.iter().map(completion).collect()).collect()),
        Rewarded(groups.map(|group| group.iter().map(verdict).collect()).collect()),
    ));
}

fn score_first_batch(
    mut commands: Commands,
    batch: Single<(Entity, &Updates, &Samples, &Advantaged, &PartOf), Added<Updates>>,
    policy: Single<(Entity, &Model, &Scorer), With<Policy>>,
    step: Single<&Step>,
) {
    let (batch, updates, samples, advantaged, &part_of) = *batch;
    let (policy, model, scorer) = *policy;
    if step.number == 1 {
        let length = samples.all().iter().map(|sample| sample.response.len()).sum();
        let (columns, creation) = ScoreColumns::spawn(&mut commands, batch, [Need::OldLogprobs], length);
        let own = updates.all.iter().filter(|update| update.model == policy);
        let batches = Vec::from_iter(own.flat_map(|update| update.share.micro_batches()));
        let column = columns.0[&Need::OldLogprobs];
        let mut job = Job::new("record", model.device, [creation]).about(batch);
        job.stages.extend(batches.iter().flat_map(|one| Pass::score(&mut commands, model, one, scorer.pass, &columns)));
        job.stages.push(Stage::new(RecordScores(batches, column, advantaged.clone())).needs(Access::Read, [column]));
        commands.spawn((job, part_of));
    }
}

fn watch_gradients(
    mut jobs: Query<&mut Job, Added<Job>>,
    updates: Query<(&ModelUpdate, &Gradients)>,
    models: Query<&Model>,
) {
    for mut job in jobs.iter_mut().filter(|job| job.phase.ends_with("train")) {
        let (update, gradients) = updates.get(job.subject.unwrap()).unwrap();
        let record = RecordGradients(models.get(update.model).unwrap().clone(), gradients.clone());
        job.stages.push(Stage::new(record).needs(Access::Read, gradients.0.entities()));
    }
}

/// All of `samples`, as one rank cuts them.
pub fn micro_batches(limits: MicroBatchLimits, samples: &Arc<[Sample]>) -> Vec<Arc<MicroBatch>> {
    let rows = Vec::from_iter(0..samples.len());
    limits.share(samples, &rows, &Mesh::default().replicas, SimulationScale::default()).micro_batches().collect()
}
