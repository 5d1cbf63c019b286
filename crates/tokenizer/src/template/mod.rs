//! Chat templates: from typed messages to text that is known to hold them. This module never sees a token.
//!
//! A template is a program that drops whatever it does not expect. So its [`Dialect`] is learned by rendering probes,
//! and every rendering is compared with the messages that it came from.

mod dialect;
mod load;
mod plain_tools;
mod probe;
mod turns;
mod verify;

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tidepool_config::input_error;

use self::dialect::Dialect;
pub(crate) use self::dialect::{PROBE_ANSWER, PROBE_QUESTION, PROBE_REASONING};
pub use self::load::current_date;
pub(crate) use self::turns::LearnedTurn;
use crate::conversation::tool_calls::{DEEPSEEK_CLOSE, ToolCallFormat};
use crate::conversation::{Call, Message, Role, reasoning};
use crate::jinja::{self, Template};

/// A model's chat template, with everything but the messages bound.
#[derive(Clone)]
pub(crate) struct ChatTemplate {
    source: CompiledTemplate,
    /// The template named `tool_use`, which takes over once there are tools.
    source_for_tools: Option<CompiledTemplate>,
    variables: Map<String, Value>,
}

/// One compiled template.
#[derive(Clone)]
struct CompiledTemplate {
    jinja: Arc<Template>,
    /// Where it came from, for messages.
    origin: Arc<str>,
    dialect: Arc<Dialect>,
}

/// Marks the error of a chat template that went over a limit. It would take as long to fail on every other row.
#[derive(Debug)]
pub struct TemplateOverLimit {
    origin: Arc<str>,
}

impl fmt::Display for TemplateOverLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the chat template in {} was stopped", self.origin)
    }
}

/// What follows the last message.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// Nothing follows the last message.
    Closed,
    /// The opening of the assistant's turn.
    GenerationPrompt,
}

impl ChatTemplate {
    /// A copy of this template that also has `variables`.
    pub fn with(&self, variables: &Map<String, Value>) -> Self {
        let mut template = self.clone();
        template.variables.extend(variables.clone());
        if !template.variables["tools"].is_null()
            && let Some(source) = template.source_for_tools.take()
        {
            template.source = source;
        }
        template
    }

    /// The schemas of the tools that its prompts describe.
    pub fn tools(&self) -> &[Value] {
        self.variables["tools"].as_array().map_or(&[], Vec::as_slice)
    }

    pub fn origin(&self) -> &str {
        &self.source.origin
    }

    pub fn dialect(&self) -> &Dialect {
        &self.source.dialect
    }

    pub fn prints_date(&self) -> bool {
        [&self.source].into_iter().chain(&self.source_for_tools).any(|source| source.dialect.prints_date)
    }

    /// The text from which the model goes on: a new turn, or the rest of a last message that is the assistant's.
    pub fn render_prompt(&self, mut messages: Vec<Message>) -> Result<String> {
        for message in &mut messages {
            message.is_learned = false;
        }
        let Some(mut start_of_reply) = messages.pop_if(|last| last.can_be_continued()) else {
            return self.render_verified(messages, Ending::GenerationPrompt);
        };
        start_of_reply.move_reasoning_to_content();
        if start_of_reply.content.is_empty() {
            return self.render_verified(messages, Ending::GenerationPrompt);
        }
        self.adapt_reasoning(&mut messages);
        self.render_continued(messages, start_of_reply)
    }

    /// The text that closes a reply to `prompt`, gives `messages`, and opens the next reply.
    ///
    /// The prompt is rendered too, because a switch in it, such as `/no_think`, may decide how a reply opens.
    pub fn render_after_reply(&self, mut prompt: Vec<Message>, messages: Vec<Message>) -> Result<String> {
        // The reply goes on from any words of the assistant's that end the prompt.
        prompt.pop_if(|last| last.can_be_continued());
        // A prompt may leave the question to the environment, but templates need one.
        prompt.pop_if(|last| last.role == Role::User && last.content.trim().is_empty());
        if prompt.last().is_none_or(|last| !matches!(last.role, Role::User | Role::Tool)) {
            prompt.push(Message::new(Role::User, PROBE_QUESTION));
        }
        // A marker stands for the reply, so whatever the template does to earlier turns does not matter.
        let reply_marker = marker("reply", 0);
        let first_result = messages.iter().find(|message| message.role == Role::Tool);
        // gpt-oss's template and DeepSeek's write a result properly only after a call. The marker is then the key of
        // that call's argument, and the model's own text goes on as far as `last_sampled`.
        let (reply, last_sampled) = match (first_result, &self.dialect().tool_call_format) {
            (Some(result), Ok(ToolCallFormat::Harmony)) => (call_answered_by(result, &reply_marker), "}"),
            (Some(result), Ok(ToolCallFormat::DeepSeekFenced | ToolCallFormat::DeepSeekPlain)) => {
                (call_answered_by(result, &reply_marker), DEEPSEEK_CLOSE)
            }
            _ => (Message::new(Role::Assistant, &reply_marker), ""),
        };
        let text = self.render_verified([prompt, vec![reply], messages].concat(), Ending::GenerationPrompt)?;
        let after_marker = text.split_once(&reply_marker).map_or("", |(_, after)| after);
        Ok(after_marker.split_once(last_sampled).map_or("", |(_, after)| after).into())
    }

    /// The text of `messages`, or an error if it lacks any of them.
    pub fn render_verified(&self, mut messages: Vec<Message>, ending: Ending) -> Result<String> {
        self.adapt_reasoning(&mut messages);
        let text = self.render(&messages, ending)?;
        self.verify(&messages, ending, &text)?;
        Ok(text)
    }

