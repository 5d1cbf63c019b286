//! Makes all the jobs that are left of a batch at once, so that the queue shows the rest of the step.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::algorithm::{Loss, Need, Rates, Sample, Totals};
use tidepool_api::model::Model;
use tidepool_api::train::{
    BalanceLoss, Criterion, Gradients, LossInputs, Optimizer, Pass, ScoreColumns, Share, SimulationScale,
};
use tidepool_api::world::{AdvanceSystems, Job, PartOf, Redo, Stage};

use super::experience::{Advantaged, Experience, Samples, UpdateBatch, Updates, Usage};
use super::mini_batches::TrainingSettings;
use super::scoring::Scorer;
use crate::distributed::ranks::peers::PartialJob;

/// Trains each model on its [`Updates`], or measures it on held-out ones.
#[derive(Resource, Debug, Clone)]
pub struct TrainPlugin {
    /// Whether ratios start from the sampler's log-probabilities, so that no pass is needed for them.
    pub starts_from_sampler: bool,
}

/// One optimizer update.
/// It has [`Gradients`], and is the subject of a job that computes them and of one that applies them.
#[derive(Component, Debug)]
#[non_exhaustive]
pub struct ModelUpdate {
    /// The model that it changes.
    pub model: Entity,
    /// The experience batch that it trains on.
    pub batch: Entity,
    /// Its place among all that batch's updates, from 0.
    pub index: usize,
    /// The scheduled learning rate and weight decay, before any parameter group changes them.
    pub rates: Rates,
}

impl Plugin for TrainPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone()).add_systems(Update, start_updates.in_set(AdvanceSystems::Train));
    }
}

/// A batch, as its jobs are being made.
struct Batch<'a> {
    entity: Entity,
    experience: Experience,
    step: PartOf,
    samples: &'a Arc<[Sample]>,
    num_targets: usize,
    columns: ScoreColumns,
    starts_from_sampler: bool,
    /// The column that the first update finishes filling.
    unfinished: Option<ScoreColumns>,
}

fn start_updates(
    mut commands: Commands,
    settings: Res<TrainPlugin>,
    batches: Query<
        (Entity, &Experience, &PartOf, (&Samples, &SimulationScale, &ScoreColumns, &Advantaged, &Updates)),
        Added<Updates>,
    >,
    trained_models: Query<(&Model, &Optimizer, &TrainingSettings)>,
    scorers: Query<(&Model, &Scorer)>,
) {
    for (entity, &experience, &step, (given, scale, columns, Advantaged(samples), Updates { all })) in &batches {
        let mut batch = Batch {
            entity,
            experience,
            step,
            samples,
            num_targets: scale.real_size(given.num_targets),
            columns: columns.clone(),
            starts_from_sampler: settings.starts_from_sampler,
            unfinished: None,
        };
        let by_model = || {
            all.chunk_by(|a, b| a.model == b.model)
                .filter_map(|updates| Some((updates, trained_models.get(updates[0].model).ok()?)))
        };
        // Scoring comes before any update, since only until then can the step be abandoned or retried.
        for (updates, (model, _, training)) in by_model() {
            if let Criterion::Policy(loss) = &training.criterion {
                batch.score_for(&mut commands, loss, updates, &scorers);
                if updates.iter().all(|update| update.rows.is_empty()) {
                    batch.compare_with_sampler(&mut commands, model, training, loss);
                }
            }
        }
        let mut index = 0;
        for (updates, (model, optimizer, training)) in by_model() {
            batch.update(&mut commands, model, optimizer, training, updates, index);
            index += updates.len();
        }
    }
}

