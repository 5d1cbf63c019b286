//! Runs any model's forward pass over any samples, for a plugin that wants to read the result.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemParam;
use tidepool_api::algorithm::{Need, Needs};
use tidepool_api::model::Model;
use tidepool_api::train::{MicroBatchLimits, Pass, PassSettings, ScoreColumns, Scored, Share, SimulationScale};
use tidepool_api::world::{Cadence, Job, PartOf, Simulated, Stage, Waker};

use super::experience::{Experience, Samples};

/// On a model: the columns that its forward pass can fill.
#[derive(Component, Debug, Clone)]
pub struct Scorer {
    /// The columns that it can fill.
    pub gives: &'static [Need],
    /// The phase under which its passes are timed.
    pub phase: &'static str,
    /// The size of its micro-batches.
    pub limits: MicroBatchLimits,
    /// How it takes log-probabilities.
    pub pass: PassSettings,
}

impl Scorer {
    /// The passes that fill this rank's `share` of `columns`.
    pub fn passes(&self, commands: &mut Commands, model: &Model, share: &Share, columns: &ScoreColumns) -> Vec<Stage> {
        let model = model.clone();
        let columns = columns.clone();
        let settings = self.pass;
        share.stages(commands, move |commands, _, turn| match &turn.batch {
            Some(batch) => Pass::score(commands, &model, batch, settings, &columns),
            None => Pass::stand_by(commands, &model, turn, settings, None),
        })
    }
}

/// Which samples to score, and which columns to fill for them.
#[derive(Debug, Clone)]
pub struct ScoreRequest {
    samples: Samples,
    columns: Needs,
    /// `None` stands for each model's own.
    phase: Option<&'static str>,
    cadence: Cadence,
    /// Set if the samples are those of an experience batch.
    batch: Option<(Experience, SimulationScale)>,
}

impl ScoreRequest {
    /// Asks for `columns` of `samples`. Each column says which model runs:
    ///
    /// | Column | Model | For each response token |
    /// | --- | --- | --- |
    /// | [`Need::OldLogprobs`] | The policy, as it is when the job runs | Its log-probability |
    /// | [`Need::Entropies`], [`Need::SumPiSquared`], [`Need::Necs`] | The policy | That statistic |
    /// | [`Need::ReferenceLogprobs`] | The reference | Its log-probability |
    /// | [`Need::TeacherLogprobs`] | The teacher | Its log-probability |
    /// | [`Need::Values`] | The critic | The value before it |
    /// | [`Need::Rewards`] | The reward model | The score of all that comes before it |
    ///
    /// Log-probabilities are taken at the temperature at which the run samples. The reward model reads ids of its own
    /// tokenizer, which may not be the policy's.
    pub fn new(samples: Samples, columns: impl Into<Needs>) -> Self {
        Self { samples, columns: columns.into(), phase: Some("scoring"), cadence: Cadence::default(), batch: None }
    }

    /// Has the passes timed and planned under `phase`, in place of `scoring`. All the jobs of a phase must have one
    /// [`cadence`](Self::cadence).
    #[must_use]
    pub fn in_phase(self, phase: &'static str) -> Self {
        Self { phase: Some(phase), ..self }
    }

    /// Has each model's passes timed and planned under that model's own phase.
    pub(super) fn in_phases_of_models(self) -> Self {
        Self { phase: None, ..self }
    }

    /// Says how often the plugin makes such a request, if that is not in every step.
    #[must_use]
    pub fn cadence(self, cadence: Cadence) -> Self {
        Self { cadence, ..self }
    }

    /// Says that the samples are those of a batch with these components. In a plan a batch holds only a few samples,
    /// which stand for the rest.
    #[must_use]
    pub fn of_batch(self, experience: Experience, scale: SimulationScale) -> Self {
        Self { batch: Some((experience, scale)), ..self }
    }

    /// The job that fills `columns` with `model`'s passes. It starts with `creation`, the stage that creates them.
    fn job(
        &self,
        commands: &mut Commands,
        model: &Model,
        scorer: &Scorer,
        columns: &ScoreColumns,
        creation: Stage,
    ) -> Job {
        let mut limits = scorer.limits;
        if self.batch.is_none() {
            // A plan counts on the prefix that the run's own prompts share, and other samples may lack it.
            limits.simulated_shared_tokens = limits.simulated_shared_tokens.map(|_| 0);
        }
        let replicas = &model.mesh.replicas;
        let rows = Vec::from_iter(0..self.samples.all.len());
        let share = limits.share(&self.samples.all, &rows, replicas, self.scale());

        let mut stages = vec![creation];
        stages.extend(scorer.passes(commands, model, &share, columns));
        stages.extend(columns.share(replicas));
        let job = Job::new(self.phase.unwrap_or(scorer.phase), model.device, stages).cadence(self.cadence);
        match self.batch {
            Some((experience, _)) => experience.label(job),
            None => job,
        }
    }