    /// The text up to the last character of `start_of_reply`, as with `continue_final_message` in transformers.
    fn render_continued(&self, mut messages: Vec<Message>, mut start_of_reply: Message) -> Result<String> {
        // The space shows whether the template trims a message.
        let end_marker = marker("end", 0);
        let spaced_marker = format!("{end_marker} ");
        start_of_reply.is_verbatim = start_of_reply.has_reasoning_tag();
        start_of_reply.content += &spaced_marker;
        messages.push(start_of_reply);

        let text = self.render(&messages, Ending::Closed)?;
        self.verify(&messages, Ending::Closed, &text)?;
        let before = text.rsplit_once(&end_marker).map_or(text.as_str(), |(before, _)| before);
        Ok(if text.contains(&spaced_marker) { before } else { before.trim_end() }.into())
    }

    /// Puts each message's reasoning where this template looks for it.
    fn adapt_reasoning(&self, messages: &mut [Message]) {
        let dialect = self.dialect();
        // A prefill stays as the prompt gives it.
        for message in messages.iter_mut().filter(|message| message.prefill_bytes == 0) {
            if dialect.needs_reasoning_field {
                message.move_reasoning_to_field();
            } else if !dialect.writes_reasoning_field && message.is_learned {
                message.move_reasoning_to_content();
            }
            // gpt-oss's template takes words beside a call for reasoning, and refuses a call that has both.
            if dialect.writes_channels && !message.calls.is_empty() {
                message.make_content_reasoning();
            }
            if dialect.needs_opening_tag && message.reasoning.is_none() && message.has_unopened_reasoning() {
                message.content.insert_str(0, &self.reasoning_opening().unwrap_or_default());
            }
        }
    }

    /// Whatever the template makes of `messages`, unchecked.
    pub fn render(&self, messages: &[Message], ending: Ending) -> Result<String> {
        let mut given = messages.to_vec();
        let mut held_back = Vec::new();
        for (index, message) in given.iter_mut().enumerate().filter(|(_, message)| message.is_verbatim) {
            let stand_in = marker("verbatim", index);
            held_back.push((stand_in.clone(), std::mem::replace(&mut message.content, stand_in)));
        }
        if !self.dialect().describes_tools && !self.tools().is_empty() {
            given = match self.dialect().own_call_format {
                Some(format) => plain_tools::describe(self.tools(), format, given),
                None => plain_tools::spell_out(self.tools(), given),
            };
        }

        let mut variables = self.variables.clone();
        variables.insert("messages".into(), given.iter().map(|message| self.dialect().to_json(message)).collect());
        if self.dialect().writes_channels && !self.tools().is_empty() {
            variables.insert("tools".into(), self.tools().iter().map(with_description).collect());
        }
        if ending == Ending::Closed {
            variables.insert("add_generation_prompt".into(), json!(false));
        }
        let mut text = self.source.jinja.render(&variables).map_err(|error| self.failure(&error))?;

        for (stand_in, content) in held_back {
            if let Some((before, after)) = text.split_once(&stand_in) {
                text = [without_empty_reasoning(before), &content, after].concat();
            }
        }
        Ok(text)
    }

    fn failure(&self, error: &minijinja::Error) -> anyhow::Error {
        let origin = self.source.origin.clone();
        let cause = jinja::describe(error);
        if jinja::is_over_limit(error) {
            return input_error!("{cause}; correct it, or set data.chat_template")
                .context(TemplateOverLimit { origin });
        }
        input_error!("the chat template in {origin} failed: {cause}; change the prompt, or set data.chat_template")
    }

    /// What the generation prompt adds after a user's last word.
    pub fn turn_opening(&self) -> Option<String> {
        let text = self.render(&[Message::new(Role::User, PROBE_QUESTION)], Ending::GenerationPrompt).ok()?;
        Some(text.rsplit_once(PROBE_QUESTION)?.1.into())
    }

    /// The `<think>` tag and the white space after it, if the generation prompt ends with them.
    fn reasoning_opening(&self) -> Option<String> {
        let turn_opening = self.turn_opening()?;
        let (_, spacing) = turn_opening.rsplit_once(reasoning::OPEN)?;
        spacing.trim().is_empty().then(|| [reasoning::OPEN, spacing].concat())
    }
}

/// A word that no row holds, by which a place is found again in a rendering.
fn marker(purpose: &str, index: usize) -> String {
    format!("zq7{purpose}{index}x9qz").to_uppercase()
}

/// A turn that calls the tool which gave `result`, with `key` as its only argument.
fn call_answered_by(result: &Message, key: &str) -> Message {
    // The result of a malformed call names no tool.
    let name = result.other_fields.get("name").and_then(Value::as_str).filter(|name| !name.is_empty());
    let arguments = Map::from_iter([(key.into(), 0.into())]);
    let call = Call { name: name.unwrap_or("unknown").into(), arguments, other_fields: Map::new() };
    Message { calls: vec![call], ..Message::new(Role::Assistant, "") }
}

/// `tool` with an empty description if it has none, since gpt-oss's template fails without one.
fn with_description(tool: &Value) -> Value {
    let mut tool = tool.clone();
    if let Some(function) = tool.get_mut("function").filter(|function| function.is_object())
        && function["description"].is_null()
    {
        function["description"] = "".into();
    }
    tool
}

/// `text` less the empty `<think>` block that a template writes before an answer which it takes to have no reasoning.
fn without_empty_reasoning(text: &str) -> &str {
    let before_close = text.trim_end().strip_suffix(reasoning::CLOSE).unwrap_or(text);
    before_close.trim_end().strip_suffix(reasoning::OPEN).unwrap_or(before_close)
}
