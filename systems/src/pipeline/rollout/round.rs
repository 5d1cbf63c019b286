//! What one job generates, and what comes of it.

use std::sync::Arc;

use bevy_ecs::prelude::Entity;
use tidepool_api::config::RandomKey;
use tidepool_api::device::StageContext;
use tidepool_api::generation::{Completion, Completions, Sampling};
use tidepool_api::world::Stop;

use super::agent::AgentRunner;
use super::episode_thread::EpisodeRunner;
use super::open_episodes::{EpisodeEntity, EpisodeSpawner};
use crate::pipeline::episode::{Episode, Episodes};
use crate::pipeline::experience::{GroupListener, Prompts, Usage};

/// What one job generates.
pub(crate) struct GenerationRound {
    pub entity: Entity,
    pub usage: Usage,
    pub prompts: Prompts,
    /// For each group, the key of its draws and the seed of its environment.
    pub keys: Vec<(RandomKey, u64)>,
    pub group_size: usize,
    pub sampling: Arc<Sampling>,
    pub listener: Option<GroupListener>,
    /// The groups that this rank generates.
    pub own: Vec<usize>,
    pub episode_runner: Option<EpisodeRunner>,
    pub agent_runner: Option<Arc<AgentRunner>>,
    pub(super) episode_spawner: EpisodeSpawner,
    /// Set if a request to stop ends generation early, instead of interrupting its stage.
    pub stop: Option<Stop>,
}

/// What comes of a [`GenerationRound`].
pub(super) struct Generated(pub Completions, pub Option<Episodes>);

impl Generated {
    pub fn output(self, context: &mut StageContext<'_>) {
        context.output(self.0);
        self.1.into_iter().for_each(|episodes| context.output(episodes));
    }
}

impl GenerationRound {
    pub fn is_cut_short(&self) -> bool {
        self.stop.as_ref().is_some_and(|stop| stop.requested().is_some())
    }

    /// The numbers of the episodes that this rank plays. They count through the members of each group in turn.
    pub fn episode_numbers(&self) -> impl Iterator<Item = usize> {
        self.own.iter().flat_map(|group| group * self.group_size..(group + 1) * self.group_size)
    }

    /// The group of the episode `number`, and its place in that.
    pub fn place_of(&self, number: usize) -> (usize, usize) {
        (number / self.group_size, number % self.group_size)
    }

    pub(super) fn spawn_episode(&self, number: usize) -> EpisodeEntity {
        let (group, member) = self.place_of(number);
        self.episode_spawner.spawn(self.entity, group, member)
    }
}

/// Gathers the members of groups, which end in any order.
pub(super) struct Groups<T> {
    size: usize,
    partial: Vec<Vec<(usize, T)>>,
    pub whole: Vec<Vec<T>>,
}

impl<T: Clone> Groups<T> {
    pub fn new(round: &GenerationRound) -> Self {
        Self {
            size: round.group_size,
            partial: vec![Vec::new(); round.keys.len()],
            whole: vec![Vec::new(); round.keys.len()],
        }
    }

    /// Returns the group if it is now whole.
    pub fn add(&mut self, group: usize, member: usize, item: T) -> Option<&[T]> {
        let members = &mut self.partial[group];
        members.push((member, item));
        (members.len() == self.size).then(|| {
            members.sort_by_key(|&(member, _)| member);
            self.whole[group].extend(members.drain(..).map(|(_, item)| item));
            &self.whole[group][..]
        })
    }
}

impl Groups<(Completion, Episode)> {
    /// Adds the episode `number` of `round`. If its group is then whole, the round's listener gets that.
    pub fn add_episode(&mut self, round: &GenerationRound, number: usize, played: (Completion, Episode)) {
        let (group, member) = round.place_of(number);
        if let Some((whole, listener)) = self.add(group, member, played).zip(round.listener.as_ref()) {
            let (completions, episodes): (Vec<_>, Vec<_>) = whole.iter().cloned().unzip();
            listener.0(group, &completions, &episodes);
        }
    }

    pub fn into_generated(self) -> Generated {
        let (completions, episodes): (Vec<_>, Vec<_>) =
            self.whole.into_iter().map(|group| group.into_iter().unzip()).unzip();
        Generated(Completions(completions), Some(Episodes(episodes.into())))
    }
}
