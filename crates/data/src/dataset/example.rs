//! One row of a data set, whatever format it was read from.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::conversation::{Message, Role};

/// A prompt, with the rest of its row.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Example {
    /// What the model is asked. For a row of plain text or a whole conversation, all of it.
    pub prompt: Prompt,
    /// The right answers, any of which will do. A number is kept as it was written, less any `.0`.
    pub answers: Vec<String>,
    /// A demonstration's response, or the chosen and the rejected one.
    pub responses: Vec<Prompt>,
    /// The name of its source.
    pub source: Arc<str>,
    /// Where the row is, as `file:line`.
    pub origin: String,
    /// The row as JSON, which is parsed only for those who ask.
    pub(crate) row: Arc<str>,
    /// The answer as JSON.
    pub(crate) stored_answer: Box<str>,
    /// Whether the row's own prompt is a list of messages.
    pub(crate) is_conversation: bool,
    /// A string prompt with the row's system column before it, for a model that has no chat template.
    pub(crate) plain_prompt: Option<Prompt>,
    /// The config's system prompt, if any, for a prompt that an environment puts in place of the row's.
    pub(crate) system_prompt: Option<Arc<str>>,
    /// What the row adds to the chat template's variables.
    pub(crate) variables: Option<Arc<Map<String, Value>>>,
}

impl Example {
    /// An example that does not come from a data set. `origin` stands for it in messages.
    pub fn new(prompt: Prompt, answer: Option<String>, origin: impl Into<String>) -> Self {
        Self {
            is_conversation: matches!(prompt, Prompt::Messages(_)),
            prompt,
            stored_answer: Value::from(answer.clone()).to_string().into(),
            answers: answer.into_iter().collect(),
            responses: Vec::new(),
            source: "".into(),
            origin: origin.into(),
            row: "{}".into(),
            plain_prompt: None,
            system_prompt: None,
            variables: None,
        }
    }

    /// Every column of its row, as a JSON object.
    pub fn columns(&self) -> &RawValue {
        serde_json::from_str(&self.row).expect("it was parsed when it was read")
    }

    /// The prompt that `messages` make in place of the row's own. The config's system prompt applies to it too.
    pub fn prompt_from(&self, messages: &[Value]) -> Result<Prompt, String> {
        let mut prompt = Prompt::try_from(Value::from(messages))?;
        if let Some(text) = &self.system_prompt {
            prompt.add_system_message(text);
        }
        Ok(prompt)
    }

    pub(crate) fn stored_answer(&self) -> &RawValue {
        serde_json::from_str(&self.stored_answer).expect("it was parsed when it was read")
    }
}

/// What the model is asked. In JSON it is a string or a list of messages.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", untagged)]
#[non_exhaustive]
pub enum Prompt {
    /// One user message, or text to continue when no chat template applies.
    Text(String),
    /// A conversation. Each message has a `role`, a `content`, and any other fields that the chat template reads.
    Messages(Vec<Value>),
}

impl Prompt {
    /// The conversation, in which a string is one message from `role`.
    pub fn as_messages(&self, role: &str) -> Vec<Value> {
        match self {
            Self::Text(text) => vec![json!({"role": role, "content": text})],
            Self::Messages(messages) => messages.clone(),
        }
    }

    /// The text, or that of the last message that is not the start of the assistant's reply.
    pub fn text(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Messages(messages) => {
                messages.get(question_index(messages)).and_then(message_text).unwrap_or_default()
            }
        }
    }

    /// Puts a system message first, unless there is one. True if it did.
    pub(crate) fn add_system_message(&mut self, text: &str) -> bool {
        let mut messages = self.as_messages("user");
        let has_one =
            messages.first().is_some_and(|first| Message::read(first).is_ok_and(|first| first.role.is_system()));
        if !has_one {
            messages.insert(0, json!({"role": "system", "content": text}));
            *self = Self::Messages(messages);
        }
        !has_one
    }
}

impl TryFrom<Value> for Prompt {
    type Error = String;

    /// Messages in another layout, such as ShareGPT's, are rewritten in the usual one. The rest stay as they are stored.
    fn try_from(value: Value) -> Result<Self, String> {
        let stored = match value {
            Value::String(text) => return Ok(Self::Text(text)),
            Value::Array(messages) if messages.is_empty() => return Err("the list has no messages; add one".into()),
            Value::Array(messages) => messages,
            // ShareGPT's preferences have one message for each side.
            Value::Object(ref fields) if fields.contains_key("role") || fields.contains_key("from") => vec![value],
            _ => return Err("a prompt must be a string or a list of messages".into()),
        };
        let typed = Message::read_all(&stored).map_err(|error| error.to_string())?;
        let in_usual_layout = |(stored, typed): (Value, Message)| {
            let is_usual = stored["role"] == typed.role.name() && stored.get("value").is_none();
            if is_usual { stored } else { typed.to_json() }
        };
        Ok(Self::Messages(stored.into_iter().zip(typed).map(in_usual_layout).collect()))
    }
}

/// The index of the last message that is not the assistant's.
pub(super) fn question_index(messages: &[Value]) -> usize {
    messages.iter().rposition(|message| message["role"] != Role::Assistant.name()).unwrap_or(0)
}

/// Content is a string, or a list of parts of which some hold text.
fn message_text(message: &Value) -> Option<&str> {
    match &message["content"] {
        Value::Array(parts) => parts.iter().rev().find_map(|part| part["text"].as_str()),
        content => content.as_str(),
    }
}
