//! The components of rounds and batches. Both are entities with an [`Experience`].
//!
//! A round of prompts is an entity that gains these, in this order. They index by group, then completion.
//!
//! | Component | Added by |
//! | --- | --- |
//! | [`Experience`] and [`PromptRequest`] | `BufferPlugin`, or `EvaluatePlugin`, which needs no request |
//! | [`Prompts`] | `PromptsPlugin` or `EvaluatePlugin` |
//! | `WeightVersion`, then [`Completions`] and any [`Episodes`] | `RolloutPlugin` |
//! | [`Rewarded`] | `RewardPlugin` |
//! | [`TokenVersions`] | `PartialRolloutsPlugin`, if the run has it |
//! | [`Consumed`] | `BufferPlugin`, which keeps its groups |
//!
//! Among several ranks, the groups that others generate are empty until the round is `Rewarded`. A partial
//! round also has empty groups until then. Those then leave the round, and each becomes a [`WaitingGroup`].
//!
//! A batch is what a step takes from the buffer. It is another entity, which gains these.
//!
//! | Component | Added by |
//! | --- | --- |
//! | [`Experience`] and [`Samples`] | `BufferPlugin` |
//! | [`Scored`] | `ScorePlugin` |
//! | [`Advantaged`] | `AdvantagePlugin` |
//! | [`Updates`] | `SplitPlugin` |
//! | [`Consumed`] | `TallyPlugin` |

use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use serde::{Deserialize, Serialize};
use tidepool_api::algorithm::{Need, Routes, Sample, Totals, VersionSpan};
use tidepool_api::data::{EncodedPrompt, Score, Transcript};
use tidepool_api::device::StageContext;
use tidepool_api::generation::{Completion, FinishReason};
use tidepool_api::train::{Share, SimulationScale};
use tidepool_api::world::{AdvanceSystems, Cadence, Job};

pub use tidepool_api::generation::Completions;
pub use tidepool_api::train::Scored;

use crate::distributed::push::settings::RemoteEngine;
pub use crate::pipeline::episode::{Episode, Episodes, Sequence, Turn};
pub use crate::pipeline::partial::{WaitingCompletion, WaitingGroup};
pub use crate::pipeline::rollout::open_episodes::OpenEpisode;

/// What the metrics of a round that is generated ahead start with, until the next step opens.
pub(crate) const NEXT_STEP_PREFIX: &str = "next_step/";

/// Marks a round or a batch. A round goes on to gain [`Prompts`], and a batch has [`Samples`].
#[derive(Component, Debug, Clone, Copy)]
#[require(SimulationScale)]
#[non_exhaustive]
pub struct Experience {
    /// The number of the step that it belongs to.
    pub step: u64,
    /// What the round or batch is for.
    pub usage: Usage,
    /// How many groups the step's earlier rounds had.
    pub first_group: usize,
    /// Whether it is a round for the next step, which is generated while this one trains.
    pub is_ahead: bool,
}

/// What a round or a batch is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// To be trained on.
    Training,
    /// To measure a model on held-out data.
    Evaluation,
    /// To give each prompt of a training round the reward of its greedy completion.
    Baseline,
    /// To be mixed into a step's rollouts as demonstrations.
    Expert,
}

impl Experience {
    /// Marks a round or a batch of `step`.
    pub fn new(step: u64, usage: Usage) -> Self {
        Self { step, usage, first_group: 0, is_ahead: false }
    }

    /// Has `job` count as evaluation if the round or batch is held out.
    /// All of an evaluation is timed as one phase, `eval`.
    pub fn label(&self, mut job: Job) -> Job {
        job.phase = self.phase(job.phase);
        if self.usage == Usage::Evaluation {
            job.cadence = Cadence::Evaluation;
        }
        job
    }

    /// The key that logs this round's `metric` under the step that trains on it.
    pub(crate) fn metric_key(&self, metric: &str) -> String {
        if self.is_ahead { format!("{NEXT_STEP_PREFIX}{metric}") } else { metric.into() }
    }

