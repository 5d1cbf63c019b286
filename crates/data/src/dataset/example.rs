//! One row of a data set, whatever format it was read from.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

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
            variables: None,
        }
    }

    /// Every column of its row, as a JSON object.
    pub fn columns(&self) -> &RawValue {
        serde_json::from_str(&self.row).expect("it was parsed when it was read")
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

    /// The text, or that of the last message, for display.
    pub fn text(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Messages(messages) => messages.last().and_then(message_text).unwrap_or_default(),
        }
    }
}

impl TryFrom<Value> for Prompt {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(messages) if messages.is_empty() => Err("the list has no messages; add one".into()),
            Value::Array(messages) => {
                for (message, number) in messages.iter().zip(1..) {
                    if let Some(field) = missing_field(message) {
                        let form = r#"{"role": "user", "content": "..."}"#;
                        return Err(format!("message {number} has no `{field}` text; write it as {form}"));
                    }
                    if let Some(role) = message["role"].as_str().and_then(intended_role) {
                        return Err(format!("the role of message {number} is misspelt; write it exactly as `{role}`"));
                    }
                }
                Ok(Self::Messages(messages))
            }
            _ => Err("a prompt must be a string or a list of messages".into()),
        }
    }
}

fn missing_field(message: &Value) -> Option<&'static str> {
    let has_content = match message["content"] {
        Value::String(_) | Value::Array(_) => true,
        Value::Null => message["tool_calls"].is_array(),
        _ => false,
    };
    if !message["role"].is_string() { Some("role") } else { (!has_content).then_some("content") }
}

/// The usual role that `role` differs from only in case or punctuation. Templates such as Qwen's would silently leave
/// out a message from `User`.
fn intended_role(role: &str) -> Option<&'static str> {
    let letters = role.trim_matches(|character: char| !character.is_alphanumeric());
    ["system", "user", "assistant", "tool"]
        .into_iter()
        .find(|&usual| role != usual && letters.eq_ignore_ascii_case(usual))
}

/// Content is a string, or a list of parts of which some hold text.
fn message_text(message: &Value) -> Option<&str> {
    match &message["content"] {
        Value::Array(parts) => parts.iter().rev().find_map(|part| part["text"].as_str()),
        content => content.as_str(),
    }
}
