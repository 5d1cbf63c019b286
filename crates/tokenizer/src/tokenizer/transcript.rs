//! Turns a prompt with a given response into ids, and finds the tokens that are to be learned.

use anyhow::Result;
use tidepool_config::{Schema, input_error};
use tidepool_image::PlacedImages;

use super::Tokenizer;
use super::markup::{is_markup_token, is_written_out};
use super::prompt::{PromptForm, cannot_encode};
use crate::Prompt;
use crate::conversation::{Message, Role};
use crate::template::{ChatTemplate, Ending, LearnedTurn};

/// The tokens of a prompt with its given response.
#[derive(Debug, Clone, PartialEq)]
pub struct Transcript {
    /// The ids of the prompt and the response.
    pub ids: Vec<u32>,
    /// For each id, whether it carries loss. The last always does, and the first never.
    pub mask: Vec<bool>,
    /// The images among the ids, once they have been [placed](Tokenizer::place_images_in).
    pub images: PlacedImages,
}

impl Transcript {
    /// A transcript with no image.
    pub fn new(ids: Vec<u32>, mask: Vec<bool>) -> Self {
        Self { ids, mask, images: PlacedImages::default() }
    }

    /// Keeps at most `most_tokens` from the start. It gives false if nothing is left to learn.
    pub fn truncate(&mut self, most_tokens: usize) -> bool {
        self.mask.truncate(most_tokens);
        trim_to_last_target(self)
    }

    /// A transcript of plain text, in which every token but the first is learned.
    fn of_text(ids: &[u32]) -> Self {
        Self::new(ids.into(), (0..ids.len()).map(|at| at > 0).collect())
    }
}

impl Tokenizer {
    /// The sequences that a row of given responses trains on. Plain text is cut into pieces of at most `most_tokens`.
    ///
    /// There is none if the row has nothing to learn.
    pub fn encode_transcripts(
        &self,
        prompt: &Prompt,
        responses: &[Prompt],
        schema: Schema,
        most_tokens: usize,
    ) -> Result<Vec<Transcript>> {
        let whole = match (prompt, responses) {
            (Prompt::Text(text), []) if text.is_empty() => return Ok(Vec::new()),
            (Prompt::Text(text), []) => self.encode_plain_exchange(text, "")?.ids,
            (prompt, responses) => {
                let responses = if responses.is_empty() { vec![None] } else { responses.iter().map(Some).collect() };
                let transcripts = responses.into_iter().map(|response| self.encode_exchange(prompt, response, schema));
                let mut transcripts = transcripts.collect::<Result<Vec<_>>>()?;
                if schema != Schema::Text {
                    let all_teach = transcripts.iter_mut().all(trim_to_last_target);
                    return Ok(if all_teach { transcripts } else { Vec::new() });
                }
                transcripts.remove(0).ids
            }
        };
        // Each piece starts with the last token of the one before, so that every token is learned once.
        let length = most_tokens.max(2);
        let starts = 0..whole.len().saturating_sub(1);
        Ok(starts
            .step_by(length - 1)
            .map(|start| Transcript::of_text(&whole[start..whole.len().min(start.saturating_add(length))]))
            .collect())
    }

    /// The ids of `prompt` and its `response`, as a classifier reads them.
    pub fn encode_scored(&self, prompt: &Prompt, response: &str) -> Result<Vec<u32>> {
        if self.template.is_none() && matches!(prompt, Prompt::Messages(_)) {
            return Err(input_error!(
                "the prompt is a list of messages, but the reward model has no chat template; write prompts as strings"
            ));
        }
        match self.form_of(prompt)? {
            PromptForm::Plain(text) => self.encode_plain(&format!("{text}{response}")),
            PromptForm::Templated(text) => Ok(self.encode_templated_exchange(&text, response)?.ids),
            PromptForm::Chat(template, mut messages) => {
                append_reply(&mut messages, vec![Message::new(Role::Assistant, response)]);
                self.encode_rendered(&template.render_verified(messages, Ending::Closed)?)
            }
        }
    }

    /// The transcript of `prompt` and `response`. With no `response`, the prompt is a whole conversation.
    fn encode_exchange(&self, prompt: &Prompt, response: Option<&Prompt>, schema: Schema) -> Result<Transcript> {
        let reply = response.map(|response| Message::read_all(&response.as_messages("assistant"))).transpose()?;
        let (template, mut messages) = match (self.form_of(prompt)?, response) {
            (PromptForm::Chat(template, messages), _) => (template, messages),
            (PromptForm::Plain(prompt), Some(Prompt::Text(response))) => {
                return self.encode_plain_exchange(&prompt, response);
            }
            (PromptForm::Templated(prompt), Some(Prompt::Text(response))) => {
                return self.encode_templated_exchange(&prompt, response);
            }
            (PromptForm::Templated(prompt), _) => return self.encode_templated_exchange(&prompt, &sole_text(reply)?),
            (PromptForm::Plain(prompt), Some(_)) if is_written_out(&prompt) => {
                return self.encode_plain_exchange(&prompt, &sole_text(reply)?);
            }
            (PromptForm::Plain(_), _) => (self.require_template()?, Message::read_all(&prompt.as_messages("user"))?),
        };
        if let Some(mut reply) = reply {
            // Many sets repeat the prompt at the start of each response.
            if reply.len() >= messages.len()
                && reply.iter().zip(&messages).all(|(said, asked)| said.says_the_same(asked))
            {
                reply.drain(..messages.len());
            }
            for message in &mut messages {
                message.is_learned = false;
            }
            append_reply(&mut messages, reply);
        }
        // What follows the last learned turn teaches nothing, but it would make a template drop that turn's reasoning.
        if let Some(last) = messages.iter().rposition(|message| message.is_learned)
            && messages[last].all_reasoning().next().is_some()
            && schema != Schema::Text
        {
            messages.truncate(last + 1);
        }
        self.encode_conversation(template, messages)
    }

