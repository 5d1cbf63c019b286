//! One row of a data set, whatever format it was read from.

use serde::Deserialize;
use serde_json::Value;

/// A prompt, with the answer that rewards compare a completion to.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Example {
    /// What the model is asked. For a row of plain text or a whole conversation, all of it.
    pub prompt: Prompt,
    /// The right answer, if the row has one. A number is kept as it was written.
    pub answer: Option<String>,
    /// A demonstration's response, or the chosen and the rejected one.
    pub responses: Vec<Prompt>,
    /// Where the row is, as `file:line`.
    pub origin: String,
}

impl Example {
    /// An example that does not come from a [`Dataset`](crate::Dataset). `origin` stands for it in messages.
    pub fn new(prompt: Prompt, answer: Option<String>, origin: impl Into<String>) -> Self {
        Self { prompt, answer, responses: Vec::new(), origin: origin.into() }
    }
}

/// What the model is asked. In JSON it is a string or a list of messages.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
#[non_exhaustive]
pub enum Prompt {
    /// One user message, or text to continue when no chat template applies.
    Text(String),
    /// A conversation. Each message has a `role`, a `content`, and any other fields that the chat template reads.
    Messages(Vec<Value>),
}

impl Prompt {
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
