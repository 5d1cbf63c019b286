//! Turns a prompt with a given response into ids, and finds the tokens that are to be learned.

use std::ops::Range;

use anyhow::Result;
use serde_json::{Value, json};
use tidepool_config::{Schema, input_error};

use super::chat_template::ChatTemplate;
use super::conversation::{PLACEHOLDER, exchange};
use super::{Tokenizer, cannot_encode, no_template};
use crate::{Example, Prompt};

/// A whole sequence.
#[derive(Debug, Clone, PartialEq)]
pub struct Transcript {
    /// Its ids.
    pub ids: Vec<u32>,
    /// True on those that carry loss: the last, and never the first.
    pub mask: Vec<bool>,
}

impl Transcript {
    /// Cuts off its end. False if nothing is left to learn.
    pub(crate) fn truncate(&mut self, most_tokens: usize) -> bool {
        self.mask.truncate(most_tokens);
        trim_to_last_target(self)
    }

    /// Every token but the first is learned.
    fn of_text(ids: &[u32]) -> Self {
        Self { ids: ids.into(), mask: (0..ids.len()).map(|at| at > 0).collect() }
    }
}

impl Tokenizer {
    /// The sequences that a row of given responses trains on. Plain text is cut into pieces of at most `most_tokens`.
    ///
    /// There is none if the row has nothing to learn.
    pub fn encode_transcripts(&self, example: &Example, schema: Schema, most_tokens: usize) -> Result<Vec<Transcript>> {
        let whole = match (&example.prompt, &example.responses[..]) {
            (Prompt::Text(text), []) if text.is_empty() => return Ok(Vec::new()),
            (Prompt::Text(text), []) => self.encode_text(text, "")?.ids,
            (prompt, responses) => {
                let responses = if responses.is_empty() { vec![None] } else { responses.iter().map(Some).collect() };
                let transcripts = responses.into_iter().map(|response| self.encode_exchange(prompt, response));
                let mut transcripts = transcripts.collect::<Result<Vec<_>>>()?;
                if schema != Schema::Text {
                    let all_teach = transcripts.iter_mut().all(trim_to_last_target);
                    return Ok(if all_teach { transcripts } else { Vec::new() });
                }
                transcripts.remove(0).ids
            }
        };
        // Each piece starts with the last token of the one before, so that every token is learned once.
        let (length, starts) = (most_tokens.max(2), 0..whole.len().saturating_sub(1));
        Ok(starts
            .step_by(length - 1)
            .map(|start| Transcript::of_text(&whole[start..whole.len().min(start.saturating_add(length))]))
            .collect())
    }

    /// The ids of `prompt` and its `response`, as a classifier reads them.
    pub fn encode_scored(&self, prompt: &Prompt, response: &str) -> Result<Vec<u32>> {
        match (&self.template, prompt) {
            (Some(template), _) => {
                let messages =
                    [prompt.as_messages("user"), vec![json!({"role": "assistant", "content": response})]].concat();
                self.encode_whole(&template.render_closed(&messages)?, false)
            }
            (None, Prompt::Text(text)) => self.encode_whole(&format!("{text}{response}"), true),
            (None, _) => Err(input_error!(
                "the prompt is a list of messages, but the reward model has no chat template; write prompts as strings"
            )),
        }
        .map(|encoding| encoding.get_ids().to_vec())
    }

    fn encode_exchange(&self, prompt: &Prompt, response: Option<&Prompt>) -> Result<Transcript> {
        if let (Prompt::Text(prompt), Some(Prompt::Text(response))) = (prompt, response)
            && !(self.text_is_chat && self.template.is_some())
        {
            return self.encode_text(prompt, response);
        }
        let (template, mut messages) = (self.template.as_ref().ok_or_else(no_template)?, prompt.as_messages("user"));
        let mut first_learned = 0;
        if let Some(mut response) = response.map(|response| response.as_messages("assistant")) {
            // Many sets repeat the prompt at the start of each response.
            if response.starts_with(&messages) {
                response.drain(..messages.len());
            }
            first_learned = messages.len();
            messages.extend(response);
        }
        self.encode_conversation(template, &messages, first_learned)
    }

    /// Learns `response` and the end of the text.
    fn encode_text(&self, prompt: &str, response: &str) -> Result<Transcript> {
        let encoding = self.encode_whole(&format!("{prompt}{response}"), true)?;
        let mut mask: Vec<_> = encoding.get_offsets().iter().map(|&(_, end)| end > prompt.len()).collect();
        let mut ids = encoding.get_ids().to_vec();
        if let Some(end) = self.end_of_text_id {
            ids.pop_if(|last| *last == end);
            ids.push(end);
            mask.truncate(ids.len() - 1);
            mask.push(true);
        }
        Ok(Transcript { ids, mask })
    }

    /// Learns what the policy would have generated for each of the assistant's messages from `first_learned` on.
    fn encode_conversation(
        &self,
        template: &ChatTemplate,
        messages: &[Value],
        first_learned: usize,
    ) -> Result<Transcript> {
        let text = template.render_closed(messages)?;
        let encoding = self.encode_whole(&text, false)?;
        let (ids, mut mask) = (encoding.get_ids().to_vec(), vec![false; encoding.len()]);
        for turn in (first_learned.max(1)..messages.len()).filter(|&turn| messages[turn]["role"] == "assistant") {
            let Range { start, end } = span_of(template, &text, messages, turn)?;
            let tokens = encoding.get_offsets().iter().enumerate().skip_while(|(_, (_, last))| *last <= start);
            for (at, _) in tokens.take_while(|(_, (first, _))| *first < end) {
                mask[at] = true;
                if self.end_of_sequence_ids.contains(&ids[at]) {
                    break;
                }
            }
        }
        Ok(Transcript { ids, mask })
    }

    fn encode_whole(&self, text: &str, with_special_tokens: bool) -> Result<tokenizers::Encoding> {
        self.backend.encode(text, with_special_tokens).map_err(|error| cannot_encode(text, &error))
    }
}

/// The bytes of `text`, which is all the `messages`, that follow the generation prompt of message `turn`.
fn span_of(template: &ChatTemplate, text: &str, messages: &[Value], turn: usize) -> Result<Range<usize>> {
    let shared = |other: &str| text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    if !text.starts_with(template.render_closed(&messages[..turn])?.trim_end()) {
        return Err(input_error!(
            "the chat template rewrites what comes before message {} once more follows, so its tokens cannot be found; \
             give one row for each of the assistant's messages, or set data.chat_template",
            turn + 1
        ));
    }
    let (start, through) = (shared(&template.render(&messages[..turn])?), template.render_closed(&messages[..=turn])?);
    if text.starts_with(&through) {
        return Ok(start..through.len());
    }
    // A template may write a message otherwise when it is the last. What closes a turn then bounds it.
    let probe = template.render_closed(&exchange())?;
    let closing =
        probe.split_once(PLACEHOLDER).map(|(_, closing)| closing).filter(|closing| !closing.trim().is_empty());
    let end = closing.and_then(|closing| Some(start + text.get(start..)?.find(closing)? + closing.len()));
    Ok(start..end.unwrap_or(through.len()))
}

/// False if nothing is left to learn.
fn trim_to_last_target(Transcript { ids, mask }: &mut Transcript) -> bool {
    mask.iter_mut().take(1).for_each(|first| *first = false);
    let length = mask.iter().rposition(|&is_learned| is_learned).map_or(0, |last| last + 1);
    ids.truncate(length);
    mask.truncate(length);
    length > 0
}
