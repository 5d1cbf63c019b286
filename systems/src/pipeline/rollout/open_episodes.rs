//! Episodes in progress, as entities. They are played on a device's thread, which tells the world of each change.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use bevy_app::{App, Update};
use bevy_ecs::prelude::*;
use crossbeam_channel::{Receiver, Sender};
use tidepool_api::world::{AdvanceSystems, Waker};

/// An episode that is being played. It is up to a tenth of a second behind.
#[derive(Component, Debug, Clone)]
#[non_exhaustive]
pub struct OpenEpisode {
    /// The round that it is played for.
    pub round: Entity,
    /// Its prompt's index in that round.
    pub group: usize,
    /// Its index in that group.
    pub member: usize,
    /// When it began.
    pub opened_at: SystemTime,
    /// How many completions it has had.
    pub calls: usize,
    /// The tokens of those.
    pub tokens: usize,
    /// Whether it waits for the policy, and not for the agent or the environment.
    pub is_generating: bool,
}

/// An episode's id, and how it stands now. `None` means that it has ended.
type Change = (u64, Option<OpenEpisode>);

/// Makes entities of episodes, from any thread.
#[derive(Resource, Clone)]
pub(super) struct EpisodeSpawner {
    changes: Sender<Change>,
    waker: Waker,
}

/// The way to change one episode's entity. Dropping it despawns that.
pub(super) struct EpisodeEntity {
    id: u64,
    episode: OpenEpisode,
    spawner: EpisodeSpawner,
}

#[derive(Resource)]
struct Changes(Receiver<Change>);

pub(super) fn mirror_open_episodes(app: &mut App) {
    let (sender, receiver) = crossbeam_channel::unbounded();
    let waker = app.world().resource::<Waker>().clone();
    app.insert_resource(EpisodeSpawner { changes: sender, waker })
        .insert_resource(Changes(receiver))
        .add_systems(Update, apply_changes.in_set(AdvanceSystems::Generate));
}

fn apply_changes(mut commands: Commands, changes: Res<Changes>, mut entities: Local<HashMap<u64, Entity>>) {
    for (id, episode) in changes.0.try_iter() {
        if let Some(episode) = episode {
            let entity = *entities.entry(id).or_insert_with(|| commands.spawn_empty().id());
            commands.entity(entity).insert(episode);
        } else if let Some(entity) = entities.remove(&id) {
            commands.entity(entity).despawn();
        }
    }
}

impl EpisodeSpawner {
    pub fn spawn(&self, round: Entity, group: usize, member: usize) -> EpisodeEntity {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let opened_at = SystemTime::now();
        let episode = OpenEpisode { round, group, member, opened_at, calls: 0, tokens: 0, is_generating: false };
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        self.send((id, Some(episode.clone())));
        EpisodeEntity { id, episode, spawner: self.clone() }
    }

    fn send(&self, change: Change) {
        let _ = self.changes.send(change);
        self.waker.wake_soon();
    }
}

impl EpisodeEntity {
    pub fn set_generating(&mut self, is_generating: bool) {
        self.episode.is_generating = is_generating;
        self.publish();
    }

    /// Counts a completion of `tokens`.
    pub fn count_call(&mut self, tokens: usize) {
        self.episode.calls += 1;
        self.episode.tokens += tokens;
        self.publish();
    }

    fn publish(&self) {
        self.spawner.send((self.id, Some(self.episode.clone())));
    }
}

impl Drop for EpisodeEntity {
    fn drop(&mut self) {
        self.spawner.send((self.id, None));
    }
}
