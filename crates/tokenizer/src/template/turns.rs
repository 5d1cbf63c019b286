//! Renders a conversation that is to be learned, and finds the assistant's turns in the text.

use std::ops::Range;

use anyhow::Result;
use tidepool_config::input_error;

use super::verify::find_words;
use super::{ChatTemplate, Ending, marker};
use crate::conversation::{Message, Role, reasoning};

/// What the model would have generated for one message, as bytes of the rendering.
#[derive(Debug)]
pub(crate) struct LearnedTurn {
    /// From the end of the generation prompt to the end of what closes the turn.
    pub bytes: Range<usize>,
    /// Where the message's own words end. An end-of-turn token before this is only quoted by the message.
    pub words_end: usize,
    /// Whether the turn is closed otherwise than a last turn is. That closing then follows `bytes`.
    pub closing_follows: bool,
}

/// A place in a rendering.
struct Boundary {
    offset: usize,
    /// Whether all that should come before it is there.
    is_exact: bool,
}

impl ChatTemplate {
    /// The text of `messages`, and the turns of those that are learned.
    ///
    /// The turns since the user's last message keep their reasoning, even if the template would strip it. Earlier
    /// turns are as the template writes them, since that is how the model will read them.
    pub fn render_transcript(&self, mut messages: Vec<Message>) -> Result<(String, Vec<LearnedTurn>)> {
        self.adapt_reasoning(&mut messages);
        let first_current = messages.iter().rposition(|message| message.role == Role::User).map_or(0, |last| last + 1);
        for index in 0..messages.len() {
            let message = &messages[index];
            // A template would respace the tags of a prefill, and the model has to read them as the prompt gives them.
            let has_tagged_prefill = message.prefill_bytes > 0 && message.has_reasoning_tag();
            let must_keep_reasoning = message.is_learned && index >= first_current;
            let would_double_tag = self.dialect().doubles_opening_tag && message.has_reasoning_tag();
            let must_keep_tags = has_tagged_prefill || (must_keep_reasoning && would_double_tag);
            if must_keep_tags || (must_keep_reasoning && self.lost_reasoning(&messages, index)?.is_some()) {
                self.protect_reasoning(&mut messages[index]);
                if let Some(lost) = self.lost_reasoning(&messages, index)? {
                    return Err(self.loses(lost, &messages, index));
                }
            }
        }
        let text = self.render(&messages, Ending::Closed)?;
        self.verify(&messages, Ending::Closed, &text)?;
        let learned = (0..messages.len()).filter(|&index| messages[index].is_learned);
        let turns = learned.map(|index| self.find_turn(&text, &messages, index)).collect::<Result<_>>()?;
        Ok((text, turns))
    }

