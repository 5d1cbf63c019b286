//! Writes `rollouts.jsonl`.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use bevy_ecs::query::QueryData;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tidepool_api::config::redact;
use tidepool_api::device::RegisterKernel;
use tidepool_api::generation::{Completion, FinishReason};
use tidepool_api::world::{AdvanceSystems, Host, Job, PartOf, Stage, Step, Stop, WeightVersion, record_failure};

use super::json_lines;
use super::logged_images::{LoggedImages, references};
use crate::checkpoint::state::SaveResource;
use crate::pipeline::episode::{Episodes, Sequence};
use crate::pipeline::experience::{Completions, Experience, Prompts, Rewarded, TokenVersions, Usage};
use crate::pipeline::reward::settings::RewardPlugin;

/// Appends one object for each completion of a step's first groups.
#[derive(Resource, Debug, Clone)]
pub struct RolloutLogPlugin {
    /// The path of the log.
    pub path: PathBuf,
    /// How many groups of each step are written.
    pub groups: usize,
}

/// A round whose completions have their rewards.
#[derive(QueryData)]
pub struct ScoredRound {
    experience: &'static Experience,
    version: &'static WeightVersion,
    prompts: &'static Prompts,
    completions: &'static Completions,
    episodes: Option<&'static Episodes>,
    rewarded: &'static Rewarded,
    token_versions: Option<&'static TokenVersions>,
}

/// The first groups of a round, with all that a log says of them.
pub struct Rollouts {
    step: u64,
    first_group: usize,
    version: WeightVersion,
    prompts: Prompts,
    groups: Vec<Vec<Completion>>,
    episodes: Option<Episodes>,
    rewarded: Rewarded,
    token_versions: Option<TokenVersions>,
    reward_names: Vec<String>,
}

/// The lines of rounds that were generated ahead, until their step opens. A checkpoint holds them.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct NextStepRollouts {
    /// How many groups those rounds had, logged or not.
    groups: usize,
    lines: Vec<Arc<str>>,
}

/// On a step: how many of its groups were generated during the step before.
#[derive(Component)]
struct EarlyGroups(usize);

#[derive(Serialize)]
struct Line<'a> {
    step: u64,
    group: usize,
    source: &'a str,
    prompt: Cow<'a, str>,
    /// The paths of the sequence's images, from the log's folder.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    images: Vec<String>,
    answer: Value,
    prompt_ids: Cow<'a, [u32]>,
    completion_ids: Cow<'a, [u32]>,
    logprobs: Cow<'a, [f32]>,
    text: Cow<'a, str>,
    reward: Option<f64>,
    rewards: IndexMap<&'a str, Option<f64>>,
    finish_reason: FinishReason,
    weight_version: u64,
    /// In a partial round, each version that sampled some of the tokens, with their number.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    token_versions: Vec<(u64, usize)>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    extras: Map<String, Value>,
    #[serde(flatten)]
    episode: Option<EpisodeLine>,
}

#[derive(Serialize)]
struct EpisodeLine {
    episode: usize,
    sequence: usize,
    /// Not `temperature`, which `tidepool eval --save` gives for the whole round.
    #[serde(skip_serializing_if = "Option::is_none")]
    own_temperature: Option<f64>,
    loss_mask: Vec<u8>,
    turn_rewards: Vec<Option<f64>>,
    messages: Vec<Value>,
}

impl Plugin for RolloutLogPlugin {
    fn build(&self, app: &mut App) {
        let path = self.path.clone();
        let stop = app.world().resource::<Stop>().clone();
        app.register_kernel(move |rollouts: &Rollouts, _| json_lines::append(&path, rollouts.lines(), &stop));
        let path = self.path.clone();
        let stop = app.world().resource::<Stop>().clone();
        app.register_kernel(move |rollouts: &NextStepRollouts, _| {
            let lines = rollouts.lines.iter().map(|line| serde_json::from_str::<&RawValue>(line));
            json_lines::append(&path, lines.collect::<Result<Vec<_>, _>>()?, &stop)
        });
        let path = self.path.clone();
        app.register_kernel(move |images: &LoggedImages, _| images.save_beside(&path));
        let systems = (log_early_rollouts, log_rollouts.pipe(record_failure));
        app.insert_resource(self.clone())
            .save_resource::<NextStepRollouts>("next_step_rollouts")
            .add_systems(Update, systems.chain().in_set(AdvanceSystems::Record));
    }
}

