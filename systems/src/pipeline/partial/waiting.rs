//! The groups that a partial round has left for a later one.

use std::sync::Arc;

use bevy_ecs::prelude::Component;
use serde::{Deserialize, Serialize};
use tidepool_api::algorithm::VersionSpan;
use tidepool_api::generation::Completion;

/// A group whose row has been taken from the data, and which no round has rewarded yet. Checkpoints hold it.
#[derive(Component, Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaitingGroup {
    /// Where its row is in the stream of training data.
    pub position: u64,
    /// The ids that its completions continue. Empty until it has started.
    pub prompt_ids: Arc<[u32]>,
    /// Its completions, finished or not. Empty until it has started.
    pub members: Arc<[WaitingCompletion]>,
}

/// A completion, as far as it has been sampled.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaitingCompletion {
    /// Its tokens, each with the log-probability that it was sampled with.
    pub completion: Completion,
    /// Which weights sampled those tokens, in order.
    pub versions: Vec<VersionSpan>,
}

/// The weights that sample a round.
#[derive(Clone, Copy)]
pub(super) struct Sampler {
    pub weight_version: u64,
    pub trained_steps: u64,
}

impl WaitingGroup {
    pub(super) fn unstarted(position: u64) -> Self {
        Self { position, prompt_ids: Arc::default(), members: Arc::default() }
    }

    /// How many steps had been trained when its first token was sampled. None if it has no token.
    pub fn oldest_step(&self) -> Option<u64> {
        self.members.iter().filter_map(|member| member.versions.first()).map(|span| span.trained_steps).min()
    }

    /// Its `group_size` completions, for an engine to resume.
    pub(super) fn completions(&self, group_size: usize) -> Vec<Completion> {
        let mut completions = Vec::from_iter(self.members.iter().map(|member| member.completion.clone()));
        completions.resize(group_size, Completion::unstarted());
        completions
    }

    /// The versions of `member`'s tokens, once `sampler` has brought it to `num_tokens`.
    pub(super) fn versions_after(&self, member: usize, num_tokens: usize, sampler: Sampler) -> Vec<VersionSpan> {
        let mut versions = self.members.get(member).map(|member| member.versions.clone()).unwrap_or_default();
        let tokens = num_tokens - versions.iter().map(|span| span.tokens).sum::<usize>();
        if tokens > 0 {
            let Sampler { weight_version, trained_steps } = sampler;
            versions.push(VersionSpan { tokens, weight_version, trained_steps });
        }
        versions
    }

    /// The same group, once `sampler` has continued `prompt_ids` as far as `completions`.
    pub(super) fn continued(&self, prompt_ids: &[u32], completions: &[Completion], sampler: Sampler) -> Self {
        if completions.iter().all(|completion| completion.ids.is_empty()) {
            return self.clone();
        }
        let members = completions.iter().enumerate().map(|(member, completion)| WaitingCompletion {
            versions: self.versions_after(member, completion.ids.len(), sampler),
            completion: completion.clone(),
        });
        Self { position: self.position, prompt_ids: prompt_ids.into(), members: members.collect() }
    }
}
