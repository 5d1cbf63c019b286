//! What one job generates, and what comes of it.

use std::sync::Arc;

use tidepool_api::config::RandomKey;
use tidepool_api::device::StageContext;
use tidepool_api::generation::{Completions, Sampling};
use tidepool_api::world::Stop;

use super::episode_thread::EpisodeRunner;
use crate::pipeline::episode::Episodes;
use crate::pipeline::experience::{GroupListener, Prompts};

/// What one job generates.
pub(super) struct GenerationRound {
    pub prompts: Prompts,
    /// For each group, the key of its draws and the seed of its environment.
    pub keys: Vec<(RandomKey, u64)>,
    pub group_size: usize,
    pub sampling: Arc<Sampling>,
    pub listener: Option<GroupListener>,
    /// The groups that this rank generates.
    pub own: Vec<usize>,
    pub episode_runner: Option<EpisodeRunner>,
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
