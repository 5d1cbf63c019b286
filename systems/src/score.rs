//! The forward passes whose results the host needs: for advantages, and for a reward model's rewards.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use bevy_ecs::query::QueryData;
use tidepool_algorithm::{Need, Needs};
use tidepool_model::Model;
use tidepool_train::{MicroBatchLimits, Pass, PassSettings, ScoreColumns, Scored, Share, SimulationScale};
use tidepool_world::{AdvanceSystems, Job, PartOf, Stage};

use crate::experience::{Experience, Samples};

/// On a model: the columns that its forward pass can fill.
#[derive(Component, Debug, Clone)]
pub struct Scorer {
    /// The columns.
    pub gives: &'static [Need],
    /// The phase of such a pass.
    pub phase: &'static str,
    /// The size of its micro-batches.
    pub cut: MicroBatchLimits,
    /// How it takes log-probabilities.
    pub pass: PassSettings,
}

impl Scorer {
    /// The passes that fill this rank's `share` of `columns`.
    pub(crate) fn passes(
        &self,
        commands: &mut Commands,
        model: &Model,
        share: &Share,
        columns: &ScoreColumns,
    ) -> Vec<Stage> {
        let model = model.clone();
        let columns = columns.clone();
        let settings = self.pass;
        share.stages(commands, move |commands, _, batch| match batch {
            Some(batch) => Pass::score(commands, &model, batch, settings, &columns),
            None => Pass::stand_by(commands, &model, None),
        })
    }
}

/// A round's completions in the reward model's tokens. Each sample has one target, whose value is its score.
#[derive(Component, Debug, Clone)]
pub(crate) struct ToJudge(pub Samples);

/// Gives [`Samples`] their [`Scored`] columns.
#[derive(Resource, Debug, Clone)]
pub struct ScorePlugin {
    /// The columns that are needed before a batch can be split.
    pub needs: Needs,
}

impl Plugin for ScorePlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .add_systems(Update, judge_completions.in_set(AdvanceSystems::Reward))
            .add_systems(Update, score_samples.in_set(AdvanceSystems::Score));
    }
}

/// What is scored, apart from its samples.
#[derive(QueryData)]
struct Batch {
    entity: Entity,
    experience: &'static Experience,
    scale: &'static SimulationScale,
    step: &'static PartOf,
}

fn score_samples(
    mut commands: Commands,
    settings: Res<ScorePlugin>,
    batches: Query<(Batch, &Samples), Added<Samples>>,
    models: Query<(&Model, &Scorer)>,
) {
    // A sample has its reward already.
    let needs = settings.needs.iter().copied().filter(|&need| need != Need::Rewards).collect();
    for (batch, samples) in &batches {
        score(&mut commands, batch, samples, &needs, &models);
    }
}

fn judge_completions(
    mut commands: Commands,
    rounds: Query<(Batch, &ToJudge), Added<ToJudge>>,
    models: Query<(&Model, &Scorer)>,
) {
    for (round, ToJudge(samples)) in &rounds {
        score(&mut commands, round, samples, &[Need::Rewards].into(), &models);
    }
}

fn score(
    commands: &mut Commands,
    batch: BatchItem<'_, '_>,
    samples: &Samples,
    needs: &Needs,
    models: &Query<(&Model, &Scorer)>,
) {
    let BatchItem { entity: batch, experience, scale: &scale, step: &step } = batch;
    let (rows, mut all, mut jobs) = (Vec::from_iter(0..samples.all.len()), ScoreColumns::default(), Vec::new());
    // The critic is last, and so still on the device for its update, which is first.
    for (model, scorer) in models.iter().sort_by_key::<&Scorer, _>(|scorer| scorer.gives[0]) {
        let wanted = Vec::from_iter(scorer.gives.iter().copied().filter(|need| needs.contains(need)));
        if !wanted.is_empty() {
            let num_targets = scale.real_size(samples.num_targets);
            let (columns, creation) = ScoreColumns::spawn(commands, batch, wanted, num_targets);
            let share = scorer.cut.share(&samples.all, &rows, &model.mesh.replicas, scale);
            let passes = scorer.passes(commands, model, &share, &columns);
            let passes = passes.into_iter().chain(columns.share(&model.mesh.replicas));
            jobs.push(
                Job::new(experience.phase(scorer.phase), model.device, [creation].into_iter().chain(passes))
                    .about(batch),
            );
            all.0.extend(columns.0);
        }
    }
    match jobs.last_mut() {
        Some(job) => job.stages.push(all.fetch()),
        None => {
            commands.entity(batch).insert(Scored::default());
        }
    }
    commands.entity(batch).insert(all);
    commands.spawn_batch(jobs.into_iter().map(move |job| (job, step)));
}