    /// The reasoning of the message at `index` that the template leaves out, if any.
    fn lost_reasoning<'a>(&self, messages: &'a [Message], index: usize) -> Result<Option<&'a str>> {
        let all_reasoning = Vec::from_iter(messages[index].all_reasoning());
        if all_reasoning.is_empty() {
            return Ok(None);
        }
        // The words of the reasoning may be in the answer too, so only a marker shows that the reasoning itself is
        // written.
        let mark = marker("thought", 0);
        let mut marked = messages.to_vec();
        marked[index].extend_reasoning(&mark);
        let text = self.render(&marked, Ending::Closed)?;
        let Some((before_mark, _)) = text.rsplit_once(&mark) else { return Ok(Some(all_reasoning[0])) };
        Ok(all_reasoning.into_iter().find_map(|reasoning| find_words(before_mark, reasoning).err()))
    }

    /// Makes the template write `message` as it is, going on from any `<think>` that ends the generation prompt.
    fn protect_reasoning(&self, message: &mut Message) {
        message.move_reasoning_to_content();
        message.is_verbatim = true;
        if let Some(opening) = self.reasoning_opening() {
            let content = message.content.trim_start();
            let after_tag = content.strip_prefix(reasoning::OPEN).unwrap_or(content).trim_start();
            let reopened = opening + after_tag;
            if message.prefill_bytes > 0 {
                message.prefill_bytes = (message.prefill_bytes + reopened.len()).saturating_sub(message.content.len());
            }
            message.content = reopened;
        }
    }

    fn find_turn(&self, text: &str, messages: &[Message], index: usize) -> Result<LearnedTurn> {
        // A conversation that the assistant opens has no generation prompt, so its first turn starts with its content.
        let start = match index {
            0 => self.find_in_content(text, messages, 0, 0)?,
            _ => self.find_end_of(text, messages, index, Ending::GenerationPrompt)?.offset,
        };
        let end = self.find_end_of(text, messages, index + 1, Ending::Closed)?;
        let mut bytes = start..end.offset.max(start);

        let message = &messages[index];
        let turn_text = &text[bytes.clone()];
        let mut words_length = 0;
        for required in self.required_texts(message) {
            // The generation prompt may hold the tag that opens reasoning.
            let required = required.trim_start().trim_start_matches(reasoning::OPEN);
            let length = find_words(turn_text, required).map_err(|lost| self.loses(lost, messages, index))?;
            words_length = words_length.max(length);
        }
        let values = message.calls.iter().flat_map(|call| call.arguments.values()).filter_map(|value| value.as_str());
        for optional in message.all_reasoning().chain(values) {
            words_length = words_length.max(find_words(turn_text, optional).unwrap_or(0));
        }
        if message.prefill_bytes > 0 {
            bytes.start =
                self.find_in_content(text, messages, index, message.prefill_bytes)?.clamp(bytes.start, bytes.end);
        }
        Ok(LearnedTurn { bytes, words_end: start + words_length, closing_follows: !end.is_exact })
    }

    /// Where the rendering of the first `count` messages ends within `text`, which renders them all.
    fn find_end_of(&self, text: &str, messages: &[Message], count: usize, ending: Ending) -> Result<Boundary> {
        if count == messages.len() {
            return Ok(Boundary { offset: text.len(), is_exact: true });
        }
        let head = self.render(&messages[..count], ending)?;
        if text.starts_with(&head) {
            return Ok(Boundary { offset: head.len(), is_exact: true });
        }

        // The template writes these messages otherwise once more follow, as when it drops their reasoning. So the two
        // renderings are lined up at the last word of those messages, and compared from there on.
        let mark = marker("last", 0);
        let mut marked = messages.to_vec();
        let last = &mut marked[count - 1];
        *last.calls.last_mut().map_or(&mut last.content, |call| &mut call.name) += &mark;
        let marked_head = self.render(&marked[..count], ending)?;
        let marked_text = self.render(&marked, Ending::Closed)?;

        let head_parts = Vec::from_iter(marked_head.split(&mark));
        let expected = head_parts[head_parts.len() - 1];
        let rest = String::from_iter(marked_text.split(&mark).skip(head_parts.len() - 1));
        if head_parts.len() == 1 || !marked_text.contains(&mark) || !text.ends_with(&rest) {
            return Err(input_error!(
                "the chat template in {} rewrites message {count} once more follow, so the assistant's tokens cannot be \
                 found; give one row for each of the assistant's messages, or set data.chat_template",
                self.origin()
            ));
        }
        let shared = shared_length(&rest, expected);
        Ok(Boundary { offset: text.len() - rest.len() + shared, is_exact: shared == expected.len() })
    }

    /// Where the byte at `offset` in the content of the message at `index` is within `text`.
    fn find_in_content(&self, text: &str, messages: &[Message], index: usize, offset: usize) -> Result<usize> {
        let mark = marker("byte", 0);
        let mut marked = messages.to_vec();
        let content = &mut marked[index].content;
        content.insert_str(content.floor_char_boundary(offset), &mark);
        let marked_text = self.render(&marked, Ending::Closed)?;
        let before = marked_text.split_once(&mark).map_or(marked_text.as_str(), |(before, _)| before);
        Ok(if text.starts_with(before) { before.len() } else { shared_length(text, before) })
    }
}

/// How many bytes of `expected` begin `text`.
/// A tag that matches only in part, as `<think>` does `<tool_call>`, does not count.
pub(super) fn shared_length(text: &str, expected: &str) -> usize {
    let differs_at = text.char_indices().zip(expected.chars()).find(|((_, left), right)| left != right);
    let Some(((length, _), _)) = differs_at else { return text.len().min(expected.len()) };
    let shared = &text[..length];
    shared.rfind('<').filter(|&open| !shared[open..].contains(['>', ' ', '\n'])).unwrap_or(length)
}
