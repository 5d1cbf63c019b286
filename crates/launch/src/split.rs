//! One of a run's data sets, and how long its rows may be.

use std::sync::Arc;

use anyhow::Result;
use tidepool_config::{Overlong, Run, Schema, input_error, setting_error};
use tidepool_data::{Dataset, EncodedPrompt};

use crate::models::Models;
use crate::prompt_sample;

/// The training data, the held-out data or the demonstrations. For given responses, a "prompt" is the whole sequence.
pub struct Split {
    pub dataset: Arc<Dataset>,
    /// 0 if nothing is generated.
    pub max_new_tokens: usize,
    /// Some prompts that fit, longest first. Not empty.
    pub sample: Vec<EncodedPrompt>,
    /// The rows that were tried and may be too long.
    pub suspect_rows: Vec<usize>,
    /// The longest prompt, if the config says.
    limit: Option<usize>,
    /// Otherwise, the longest that is known to be wanted.
    longest_seen: usize,
    max_positions: usize,
}

/// The longest prompt and the longest completion, each with the setting that it comes from.
pub struct Limits {
    pub prompt: (&'static str, Option<usize>),
    pub response: (&'static str, usize),
}

impl Split {
    pub fn new(dataset: Dataset, models: &Models, run: &Run, limits: Limits) -> Result<Self> {
        let (generates, max_positions) = (dataset.schema() == Schema::Rollouts, models.max_positions());
        let ((prompt_path, most_tokens), path) = (limits.prompt, limits.response.0);
        let max_new_tokens = if generates { limits.response.1 } else { 0 };
        let (bound, context) = match run.rollout.kv_cache_tokens {
            Some(tokens) if generates && tokens < max_positions => ("`rollout.kv_cache_tokens`", tokens),
            _ => ("the model's context", max_positions),
        };
        let room = context.saturating_sub(max_new_tokens).min(most_tokens.unwrap_or(usize::MAX));
        let (rows, mut sample): (Vec<_>, Vec<_>) =
            prompt_sample::sample(&dataset, models.tokenizer.as_deref(), room)?.into_iter().unzip();
        let suspect_rows = Vec::from_iter(
            rows.into_iter().zip(&sample).filter(|(_, prompt)| prompt.ids.len() > room).map(|(row, _)| row),
        );
        if run.data.overlong == Overlong::Truncate {
            sample.retain_mut(|prompt| room == 0 || prompt.truncate(room));
        }
        let shortest = sample.iter().rev().map(|prompt| prompt.ids.len()).find(|&length| length > 0);
        // If all of the longest rows are too long, the longest that is not may be as long as there is room for.
        if sample.iter().filter(|prompt| prompt.ids.len() > room).count() >= prompt_sample::ROWS
            && shortest <= Some(room)
        {
            sample[0].ids.truncate(room);
        }
        sample.retain(|prompt| (1..=room).contains(&prompt.ids.len()));
        let origin = dataset.get(0)?.origin;
        match (sample.first(), shortest) {
            (Some(longest), _) => {
                let (limit, longest_seen) = (most_tokens.map(|_| room), longest.ids.len());
                Ok(Self {
                    dataset: Arc::new(dataset),
                    max_new_tokens,
                    sample,
                    suspect_rows,
                    limit,
                    longest_seen,
                    max_positions,
                })
            }
            (_, Some(length)) if most_tokens == Some(room) => Err(setting_error!(
                prompt_path,
                "the shortest row tried has {length} tokens, so {room} leaves none; raise it"
            )),
            (_, Some(length)) if generates => Err(setting_error!(
                path,
                "{max_new_tokens} leaves {room} tokens for a prompt, as {bound} is {context}, and the shortest one tried has {length}; \
                 lower it, or shorten the prompts"
            )),
            (_, Some(length)) => Err(input_error!(
                "the rows from {origin} on have {length} tokens or more, and {bound} is {context}; shorten them"
            )),
            _ if generates => {
                Err(input_error!("the prompts from {origin} on have no tokens; check `data.prompt_column`"))
            }
            _ => Err(input_error!(
                "the rows from {origin} on have nothing to learn; each needs text, or a message from the assistant"
            )),
        }
    }

    /// Whether its rows are prompts for the policy to complete.
    pub fn generates(&self) -> bool {
        self.dataset.schema() == Schema::Rollouts
    }

    /// Lets a prompt with its completion be as long as the rows of `expert`, whose limit follows from this one's.
    pub fn make_room_for(&mut self, expert: &Self) {
        self.longest_seen = self.longest_seen.max(expert.longest_seen.saturating_sub(self.max_new_tokens));
    }

    /// Fixes the limit at what [`longest_prompt`](Self::longest_prompt) gives, and returns it.
    pub fn limit_to(&mut self, factor: usize, context: usize) -> usize {
        *self.limit.insert(self.longest_prompt(factor, context))
    }

    /// The longest prompt that the run takes: the config's limit or `factor` times the longest seen, within `context`.
    pub fn longest_prompt(&self, factor: usize, context: usize) -> usize {
        let context = self.max_positions.min(if self.generates() { context } else { usize::MAX });
        self.limit.unwrap_or(factor * self.longest_seen).min(context - self.max_new_tokens)
    }
}
