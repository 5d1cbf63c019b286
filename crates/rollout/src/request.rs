//! What generation is asked for, and what it gives back.

use std::fmt;
use std::sync::Arc;

use bevy_ecs::prelude::Component;
use serde::{Deserialize, Serialize};
use tidepool_algorithm::Routes;
use tidepool_config::RandomKey;
use tidepool_image::PlacedImages;
use tidepool_kernels::Filter;

/// A prompt to complete.
#[derive(Debug, Clone)]
pub struct Request {
    /// Its token ids, at least one.
    pub prompt: Vec<u32>,
    /// The images among the prompt's ids.
    pub images: PlacedImages,
    /// One key for each completion wanted. A token's draw is that key, extended with its position.
    pub keys: Vec<RandomKey>,
}

/// How tokens are chosen, and when a completion ends.
#[derive(Debug, Clone)]
pub struct Sampling {
    /// What logits are divided by. At 0 the likeliest token is taken, and log-probabilities are those of temperature 1.
    pub temperature: f64,
    /// Keeps only this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// After `top_k`, keeps the fewest tokens that hold this share of the remaining probability.
    pub top_p: f64,
    /// After `top_p`, keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f64,
    /// The most tokens in a completion.
    pub max_new_tokens: usize,
    /// The ids that end a completion. The one that does so is part of it.
    pub stop_ids: Vec<u32>,
    /// The strings that end a completion. The token that completes one is part of it.
    pub stop_strings: Option<StopStrings>,
    /// How many of the likeliest tokens each draw reports.
    pub alternatives: usize,
}

/// Strings that end a completion, with the means to find them in ids, since an engine has no tokenizer.
#[derive(Clone)]
pub struct StopStrings {
    /// The strings to look for. There is at least one, and none is empty.
    pub strings: Arc<[String]>,
    /// Whether the last of a completion's ids completes any of the strings.
    pub ends_with_any: Arc<dyn Fn(&[u32], &[String]) -> bool + Send + Sync>,
}

impl fmt::Debug for StopStrings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.strings.fmt(formatter)
    }
}

impl Sampling {
    /// Whether the last of a completion's `ids` ends it, by being a stop id or by completing a stop string.
    pub fn stops_at_last(&self, ids: &[u32]) -> bool {
        ids.last().is_some_and(|last| self.stop_ids.contains(last))
            || self.stop_strings.as_ref().is_some_and(|stop| (stop.ends_with_any)(ids, &stop.strings))
    }

    /// What an engine is sized for if requests choose their own sampling, and may end after `max_new_tokens`.
    pub fn costliest(max_new_tokens: usize) -> Self {
        Self {
            temperature: 1.0,
            top_k: None,
            top_p: 0.5,
            min_p: 0.0,
            max_new_tokens,
            stop_ids: Vec::new(),
            stop_strings: None,
            alternatives: 1,
        }
    }

    /// Which tokens may be drawn.
    pub fn filter(&self) -> Filter {
        Filter { top_k: self.top_k, top_p: self.top_p, min_p: self.min_p }
    }
}

/// One sampled continuation of a prompt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    /// The ids as they were sampled.
    pub ids: Vec<u32>,
    /// The log-probability of each id, after temperature and before top-k, top-p and min-p.
    pub logprobs: Vec<f32>,
    /// The sum of the entropies of the distributions that the ids were sampled from.
    pub total_entropy: f64,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The experts that its prompt and all but the last of its ids went through, if the engine has recorded them.
    pub routes: Routes,
}

impl Completion {
    /// One that has no token yet.
    pub fn unstarted() -> Self {
        Self {
            ids: Vec::new(),
            logprobs: Vec::new(),
            total_entropy: 0.0,
            finish_reason: FinishReason::Unfinished,
            routes: Routes::default(),
        }
    }

    /// Whether it has ended.
    pub fn is_finished(&self) -> bool {
        self.finish_reason != FinishReason::Unfinished
    }
}

/// Why a completion ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// Its last token is a stop id or completes a stop string, even if that is also the last that it had room for.
    Stop,
    /// It reached its limit on length.
    Length,
    /// It has not ended, and an engine can [resume](crate::Engine::resume) it. It is never rewarded or trained on.
    Unfinished,
}

/// The output of generation: for each request, a group with one completion for each key.
#[derive(Component, Debug, Clone, PartialEq)]
pub struct Completions(pub Vec<Vec<Completion>>);