    fn scale(&self) -> SimulationScale {
        self.batch.map(|(_, scale)| scale).unwrap_or_default()
    }
}

/// The system parameter that makes scoring jobs.
///
/// Among several ranks, each must make the same requests in the same order. They divide the samples by group, and every
/// rank gets all the scores. In a plan the passes are counted, and the scores are zeros.
#[derive(SystemParam)]
pub struct Scoring<'w, 's> {
    commands: Commands<'w, 's>,
    models: Query<'w, 's, (&'static Model, &'static Scorer)>,
    earlier_subjects: Query<'w, 's, (), With<ScoreColumns>>,
    simulated: Option<Res<'w, Simulated>>,
    waker: Res<'w, Waker>,
}

impl Scoring<'_, '_> {
    /// Whether this rank has a model that fills `column`. A run loads only the models that its algorithm needs.
    pub fn can_fill(&self, column: Need) -> bool {
        self.models.iter().any(|(_, scorer)| scorer.gives.contains(&column))
    }

    /// Makes the jobs of `request`, as part of `step`. When they end, `subject` gains [`Scored`].
    ///
    /// The columns take memory until `subject` is despawned.
    pub fn request(&mut self, subject: Entity, step: PartOf, request: &ScoreRequest) -> Result<()> {
        ensure!(!self.earlier_subjects.contains(subject), "an entity can be scored once; spawn one for each request");
        self.check(request)?;
        let num_targets = request.samples.num_targets;
        let mut all_columns = ScoreColumns::default();
        let mut jobs = Vec::new();
        // The critic is last, and so still on the device for its update, which is first.
        for (model, scorer) in self.models.iter().sort_by_key::<&Scorer, _>(|scorer| scorer.gives[0]) {
            let wanted = Vec::from_iter(scorer.gives.iter().copied().filter(|need| request.columns.contains(need)));
            if wanted.is_empty() || num_targets == 0 {
                continue;
            }
            let length = request.scale().real_size(num_targets);
            let (columns, creation) = ScoreColumns::spawn(&mut self.commands, subject, wanted, length);
            jobs.push(request.job(&mut self.commands, model, scorer, &columns, creation).about(subject));
            all_columns.0.extend(columns.0);
        }

        let needs = request.columns.clone();
        let zeros =
            move || Scored(Arc::new(BTreeMap::from_iter(needs.iter().map(|&need| (need, vec![0.0; num_targets])))));
        if let Some(last) = jobs.last_mut() {
            last.stages.push(all_columns.fetch().simulated_output(zeros));
        } else {
            // There is no column or no token, so the answer is empty.
            self.commands.entity(subject).insert(zeros());
            self.waker.wake();
        }
        self.commands.entity(subject).insert(all_columns);
        self.commands.spawn_batch(jobs.into_iter().map(move |job| (job, step)));
        Ok(())
    }

    fn check(&self, request: &ScoreRequest) -> Result<()> {
        for &column in &request.columns {
            ensure!(self.can_fill(column), "no model of this run gives the column `{column:?}`");
        }
        let samples = request.samples.all();
        ensure!(
            samples.iter().all(|sample| !sample.prompt.is_empty() && !sample.response.is_empty()),
            "a sample to score needs at least one token in its prompt and one in its response"
        );
        // A plan's samples have made-up ids.
        if self.simulated.is_some() || request.columns.is_empty() {
            return Ok(());
        }
        let ids = samples.iter().flat_map(|sample| sample.prompt.iter().chain(&sample.response));
        let largest_id = ids.max().map_or(0, |&id| i64::from(id));
        for (model, scorer) in &self.models {
            let vocabulary = model.network.architecture.outline.vocab_size;
            let is_used = scorer.gives.iter().any(|need| request.columns.contains(need));
            ensure!(
                !is_used || largest_id < vocabulary,
                "a sample to score has the token {largest_id}, but the model's ids are below {vocabulary}"
            );
        }
        Ok(())
    }
}