    /// How many steps the weights that sample this round have been trained for. An `engine` has weights of its own.
    pub(crate) fn sampled_after(&self, engine: Option<&RemoteEngine>) -> u64 {
        engine.map_or(self.step - 1, |engine| engine.step)
    }

    /// The phase under which the round's or batch's work is timed, where training would time it under `in_training`.
    pub fn phase(&self, in_training: &'static str) -> &'static str {
        if self.usage == Usage::Evaluation { "eval" } else { in_training }
    }
}

/// Asks for this many rows of the training data, or of the demonstrations, as [`Prompts`].
#[derive(Component, Debug, Clone, Copy)]
pub struct PromptRequest(pub usize);

/// On a round: the positions of rows that were taken before. Their prompts come first, and then those requested.
#[derive(Component, Debug, Clone)]
pub struct RepeatedRows(pub Vec<u64>);

/// On a round: the position in the stream of each of its [`Prompts`].
#[derive(Component, Debug, Clone)]
pub struct RowPositions(pub Vec<u64>);

/// One prompt for each group.
#[derive(Component, Debug, Clone)]
pub struct Prompts(pub Arc<[EncodedPrompt]>);

impl Prompts {
    /// Whether the prompts come with their responses, so that nothing is generated.
    pub fn have_responses(&self) -> bool {
        self.0.iter().any(|prompt| !prompt.transcripts.is_empty())
    }

    /// The responses that come with the prompts, by group.
    pub(crate) fn given_samples(&self) -> impl Iterator<Item = Vec<Sample>> {
        let sample = |Transcript { ids, mask, images }: &Transcript| {
            let start = mask.iter().position(|&is_learned| is_learned).expect("a transcript has something to learn");
            let mut sample = Sample::new(ids[..start].into(), ids[start..].into());
            sample.mask = mask[start..].into();
            sample.images = images.clone();
            sample
        };
        self.0.iter().map(move |prompt| prompt.transcripts.iter().map(sample).collect())
    }