fn log_early_rollouts(
    mut commands: Commands,
    step: Single<Entity, Added<Step>>,
    waiting: Option<Res<NextStepRollouts>>,
    host: Single<Entity, With<Host>>,
) {
    let Some(waiting) = waiting else { return };
    commands.entity(*step).insert(EarlyGroups(waiting.groups));
    commands.spawn((Job::new("log", *host, [Stage::new(NextStepRollouts::clone(&waiting))]), PartOf(*step)));
    commands.remove_resource::<NextStepRollouts>();
}

fn log_rollouts(
    mut commands: Commands,
    settings: Res<RolloutLogPlugin>,
    rewards: Option<Res<RewardPlugin>>,
    rounds: Query<(ScoredRound, &PartOf), Added<Rewarded>>,
    early_groups: Query<&EarlyGroups>,
    waiting: Option<Res<NextStepRollouts>>,
    host: Single<Entity, With<Host>>,
) -> Result<()> {
    for (round, &step) in rounds.iter().filter(|(round, _)| round.experience.usage == Usage::Training) {
        let experience = round.experience;
        let numbered_from = |first_group: usize| Rollouts {
            first_group,
            ..Rollouts::of(&round, rewards.as_deref(), settings.groups.saturating_sub(first_group))
        };
        if experience.is_ahead {
            let mut waiting = waiting.as_deref().cloned().unwrap_or_default();
            let rollouts = Rollouts { step: experience.step + 1, ..numbered_from(waiting.groups) };
            for line in rollouts.lines() {
                waiting.lines.push(serde_json::to_string(&line)?.into());
            }
            if let Some(stage) = rollouts.images().into_stage() {
                commands.spawn((Job::new("log", *host, [stage]), step));
            }
            waiting.groups += round.prompts.0.len();
            commands.insert_resource(waiting);
        } else {
            let early_groups = early_groups.get(step.0).map_or(0, |early| early.0);
            let rollouts = numbered_from(early_groups + experience.first_group);
            let stages = rollouts.images().into_stage().into_iter().chain([Stage::new(rollouts)]);
            commands.spawn((Job::new("log", *host, stages), step));
        }
    }
    Ok(())
}

impl Rollouts {
    /// The first `most_groups` groups of `round`, whose scores are named as `rewards` names them.
    pub fn of(round: &ScoredRoundItem<'_, '_>, rewards: Option<&RewardPlugin>, most_groups: usize) -> Self {
        let reward_names = rewards.map(|rewards| rewards.part_names()).unwrap_or_default();
        Self {
            step: round.experience.step,
            first_group: round.experience.first_group,
            version: *round.version,
            prompts: round.prompts.clone(),
            groups: round.completions.0.iter().take(most_groups).cloned().collect(),
            episodes: round.episodes.cloned(),
            rewarded: round.rewarded.clone(),
            token_versions: round.token_versions.cloned(),
            reward_names: reward_names.into_iter().map(String::from).collect(),
        }
    }

    /// One record for each completion, or for each sequence of an episode.
    pub fn lines(&self) -> impl Iterator<Item = impl Serialize> {
        let members =
            |(group, completions): (usize, &Vec<_>)| (0..completions.len()).map(move |member| (group, member));
        self.groups.iter().enumerate().flat_map(members).flat_map(|(group, member)| self.lines_of(group, member))
    }

