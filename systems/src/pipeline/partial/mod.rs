//! Partial rollouts: a round ends once enough of its groups are whole, and the others wait for the next round.
//!
//! Until it is rewarded, a partial round has a prompt for every group that it may work on, and no completions for
//! those that wait. It is then cut down to the groups that it delivers, so later systems see an ordinary round.

pub(crate) mod driver;
mod waiting;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use serde::{Deserialize, Serialize};
use tidepool_api::algorithm::Objective;
use tidepool_api::config::setting_error;
use tidepool_api::generation::Completion;
use tidepool_api::world::{AdvanceSystems, Metrics, TickSystems, WeightVersion, record_failure};

use self::waiting::Sampler;
pub use self::waiting::{WaitingCompletion, WaitingGroup};
use super::experience::{
    Completions, Experience, PromptRequest, Prompts, RepeatedRows, Rewarded, RowPositions, TokenVersions, Usage,
};
use crate::checkpoint::state::SaveResource;
use crate::distributed::push::settings::RemoteEngine;

/// Makes every training round a partial one, and keeps the [`WaitingGroup`]s between them.
#[derive(Resource, Clone)]
pub struct PartialRolloutsPlugin {
    /// The groups that a round starts beyond those that it is asked for. It must not exceed the groups of a step.
    pub extra_groups: usize,
    /// How many steps old a token may be when it is trained on.
    pub max_staleness: u64,
    /// How a round replaces the groups that dynamic sampling discards. With None it delivers them like any others.
    pub replacing: Option<Replacing>,
}

/// Starts a new group whenever the rewards of a whole one turn out to be all equal.
#[derive(Clone)]
pub struct Replacing {
    /// Scales rewards before they are compared.
    pub objective: Objective,
    /// The most groups that a round replaces.
    pub reserve_groups: usize,
}

/// The positions of the rows that have been read and not yet delivered, whether their groups have started or not.
#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct WaitingRows(Vec<u64>);

/// On a training round that waits for its prompts.
#[derive(Component)]
struct Resuming {
    wanted: usize,
    /// The groups of its first prompts.
    groups: Vec<WaitingGroup>,
}

/// On a training round: all the groups that it may work on, oldest first. Each has one of its [`Prompts`].
#[derive(Component, Clone)]
pub(crate) struct PartialRound {
    settings: PartialRolloutsPlugin,
    groups: Arc<[WaitingGroup]>,
    /// How many whole groups end the round.
    wanted: usize,
    /// How many steps will have been trained before the one that takes its groups.
    steps_before_use: u64,
}

/// On a partial round: by group, the completions that it has worked on and does not deliver.
#[derive(Component, Clone)]
pub(crate) struct LeftOver(pub Vec<Vec<Completion>>);

impl Plugin for PartialRolloutsPlugin {
    fn build(&self, app: &mut App) {
        let before_prompts = (request_rows, pair_groups_with_prompts)
            .in_set(TickSystems::Advance)
            .after(AdvanceSystems::Models)
            .before(AdvanceSystems::Prompt);
        let before_generation = check_prompts
            .pipe(record_failure)
            .in_set(TickSystems::Advance)
            .after(AdvanceSystems::Prompt)
            .before(AdvanceSystems::Generate);
        app.insert_resource(self.clone())
            .init_resource::<WaitingRows>()
            .save_resource::<WaitingRows>("waiting_rows")
            .save_entities::<WaitingGroup>("waiting_groups")
            .add_systems(
                Update,
                (before_prompts, before_generation, set_unfinished_aside.in_set(AdvanceSystems::Reward)),
            );
    }
}

/// Has a round take the rows of the waiting groups again, and as many new rows as it lacks.
fn request_rows(
    mut commands: Commands,
    settings: Res<PartialRolloutsPlugin>,
    mut requests: Query<(Entity, &Experience, &mut PromptRequest), Added<PromptRequest>>,
    waiting: Query<&WaitingGroup>,
    waiting_rows: Res<WaitingRows>,
) {
    for (round, _, mut request) in requests.iter_mut().filter(|round| round.1.usage == Usage::Training) {
        let mut groups = Vec::from_iter(waiting.iter().cloned());
        groups.sort_by_cached_key(|group| (group.oldest_step(), group.position));
        let mut rows = Vec::from_iter(groups.iter().map(|group| group.position));
        let unstarted = &BTreeSet::from_iter(waiting_rows.0.clone()) - &BTreeSet::from_iter(rows.clone());
        rows.extend(unstarted);

        let wanted = request.0;
        let reserve = settings.replacing.as_ref().map_or(0, |replacing| replacing.reserve_groups);
        request.0 = (wanted + settings.extra_groups + reserve).saturating_sub(rows.len());
        commands.entity(round).insert((RepeatedRows(rows), Resuming { wanted, groups }));
    }
}