    /// The prompts' completions as samples, by group. One with no reward takes no part in training.
    pub(crate) fn rewarded_samples(
        &self,
        (Completions(groups), episodes, Rewarded(rewarded), versions): RoundResults<'_>,
        by_turn: bool,
    ) -> Vec<Vec<Sample>> {
        let samples = |group: usize, run: usize| {
            let completion = &groups[group][run];
            let reward = rewarded[group][run].score.total?;
            let mut samples = match episodes.map(|Episodes(episodes)| &episodes[group][run]) {
                Some(episode) if by_turn => episode.turn_samples(completion, reward),
                Some(episode) => vec![episode.sample(completion)?],
                None => {
                    let mut sample = Sample::new(self.0[group].ids.clone(), completion.ids.clone());
                    sample.sampled_logprobs = completion.logprobs.iter().map(|&logprob| logprob.into()).collect();
                    sample.versions = versions.map(|all| all.0[group][run].clone()).unwrap_or_default();
                    sample.routes = completion.routes.clone();
                    sample.images = self.0[group].images.clone();
                    vec![sample]
                }
            };
            for sample in &mut samples {
                sample.run = run;
                sample.reward = reward;
                sample.is_truncated = completion.finish_reason == FinishReason::Length;
            }
            Some(samples)
        };
        let of_group = |(group, members): (usize, &Vec<_>)| {
            (0..members.len()).filter_map(|run| samples(group, run)).flatten().collect()
        };
        groups.iter().enumerate().map(of_group).collect()
    }
}

/// What has become of a round's prompts.
pub(crate) type RoundResults<'a> = (&'a Completions, Option<&'a Episodes>, &'a Rewarded, Option<&'a TokenVersions>);

/// On a round: is called with each group's index, completions and any episodes, while others are still being generated.
#[derive(Component, Clone)]
pub struct GroupListener(pub Arc<dyn Fn(usize, &[Completion], &[Episode]) + Send + Sync>);

/// On a round: waits for the scores of a group that the [`GroupListener`] has had. None if a reward raised an error.
#[derive(Component, Clone)]
pub struct GroupScores(pub Arc<dyn Fn(usize, &StageContext<'_>) -> Result<Option<Vec<Score>>> + Send + Sync>);

/// On a partial round: which weights sampled the tokens of each completion.
#[derive(Component, Debug, Clone)]
pub struct TokenVersions(pub Arc<[Vec<Vec<VersionSpan>>]>);

/// Each completion's text and score.
#[derive(Component, Debug, Clone)]
pub struct Rewarded(pub Arc<[Vec<ScoredCompletion>]>);

/// One completion, as the rewards saw it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScoredCompletion {
    /// Its text, without special tokens. Of an episode, the last turn.
    pub text: String,
    /// The completion's rewards.
    pub score: Score,
}

/// The sequences that a step trains on, group by group.
#[derive(Component, Debug, Clone)]
pub struct Samples {
    pub(crate) all: Arc<[Sample]>,
    /// The length of the batch's columns.
    pub(crate) num_targets: usize,
}

impl Samples {
    /// Numbers `groups` and lays them end to end. Each sample has a prompt, a response, and a mask as long as that.
    ///
    /// An episode of several sequences becomes a sample for each.
    pub fn new(groups: impl IntoIterator<Item = Vec<Sample>>) -> Self {
        let mut all = Vec::new();
        let mut num_targets = 0;
        for (group, samples) in groups.into_iter().enumerate() {
            for mut sample in samples.into_iter().flat_map(Sample::into_sequences) {
                sample.group = group;
                sample.offset = num_targets;
                // A plugin may have edited a copy of a sample.
                if !sample.routes.suit(sample.prompt.iter().chain(&sample.response)) {
                    sample.routes = Routes::default();
                }
                num_targets += sample.response.len();
                all.push(sample);
            }
        }
        Self { all: all.into(), num_targets }
    }

    /// The samples of every group, in order.
    pub fn all(&self) -> &[Sample] {
        &self.all
    }

    /// For each sample, its response tokens' values in one `column` of `scored`.
    ///
    /// `None` if `scored` lacks that column, or is not the result for these samples.
    pub fn scores<'a>(&self, scored: &'a Scored, column: Need) -> Option<Vec<&'a [f32]>> {
        let values = scored.0.get(&column).filter(|values| values.len() == self.num_targets)?;
        Some(self.all.iter().map(|sample| &values[sample.offset..][..sample.response.len()]).collect())
    }
}

/// The samples that are left to train on, with their advantages and returns.
#[derive(Component, Debug, Clone)]
pub struct Advantaged(pub Arc<[Sample]>);

/// The optimizer updates that the batch is cut into, in order.
#[derive(Component, Debug)]
#[non_exhaustive]
pub struct Updates {
    /// The updates of every trained model.
    pub all: Vec<UpdateBatch>,
}

/// The samples of one update.
#[derive(Debug)]
#[non_exhaustive]
pub struct UpdateBatch {
    /// The model that it changes.
    pub model: Entity,
    /// The pass over the batch that it is part of, from 0.
    pub epoch: usize,
    /// The size of the update's samples, including those that have no gradient.
    pub totals: Totals,
    /// The indices in [`Advantaged`] of the samples that have a gradient.
    pub rows: Vec<usize>,
    /// This rank's share of `rows`, cut into micro-batches.
    pub share: Share,
    /// How many like updates it stands for. Only in a plan is that more than 1.
    pub repeats: u64,
    /// In a plan, how many real samples `rows` stand for in each repeat.
    pub(crate) scale: SimulationScale,
}

/// The round or batch has served its purpose, and is despawned at the end of this tick's `Advance`.
#[derive(Component, Debug)]
pub struct Consumed;

/// Despawns consumed rounds and batches.
#[derive(Debug, Default)]
pub struct ExperiencePlugin;

impl Plugin for ExperiencePlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, retire_consumed.in_set(AdvanceSystems::Retire));
    }
}

fn retire_consumed(mut commands: Commands, consumed: Query<Entity, With<Consumed>>) {
    for entity in &consumed {
        commands.entity(entity).despawn();
    }
}
