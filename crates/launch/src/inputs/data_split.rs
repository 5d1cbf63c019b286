//! One of a run's data sets, and how long its rows may be.

use std::sync::Arc;

use anyhow::Result;
use tidepool_config::{Overlong, Run, Schema, input_error, setting_error};
use tidepool_dataset::{Dataset, EncodedPrompt};

use super::prompt_sample;
use crate::models::Models;

/// The training data, the held-out data or the demonstrations. For given responses, a "prompt" is the whole sequence.
#[derive(Clone)]
pub struct DataSplit {
    pub dataset: Arc<Dataset>,
    /// The longest completion. It is 0 if nothing is generated.
    pub max_new_tokens: usize,
    /// Some prompts that fit, longest first. Not empty.
    pub sample: Arc<[EncodedPrompt]>,
    /// The rows that were tried and may be too long.
    pub suspect_rows: Vec<usize>,
    /// The longest prompt, if the config says.
    limit: Option<usize>,
    /// The longest prompt that is known to be wanted, which stands in for a limit that the config leaves open.
    longest_seen: usize,
    max_positions: usize,
}

/// The longest prompt and the longest completion that the config allows in one data set.
pub struct LengthLimits {
    /// The longest prompt. `None` if the config leaves it open.
    pub prompt_tokens: Option<usize>,
    /// The longest completion.
    pub new_tokens: usize,
    /// The setting that an error about `prompt_tokens` names.
    prompt_setting: &'static str,
    /// The setting that an error about `new_tokens` names.
    new_tokens_setting: &'static str,
}

impl LengthLimits {
    /// The limits of the training rows.
    pub fn of_training(run: &Run) -> Self {
        Self {
            prompt_tokens: run.data.max_prompt_tokens,
            new_tokens: run.rollout.max_new_tokens,
            prompt_setting: "data.max_prompt_tokens",
            new_tokens_setting: "rollout.max_new_tokens",
        }
    }

    /// The limits of the held-out rows.
    pub fn of_held_out(run: &Run) -> Self {
        Self {
            prompt_tokens: run.eval.max_prompt_tokens,
            new_tokens: run.eval.max_new_tokens.unwrap_or(run.rollout.max_new_tokens),
            prompt_setting: "eval.max_prompt_tokens",
            new_tokens_setting: "eval.max_new_tokens",
        }
    }

    /// The limits of the demonstrations, each of which may be as long as a rollout with its prompt.
    pub fn of_expert(run: &Run) -> Self {
        Self {
            prompt_tokens: run.data.max_prompt_tokens.map(|tokens| tokens + run.rollout.max_new_tokens),
            new_tokens: 0,
            prompt_setting: "data.max_prompt_tokens",
            new_tokens_setting: "data.expert",
        }
    }
}

impl DataSplit {
    /// Tokenises a sample of `dataset`. Fails if no row of the sample is within `limits` and the models' context.
    pub fn new(dataset: Arc<Dataset>, models: &Models, run: &Run, limits: LengthLimits) -> Result<Self> {
        let max_positions = models.max_positions();
        if let Some(context) = run.agent.as_ref().and_then(|agent| agent.max_context)
            && dataset.schema() == Schema::Tasks
        {
            return Self::of_tasks(dataset, context, max_positions);
        }
        let generates = dataset.schema().is_generated();
        let most_tokens = limits.prompt_tokens;
        let max_new_tokens = if generates { limits.new_tokens } else { 0 };
        let (bound, context) = match run.rollout.kv_cache_tokens {
            Some(tokens) if generates && tokens < max_positions => ("`rollout.kv_cache_tokens`", tokens),
            _ => (models.policy.network.architecture.context_name(), max_positions),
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
        if let Some(longest) = sample.first() {
            let longest_seen = longest.ids.len();
            let limit = most_tokens.map(|_| room);
            return Ok(Self {
                dataset,
                max_new_tokens,
                sample: sample.into(),
                suspect_rows,
                limit,
                longest_seen,
                max_positions,
            });
        }

        // No row of the sample can be used. The error names whatever stands in the way.
        let first_row = dataset.get(0)?.origin;
        Err(match shortest {
            Some(length) if most_tokens == Some(room) => setting_error!(
                limits.prompt_setting,
                "the shortest row tried has {length} tokens, so {room} leaves none; raise it"
            ),
            Some(length) if generates => setting_error!(
                limits.new_tokens_setting,
                "{max_new_tokens} leaves {room} tokens for a prompt, as {bound} is {context}, \
                 and the shortest one tried has {length}; lower it, or shorten the prompts"
            ),
            Some(length) => input_error!(
                "the rows from {first_row} on have {length} tokens or more, and {bound} is {context}; shorten them"
            ),
            None if generates => {
                input_error!("the prompts from {first_row} on have no tokens; check `data.prompt_column`")
            }
            None => input_error!(
                "the rows from {first_row} on have nothing to learn; each needs text, or a message from the assistant"
            ),
        })
    }

    /// The rows of an agent. Its costliest sequence has one token of prompt, and fills the rest of the `context`.
    fn of_tasks(dataset: Arc<Dataset>, context: usize, max_positions: usize) -> Result<Self> {
        let first_rows = dataset.iter().take(prompt_sample::ROWS);
        let sample = first_rows.map(|row| row.map(EncodedPrompt::of_task)).collect::<Result<_>>()?;
        Ok(Self {
            dataset,
            max_new_tokens: context - 1,
            sample,
            suspect_rows: Vec::new(),
            limit: Some(1),
            longest_seen: 1,
            max_positions,
        })
    }

    /// The longest prompt, once that is settled.
    pub fn limit(&self) -> Option<usize> {
        self.limit
    }

    /// Whether its rows are prompts for the policy to complete.
    pub fn generates(&self) -> bool {
        self.dataset.schema().is_generated()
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
