//! Finds the earlier call that a request goes on from, so that its prompt starts with the ids that were sampled.
//!
//! An agent sends replies back as text, and tokenising that again often gives other ids. Each call would then be a
//! sequence of its own, which repeats the whole conversation.

use std::cmp::Reverse;

use anyhow::Result;
use serde_json::{Map, Value};
use tidepool_image::{Image, PlacedImages};
use tidepool_rollout::FinishReason;
use tidepool_tokenizer::Tokenizer;

use super::call::Call;
use super::calls::EpisodeCalls;
use crate::service::PromptSource;

impl EpisodeCalls {
    /// The ids of `messages` and the places of their `images`, if they are an earlier call's, then its reply, then more.
    /// `tokenizer` has `variables`.
    pub(crate) fn continue_chat(
        &self,
        messages: &[Value],
        images: &[Image],
        variables: &Map<String, Value>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<(Vec<u32>, PlacedImages)>> {
        for call in self.longest_first() {
            let PromptSource::Chat { messages: earlier, variables: earlier_variables } = &call.prompt.source else {
                continue;
            };
            let Some([reply, later @ ..]) = messages.strip_prefix(earlier.as_slice()) else { continue };
            if earlier_variables != variables || !tokenizer.repeats_reply(reply, &call.text(tokenizer)?) {
                continue;
            }
            let has_stopped = call.completion.finish_reason == FinishReason::Stop;
            let stopped_at = call.completion.ids.last().copied().filter(|_| has_stopped);
            if let Some(added) = tokenizer.encode_after_reply(earlier, stopped_at, later)? {
                let mut placed = call.prompt.images.clone();
                let (added, new_images) = tokenizer.place_images(added, &images[placed.iter().len()..])?;
                new_images.check()?;
                placed.append(call.prompt.ids.len() + call.completion.ids.len(), new_images);
                return Ok(Some((call.followed_by(&added), placed)));
            }
        }
        Ok(None)
    }

    /// The ids of `text`, if it starts with an earlier call's text and its completion.
    pub(crate) fn continue_text(&self, text: &str, tokenizer: &Tokenizer) -> Result<Option<Vec<u32>>> {
        for call in self.longest_first() {
            let PromptSource::Text(earlier) = &call.prompt.source else { continue };
            let Some(after_prompt) = text.strip_prefix(earlier) else { continue };
            let Some(later) = after_prompt.strip_prefix(&tokenizer.spell(&call.completion.ids)) else { continue };
            let added = tokenizer.encode_rendered(later)?;
            // Some tokenizers put a space before any text.
            if tokenizer.spell(&added) == later {
                return Ok(Some(call.followed_by(&added)));
            }
        }
        Ok(None)
    }

    /// The answered calls, of which a later turn of a conversation comes before an earlier one.
    fn longest_first(&self) -> Vec<std::sync::Arc<Call>> {
        let mut calls = self.answered();
        calls.sort_by_key(|call| Reverse(call.prompt.ids.len()));
        calls
    }
}

impl Call {
    fn followed_by(&self, added: &[u32]) -> Vec<u32> {
        [&self.prompt.ids, &self.completion.ids, added].concat()
    }
}