fn pair_groups_with_prompts(
    mut commands: Commands,
    settings: Res<PartialRolloutsPlugin>,
    rounds: Query<(Entity, &Experience, &Resuming, &Prompts, &RowPositions)>,
) {
    for (round, experience, resuming, Prompts(prompts), RowPositions(positions)) in &rounds {
        let group_at = |(index, (prompt, &position))| {
            let fresh = WaitingGroup::unstarted(position, prompt);
            // A row can give another prompt than before: its image may have changed, or a resumed run may truncate it.
            let started: Option<&WaitingGroup> = resuming.groups.get(index);
            started.filter(|group| group.has_same_prompt_as(&fresh)).cloned().unwrap_or(fresh)
        };
        let partial = PartialRound {
            settings: settings.clone(),
            groups: prompts.iter().zip(positions).enumerate().map(group_at).collect(),
            wanted: resuming.wanted,
            steps_before_use: experience.step - 1 + u64::from(experience.is_ahead),
        };
        commands.entity(round).remove::<Resuming>().insert(partial);
    }
}

/// Fails if a plugin has given a round prompts that cannot be matched with its groups.
fn check_prompts(
    rounds: Query<(&Prompts, &PartialRound)>,
    unpaired: Query<(), (With<Resuming>, With<Prompts>, Without<RowPositions>)>,
) -> Result<()> {
    if !unpaired.is_empty() || rounds.iter().any(|(prompts, partial)| partial.groups.len() != prompts.0.len()) {
        return Err(setting_error!(
            "rollout.partial",
            "needs one of a round's `RowPositions` for each of its `Prompts`, and a plugin has supplied other prompts"
        ));
    }
    Ok(())
}

/// Turns the groups that a rewarded round does not deliver into entities, and takes them out of the round.
fn set_unfinished_aside(
    mut commands: Commands,
    mut rounds: Query<(
        (Entity, &Experience, &WeightVersion, &PartialRound, Option<&LeftOver>),
        (&mut Prompts, &mut Completions, &mut Rewarded),
    )>,
    waiting: Query<Entity, With<WaitingGroup>>,
    mut waiting_rows: ResMut<WaitingRows>,
    engine: Option<Single<&RemoteEngine>>,
    mut metrics: Single<&mut Metrics>,
) {
    for ((round, experience, version, partial, left_over), (mut prompts, mut completions, mut rewarded)) in &mut rounds
    {
        let trained_steps = experience.sampled_after(engine.as_deref().copied());
        let sampler = Sampler { weight_version: version.0, trained_steps };
        let (delivered, kept): (Vec<_>, Vec<_>) =
            (0..partial.groups.len()).partition(|&group| !completions.0[group].is_empty());

        waiting.iter().for_each(|entity| commands.entity(entity).despawn());
        waiting_rows.0 = kept.iter().map(|&group| partial.groups[group].position).collect();
        let mut num_started = 0;
        for index in kept {
            let so_far = left_over.map_or(&[][..], |left_over| &left_over.0[index]);
            let group = partial.groups[index].continued(so_far, sampler);
            if !group.members.is_empty() {
                num_started += 1;
                commands.spawn(group);
            }
        }
        metrics.set(experience.metric_key("sample/waiting_groups"), f64::from(num_started));

        let versions_of = |&group: &usize| {
            let members = completions.0[group].iter().enumerate();
            members.map(|(member, one)| partial.groups[group].versions_after(member, one.ids.len(), sampler)).collect()
        };
        let versions = TokenVersions(delivered.iter().map(versions_of).collect());
        let stale_key = experience.metric_key("sample/stale_token_fraction");
        for span in versions.0.iter().flatten().flatten() {
            let stale_tokens = if span.trained_steps < partial.steps_before_use { span.tokens } else { 0 };
            metrics.average(&stale_key, stale_tokens as f64, span.tokens as f64);
        }

        prompts.0 = delivered.iter().map(|&group| prompts.0[group].clone()).collect();
        rewarded.0 = delivered.iter().map(|&group| rewarded.0[group].clone()).collect();
        completions.0.retain(|group| !group.is_empty());
        commands.entity(round).remove::<(PartialRound, LeftOver)>().insert(versions);
    }
}