impl Batch<'_> {
    /// Fills the columns that `loss` needs and the batch lacks, for the rows that are run.
    fn score_for(
        &mut self,
        commands: &mut Commands,
        loss: &Loss,
        updates: &[UpdateBatch],
        scorers: &Query<(&Model, &Scorer)>,
    ) {
        let needs = loss.needs();
        for need in [Need::ReferenceLogprobs, Need::TeacherLogprobs, Need::OldLogprobs] {
            // The first update's own pass gives its old log-probabilities.
            let skipped = usize::from(need == Need::OldLogprobs);
            let is_old = need == Need::OldLogprobs;
            if !needs.contains(&need)
                || self.columns.0.contains_key(&need)
                || (is_old && (self.starts_from_sampler || updates.len() == 1))
            {
                continue;
            }
            let Some((model, scorer)) = scorers.iter().find(|(_, scorer)| scorer.gives.contains(&need)) else {
                continue;
            };
            let (column, creation) = ScoreColumns::spawn(commands, self.entity, [need], self.num_targets);
            let mut stages = vec![creation];
            for update in updates.iter().take_while(|update| update.epoch == 0).skip(skipped) {
                let share = scorer.limits.share(self.samples, &update.rows, &model.mesh.replicas, update.scale);
                stages.extend(repeated(scorer.passes(commands, model, &share, &column), update));
            }
            stages.extend(column.share(&model.mesh.replicas).filter(|_| !is_old));
            self.unfinished = is_old.then(|| column.clone());
            let job = Job::new(scorer.phase, model.device, stages).about(self.entity);
            commands.spawn((self.experience.label(job), self.step));
            self.columns.0.extend(column.0);
        }
    }

    /// Runs one completion when none has a gradient, so that the step still compares the trainer with the sampler.
    fn compare_with_sampler(
        &self,
        commands: &mut Commands,
        model: &Model,
        training: &TrainingSettings,
        loss: &Arc<Loss>,
    ) {
        let inputs = self.inputs(Criterion::Mismatch(loss.clone()), Totals::of(&self.samples[..1]), 0, 1);
        let share = training.limits.share(self.samples, &[0], &model.mesh.replicas, SimulationScale::default());
        let stages = evaluation_passes(commands, model, training, &share, inputs);
        self.spawn_measuring(commands, model, Job::new("score", model.device, stages).about(self.entity));
    }

    /// Spawns a job whose loss is measured on this rank's samples alone.
    fn spawn_measuring(&self, commands: &mut Commands, model: &Model, job: Job) {
        commands
            .spawn((job, self.step))
            .insert_if(PartialJob, || !model.mesh.replicas.is_alone() && model.mesh.leads_replica());
    }

    fn update(
        &self,
        commands: &mut Commands,
        model: &Model,
        optimizer: &Optimizer,
        training: &TrainingSettings,
        updates: &[UpdateBatch],
        first_index: usize,
    ) {
        let [train_phase, update_phase] =
            if training.is_critic() { ["critic_train", "critic_update"] } else { ["train", "update"] };
        for (number, update) in updates.iter().enumerate() {
            let inputs = self.inputs(training.criterion.clone(), update.totals, number, updates.len());
            if inputs.is_held_out {
                let stages = evaluation_passes(commands, model, training, &update.share, inputs);
                let job = Job::new(train_phase, model.device, stages).about(self.entity);
                self.spawn_measuring(commands, model, self.experience.label(job));
                continue;
            }
            let samples = update.rows.iter().map(|&row| &self.samples[row]);
            let balance = BalanceLoss::new(&model.network, samples, training.balance_loss_coef).map(Arc::new);
            let loss_scale = optimizer.loss_scale(update.totals);
            let inputs = LossInputs { balance, loss_scale, ..inputs };
            let (gradients, mut stages) = training_passes(commands, model, training, update, inputs);
            let finished = self.unfinished.as_ref().filter(|_| number == 0 && !training.is_critic());
            stages.extend(finished.and_then(|column| column.share(&model.mesh.replicas)));
            let first = *training.steps.start();
            let last = *training.steps.end();
            let rates = Rates::after(&optimizer.settings, self.experience.step - first, last + 1 - first);
            let applying = repeated(optimizer.update_stages(commands, model, &gradients, rates, loss_scale), update);
            let index = first_index + number;
            let marker = ModelUpdate { model: update.model, batch: self.entity, index, rates };
            let subject = commands.spawn((marker, gradients, self.step)).id();
            // Once the batch has changed a model, starting it again would apply that update twice.
            let redo = if index == 0 { Redo::WithBatch } else { Redo::Never };
            let job = Job::new(train_phase, model.device, repeated(stages, update)).redo(redo);
            self.spawn_measuring(commands, model, job.about(subject));
            commands
                .spawn((Job::new(update_phase, model.device, applying).redo(Redo::Never).about(subject), self.step));
        }
    }

    /// What the loss needs in a model's update `number` of `count`.
    fn inputs(&self, criterion: Criterion, totals: Totals, number: usize, count: usize) -> LossInputs {
        LossInputs {
            criterion,
            balance: None,
            loss_scale: None,
            totals,
            step: self.experience.step,
            columns: self.columns.clone(),
            is_first_update: number == 0,
            starts_from_sampler: self.starts_from_sampler,
            metric_share: 1.0 / count as f64,
            is_held_out: self.experience.usage == Usage::Evaluation,
        }
    }
}

/// The passes that measure the loss on `share`.
fn evaluation_passes(
    commands: &mut Commands,
    model: &Model,
    training: &TrainingSettings,
    share: &Share,
    inputs: LossInputs,
) -> Vec<Stage> {
    let model = model.clone();
    let settings = training.pass;
    share.stages(commands, move |commands, _, turn| match &turn.batch {
        Some(batch) => Pass::evaluate(commands, &model, batch, settings, inputs.clone()),
        None => Pass::stand_by(commands, &model, turn, settings, None),
    })
}

/// The gradients of `update`, and the stages that compute them.
fn training_passes(
    commands: &mut Commands,
    model: &Model,
    training: &TrainingSettings,
    update: &UpdateBatch,
    inputs: LossInputs,
) -> (Gradients, Vec<Stage>) {
    let pass_model = model.clone();
    let settings = training.pass;
    Gradients::accumulate(
        commands,
        update.model,
        model,
        training.reduction,
        &update.share,
        move |commands, turn, gradients| match &turn.batch {
            Some(batch) => Pass::train(commands, &pass_model, batch, settings, inputs.clone(), gradients),
            None => Pass::stand_by(commands, &pass_model, turn, settings, Some(gradients)),
        },
    )
}

/// Has `stages` count for every update that `update` stands for.
fn repeated(stages: Vec<Stage>, update: &UpdateBatch) -> impl Iterator<Item = Stage> + use<> {
    let repeats = update.repeats;
    stages.into_iter().map(move |stage| stage.repeated(repeats))
}