    /// Learns `response` and the end of the text.
    fn encode_plain_exchange(&self, prompt: &str, response: &str) -> Result<Transcript> {
        let mut transcript = self.encode_continuation(prompt, response, true)?;
        if self.doubles_bos(&transcript.ids) {
            transcript.ids.remove(0);
            transcript.mask.remove(0);
        }
        Ok(self.closed(transcript, self.end_of_text_id))
    }

    /// Learns `response` and the end of the turn.
    fn encode_templated_exchange(&self, prompt: &str, response: &str) -> Result<Transcript> {
        let transcript = self.encode_continuation(prompt, response, false)?;
        Ok(self.closed(transcript, self.markup.end_of_turn_id.or(self.end_of_text_id)))
    }

    fn encode_continuation(&self, prompt: &str, response: &str, with_special_tokens: bool) -> Result<Transcript> {
        let encoding = self.encode_with_offsets(&format!("{prompt}{response}"), with_special_tokens)?;
        let mask = encoding.get_offsets().iter().map(|&(_, end)| end > prompt.len()).collect();
        Ok(Transcript::new(encoding.get_ids().to_vec(), mask))
    }

    /// Makes `transcript` learn to stop: at the token that its text ends with, or else at `end_id`.
    fn closed(&self, mut transcript: Transcript, end_id: Option<u32>) -> Transcript {
        let last_word =
            transcript.ids.iter().rposition(|&id| self.ends_turn(id) || !self.spell(&[id]).trim().is_empty());
        match (last_word.filter(|&at| self.ends_turn(transcript.ids[at])), end_id) {
            (Some(at), _) => {
                transcript.mask[at..].fill(false);
                transcript.mask[at] = true;
            }
            (None, Some(end_id)) => {
                transcript.ids.push(end_id);
                transcript.mask.push(true);
            }
            (None, None) => {}
        }
        transcript
    }

    /// Learns what the policy would have generated for each message that is learned.
    fn encode_conversation(&self, template: &ChatTemplate, messages: Vec<Message>) -> Result<Transcript> {
        let last_if_learned = messages.last().filter(|last| last.is_learned);
        let last_end_id = last_if_learned.and_then(|last| {
            if last.calls.is_empty() { self.markup.end_of_turn_id } else { self.markup.end_of_calls_id }
        });
        let (text, turns) = template.render_transcript(messages)?;
        let encoding = self.encode_with_offsets(&text, false)?;
        let mut transcript = Transcript::new(encoding.get_ids().to_vec(), vec![false; encoding.len()]);
        for turn in &turns {
            self.learn_turn(&mut transcript, encoding.get_offsets(), turn);
        }
        if last_end_id.is_some() && self.markup.leaves_last_turn_open {
            transcript = self.closed(transcript, last_end_id);
        }
        Ok(transcript)
    }

    /// Marks the tokens of `turn`, up to the one at which generation would stop.
    fn learn_turn(
        &self,
        Transcript { ids, mask, .. }: &mut Transcript,
        offsets: &[(usize, usize)],
        turn: &LearnedTurn,
    ) {
        let tokens = offsets.iter().enumerate().skip_while(|(_, (_, end))| *end <= turn.bytes.start);
        for (at, &(start, end)) in tokens {
            if start >= turn.bytes.end {
                mask[at] |=
                    self.ends_turn(ids[at]) || (turn.closing_follows && is_markup_token(&self.backend, ids[at]));
                return;
            }
            mask[at] = true;
            if self.ends_turn(ids[at]) && end >= turn.words_end {
                return;
            }
        }
    }

    fn ends_turn(&self, id: u32) -> bool {
        self.end_of_sequence_ids.contains(&id)
    }

    fn encode_with_offsets(&self, text: &str, with_special_tokens: bool) -> Result<tokenizers::Encoding> {
        self.backend.encode(text, with_special_tokens).map_err(|error| cannot_encode(text, &error))
    }
}

/// Adds `reply` to a prompt. If the prompt ends in the assistant's words, the reply continues them.
fn append_reply(prompt: &mut Vec<Message>, mut reply: Vec<Message>) {
    if let Some(first) = reply.first_mut().filter(|first| first.role == Role::Assistant)
        && let Some(mut start) = prompt.pop_if(|last| last.can_be_continued())
    {
        start.move_reasoning_to_content();
        first.move_reasoning_to_content();
        first.content.insert_str(0, &start.content);
        first.prefill_bytes = start.content.len();
    }
    prompt.extend(reply);
}

/// The text of a reply that is to follow templated text, which no template can then help to write.
fn sole_text(reply: Option<Vec<Message>>) -> Result<String> {
    match reply.as_deref() {
        Some([message]) if message.can_be_continued() => {
            let mut message = message.clone();
            message.move_reasoning_to_content();
            Ok(message.content)
        }
        _ => Err(input_error!(
            "the prompt is templated already, so its response must be one text; write both as messages"
        )),
    }
}

/// Cuts off what follows the last token that carries loss. It gives false if no token does.
fn trim_to_last_target(Transcript { ids, mask, images }: &mut Transcript) -> bool {
    mask.iter_mut().take(1).for_each(|first| *first = false);
    let length = mask.iter().rposition(|&is_learned| is_learned).map_or(0, |last| last + 1);
    ids.truncate(length);
    mask.truncate(length);
    *images = images.within(length);
    length > 0
}