    /// Saves the images that its lines refer to, for a log at `path`.
    pub fn save_images(&self, path: &Path) -> Result<()> {
        self.images().save_beside(path)
    }

    fn images(&self) -> LoggedImages {
        let num_groups = self.groups.len();
        let of_prompts = self.prompts.0.iter().take(num_groups).map(|prompt| &prompt.images);
        let episodes = self.episodes.iter().flat_map(|Episodes(groups)| groups.iter().take(num_groups).flatten());
        let of_episodes = episodes.flat_map(|one| one.sequences.iter().map(|each| &each.images).chain([&one.images]));
        LoggedImages::of(of_prompts.chain(of_episodes))
    }

    fn lines_of(&self, group: usize, member: usize) -> Vec<Line<'_>> {
        let Some(Episodes(episodes)) = &self.episodes else { return vec![self.line(group, member)] };
        let sequences = episodes[group][member].sequences(&self.groups[group][member]).into_owned();
        let of_sequence = |(index, sequence)| self.line(group, member).of_sequence(member, index, sequence);
        sequences.into_iter().enumerate().map(of_sequence).collect()
    }

    fn line(&self, group: usize, member: usize) -> Line<'_> {
        let prompt = &self.prompts.0[group];
        let completion = &self.groups[group][member];
        let scored = &self.rewarded.0[group][member];
        let spans = self.token_versions.as_ref().map_or(&[][..], |versions| &versions.0[group][member]);
        Line {
            step: self.step,
            group: self.first_group + group,
            source: &prompt.example.source,
            prompt: prompt.example.prompt.text().into(),
            images: references(&prompt.images),
            answer: match &prompt.example.answers[..] {
                [] => Value::Null,
                [only] => only.as_str().into(),
                several => several.into(),
            },
            prompt_ids: Cow::from(&prompt.ids),
            completion_ids: Cow::from(&completion.ids),
            logprobs: Cow::from(&completion.logprobs),
            text: Cow::from(&scored.text),
            reward: scored.score.total,
            rewards: self.reward_names.iter().map(String::as_str).zip(scored.score.parts.iter().copied()).collect(),
            finish_reason: completion.finish_reason,
            weight_version: spans.first().map_or(self.version.0, |span| span.weight_version),
            token_versions: spans.iter().map(|span| (span.weight_version, span.tokens)).collect(),
            extras: without_secrets_in_map(&scored.score.extras),
            episode: None,
        }
    }
}

impl Line<'_> {
    /// This line of the episode `episode`, for its `sequence`, which has `index`.
    fn of_sequence(self, episode: usize, index: usize, sequence: Sequence) -> Self {
        let of_episode = EpisodeLine {
            episode,
            sequence: index,
            own_temperature: sequence.temperature,
            loss_mask: sequence.mask().into_iter().map(u8::from).collect(),
            turn_rewards: sequence.turns.iter().map(|turn| turn.reward).collect(),
            messages: sequence.messages.iter().map(without_secrets).collect(),
        };
        Self {
            prompt: sequence.question.map_or(self.prompt, |question| redact(&question).into()),
            images: references(&sequence.images),
            prompt_ids: sequence.prompt.into(),
            completion_ids: sequence.completion.ids.into(),
            logprobs: sequence.completion.logprobs.into(),
            text: sequence.text.map_or(self.text, Cow::Owned),
            finish_reason: sequence.completion.finish_reason,
            episode: Some(of_episode),
            ..self
        }
    }
}

/// A reward or a tool that catches an error may return its text, and with it a key.
fn without_secrets(value: &Value) -> Value {
    match value {
        Value::String(text) => redact(text).into(),
        Value::Array(items) => items.iter().map(without_secrets).collect(),
        Value::Object(fields) => without_secrets_in_map(fields).into(),
        other => other.clone(),
    }
}

fn without_secrets_in_map(fields: &Map<String, Value>) -> Map<String, Value> {
    fields.iter().map(|(key, value)| (key.clone(), without_secrets(value))).collect()
}
