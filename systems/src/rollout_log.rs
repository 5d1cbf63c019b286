//! Writes `rollouts.jsonl`.

use std::path::PathBuf;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use serde::Serialize;
use serde_json::{Map, Value};
use tidepool_device::RegisterKernel;
use tidepool_rollout::{Completion, FinishReason};
use tidepool_world::{AdvanceSystems, Host, Job, PartOf, Stage, WeightVersion};

use crate::experience::{Completions, Episodes, Experience, Prompts, Rewarded, Usage};
use crate::json_lines;

/// Appends one object for each completion of a step's first groups.
#[derive(Resource, Debug, Clone)]
pub struct RolloutLogPlugin {
    /// The file.
    pub path: PathBuf,
    /// How many groups of each step are written.
    pub groups: usize,
}

struct WriteRollouts {
    step: u64,
    first_group: usize,
    version: WeightVersion,
    prompts: Prompts,
    groups: Vec<Vec<Completion>>,
    episodes: Option<Episodes>,
    rewarded: Rewarded,
}

#[derive(Serialize)]
struct Line<'a> {
    step: u64,
    group: usize,
    prompt: &'a str,
    prompt_ids: &'a [u32],
    completion_ids: &'a [u32],
    logprobs: &'a [f32],
    text: &'a str,
    reward: Option<f64>,
    finish_reason: FinishReason,
    weight_version: u64,
    #[serde(skip_serializing_if = "Map::is_empty")]
    extras: &'a Map<String, Value>,
    #[serde(flatten)]
    episode: Option<EpisodeLine<'a>>,
}

#[derive(Serialize)]
struct EpisodeLine<'a> {
    loss_mask: Vec<u8>,
    turn_rewards: Vec<Option<f64>>,
    messages: &'a [Value],
}

impl Plugin for RolloutLogPlugin {
    fn build(&self, app: &mut App) {
        let path = self.path.clone();
        app.register_kernel(move |rollouts: &WriteRollouts, _| json_lines::append(&path, rollouts.lines()))
            .insert_resource(self.clone())
            .add_systems(Update, log_rollouts.in_set(AdvanceSystems::Record));
    }
}

fn log_rollouts(
    mut commands: Commands,
    settings: Res<RolloutLogPlugin>,
    batches: Query<
        (&Experience, &WeightVersion, &Prompts, &Completions, Option<&Episodes>, &Rewarded, &PartOf),
        Added<Rewarded>,
    >,
    host: Single<Entity, With<Host>>,
) {
    for (experience, &version, prompts, Completions(groups), episodes, rewarded, &step) in &batches {
        if experience.usage == Usage::Training {
            let groups = groups.iter().take(settings.groups.saturating_sub(experience.first_group)).cloned().collect();
            let rollouts = WriteRollouts {
                step: experience.step,
                first_group: experience.first_group,
                version,
                prompts: prompts.clone(),
                groups,
                episodes: episodes.cloned(),
                rewarded: rewarded.clone(),
            };
            commands.spawn((Job::new("log", *host, [Stage::new(rollouts)]), step));
        }
    }
}

impl WriteRollouts {
    fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        self.groups.iter().enumerate().flat_map(move |(group, completions)| {
            let episodes = (0..).map(move |member| self.episodes.as_ref().map(|all| &all.0[group][member]));
            completions.iter().zip(&self.rewarded.0[group]).zip(episodes).map(
                move |((completion, verdict), episode)| Line {
                    step: self.step,
                    group: self.first_group + group,
                    prompt: self.prompts.0[group].example.prompt.text(),
                    prompt_ids: episode.map_or(&self.prompts.0[group].ids, |episode| &episode.prompt),
                    completion_ids: &completion.ids,
                    logprobs: &completion.logprobs,
                    text: &verdict.text,
                    reward: verdict.score.total,
                    finish_reason: completion.finish_reason,
                    weight_version: self.version.0,
                    extras: &verdict.score.extras,
                    episode: episode.map(|episode| EpisodeLine {
                        loss_mask: episode.mask(completion.ids.len()).into_iter().map(u8::from).collect(),
                        turn_rewards: episode.turns.iter().map(|turn| turn.reward).collect(),
                        messages: &episode.record.messages,
                    }),
                },
            )
        })
    }
}
