//! Turns ids back into text.

use anyhow::{Result, anyhow};

use super::{Tokenizer, Transcript};
use crate::conversation::channels::{self, ReplyText};
use crate::conversation::{reasoning, tool_calls};

impl Tokenizer {
    /// The text of `ids`, without special tokens but for the tags of tool calls and of reasoning.
    /// Ids outside the vocabulary are left out too.
    ///
    /// A reply on harmony's channels reads as any other: its reasoning comes first, in `<think>` tags.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        if self.writes_channels() { self.decode_channels(ids) } else { self.decode_words(ids) }
    }

    fn decode_channels(&self, ids: &[u32]) -> Result<String> {
        let added = self.backend.get_added_vocabulary().get_added_tokens_decoder();
        let tag_of = |id: &u32| added.get(id).map(|token| &*token.content).filter(|text| channels::TAGS.contains(text));
        let mut reply = ReplyText::default();
        for run in ids.chunk_by(|left, right| tag_of(left).is_none() && tag_of(right).is_none()) {
            match tag_of(&run[0]) {
                Some(tag) => reply.push_tag(tag),
                None => reply.push_text(&self.decode_words(run)?),
            }
        }
        Ok(reply.finish())
    }

    fn decode_words(&self, ids: &[u32]) -> Result<String> {
        let added = self.backend.get_added_vocabulary().get_added_tokens_decoder();
        let is_tag =
            |text: &str| tool_calls::TAGS.contains(&text) || [reasoning::OPEN, reasoning::CLOSE].contains(&text);
        let is_hidden = |id: &u32| added.get(id).is_some_and(|token| token.special && !is_tag(&token.content));
        let shown = Vec::from_iter(ids.iter().copied().filter(|id| !is_hidden(id)));
        self.backend.decode(&shown, false).map_err(|error| anyhow!("cannot decode a completion: {error}"))
    }

    /// The text of `ids` in the middle of a sequence, with any special tokens.
    pub fn spell(&self, ids: &[u32]) -> String {
        let lead_in = self.backend.decode(self.lead_in(), false).unwrap_or_default();
        let text = self.backend.decode(&[self.lead_in(), ids].concat(), false).unwrap_or_default();
        text.strip_prefix(&lead_in).unwrap_or(&text).into()
    }

    /// The text of `transcript`, with each run of learned tokens between `⟦` and `⟧`.
    pub fn mark_learned(&self, Transcript { ids, mask, .. }: &Transcript) -> String {
        let mut text = String::new();
        let mut start = 0;
        for run in mask.chunk_by(PartialEq::eq) {
            let spelt = self.spell(&ids[start..start + run.len()]);
            text += &if run[0] { format!("⟦{spelt}⟧") } else { spelt };
            start += run.len();
        }
        text
    }

    /// The ids of an ordinary word, to be decoded before ids that continue a text.
    ///
    /// SentencePiece decoders drop the space before the first word, so a continuation must not come first.
    pub fn lead_in(&self) -> &[u32] {
        &self.lead_in
    }

    /// Whether the last of `ids` completes any of `strings`, provided that no earlier one did.
    pub fn ends_with_any(&self, ids: &[u32], strings: &[String]) -> bool {
        // Every token has at least one byte, so no string reaches further back.
        let longest = strings.iter().map(String::len).max().unwrap_or(0);
        let tail = self.spell(&ids[ids.len().saturating_sub(longest)..]);
        strings.iter().any(|string| tail.contains(string))
    }
}
