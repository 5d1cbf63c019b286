//! Prepares completions for a reward model.

use std::sync::Arc;

use anyhow::{Context, Result};
use tidepool_api::algorithm::Sample;
use tidepool_api::data::{EncodedPrompt, Tokenizer};
use tidepool_api::device::StageContext;

use crate::pipeline::experience::{Completions, Prompts, Samples, Usage};
use crate::pipeline::score::RewardModelSamples;

/// How a reward model reads a completion.
#[derive(Clone)]
pub struct RewardModelInput {
    /// The reward model's own tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// How many tokens it embeds. An added token beyond those, which a completion may spell out, is left out.
    pub vocab_size: i64,
    /// The score is read at the last token that is not this one, as in transformers.
    pub pad_token_id: Option<u32>,
    /// A longer input loses its start.
    pub max_tokens: usize,
    /// The factor on the reward model's score.
    pub weight: f64,
}

impl RewardModelInput {
    pub(super) fn encode(
        &self,
        prompts: &Prompts,
        completions: &Completions,
        usage: Usage,
        policy: &Tokenizer,
        context: &mut StageContext<'_>,
    ) -> Result<()> {
        let mut samples = Vec::new();
        for (EncodedPrompt { example, .. }, group) in prompts.0.iter().zip(&completions.0) {
            for completion in group {
                let text = policy.decode(&completion.ids)?;
                let mut ids = self
                    .tokenizer
                    .encode_scored(example.prompt_for(&self.tokenizer), &text)
                    .with_context(|| example.origin.clone())?;
                ids.retain(|&id| i64::from(id) < self.vocab_size);
                ids.truncate(ids.iter().rposition(|&id| Some(id) != self.pad_token_id).unwrap_or(0) + 1);
                anyhow::ensure!(!ids.is_empty(), "{}: the reward model's tokenizer gives no token", example.origin);
                if usage == Usage::Training {
                    context.metrics().average(
                        "sample/reward_model_truncated_fraction",
                        (ids.len() > self.max_tokens).into(),
                        1.0,
                    );
                }
                samples.push(Sample::new(ids.split_off(ids.len().saturating_sub(self.max_tokens)), vec![0]));
            }
        }
        context.output(RewardModelSamples(Samples::new([samples])));
        Ok(())
    }
}
