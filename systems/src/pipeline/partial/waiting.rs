//! The groups that a partial round has left for a later one.

use std::sync::Arc;

use bevy_ecs::prelude::Component;
use serde::{Deserialize, Serialize};
use tidepool_api::algorithm::VersionSpan;
use tidepool_api::data::EncodedPrompt;
use tidepool_api::generation::Completion;

/// A group that has started, and that no round has rewarded yet. Checkpoints hold it.
#[derive(Component, Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaitingGroup {
    /// Where its row is in the stream of training data.
    pub position: u64,
    /// The ids that its completions continue.
    prompt_ids: Arc<[u32]>,
    /// The digests of the images among those ids.
    image_ids: Vec<String>,
    /// Its completions, finished or not.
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
    /// A group for `prompt` that has no members yet.
    pub(super) fn unstarted(position: u64, prompt: &EncodedPrompt) -> Self {
        let image_ids = prompt.images.iter().map(|placed| placed.image.id().to_string()).collect();
        Self { position, prompt_ids: prompt.ids[..].into(), image_ids, members: Arc::default() }
    }

    pub(super) fn has_same_prompt_as(&self, other: &Self) -> bool {
        self.prompt_ids == other.prompt_ids && self.image_ids == other.image_ids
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
        let Sampler { weight_version, trained_steps } = sampler;
        let earlier = self.members.get(member).into_iter().flat_map(|member| member.versions.iter().copied());
        let mut versions = Vec::new();
        // A plugin may have shortened the completion, so even an earlier span may be too long.
        let mut tokens_left = num_tokens;
        for span in earlier.chain([VersionSpan { tokens: num_tokens, weight_version, trained_steps }]) {
            let tokens = span.tokens.min(tokens_left);
            if tokens > 0 {
                versions.push(VersionSpan { tokens, ..span });
            }
            tokens_left -= tokens;
        }
        versions
    }

    /// The same group, once `sampler` has continued it as far as `completions`.
    pub(super) fn continued(&self, completions: &[Completion], sampler: Sampler) -> Self {
        if completions.iter().all(|completion| completion.ids.is_empty()) {
            return self.clone();
        }
        let members = completions.iter().enumerate().map(|(member, completion)| WaitingCompletion {
            versions: self.versions_after(member, completion.ids.len(), sampler),
            completion: completion.clone(),
        });
        Self { members: members.collect(), ..self.clone() }
    }
}
