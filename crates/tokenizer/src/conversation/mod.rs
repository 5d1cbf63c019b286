//! Conversations as typed messages, whichever layout they were stored in. Every chat template is given these.

pub(crate) mod channels;
mod read;
pub(crate) mod reasoning;
pub(crate) mod tool_calls;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tidepool_config::input_error;
use tidepool_image::image_part;

/// The names under which rows store reasoning, and under which templates look for it.
pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Stands for an image in a message's content. Unicode reserves these two characters for a program's own use.
pub(crate) const IMAGE_MARK: &str = "\u{fdd0}\u{fdd1}";

/// Who speaks.
#[derive(Debug, Clone, PartialEq)]
pub enum Role {
    /// Instructions that come before the conversation.
    System,
    /// OpenAI's newer name for the system. A template that does not know it is given `system`.
    Developer,
    /// Whoever asks.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
    /// A role that only some templates know, such as `environment`.
    Other(String),
}

impl Role {
    /// Its name in a message's `role` field.
    pub fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Other(name) => name,
        }
    }

    /// Whether it is the system, under either name.
    pub fn is_system(&self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq)]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// The text, with a mark where each image goes. An assistant's may begin with reasoning in `<think>` tags.
    pub content: String,
    /// Whether the content is the JSON of a tool's result that was stored as a list or an object.
    pub is_structured: bool,
    /// Reasoning that was stored apart from the content.
    pub reasoning: Option<String>,
    /// The tools that an assistant calls.
    pub(crate) calls: Vec<Call>,
    /// Whether the turn carries loss.
    pub is_learned: bool,
    /// How many bytes at the start of the content belong to the prompt, and so carry no loss.
    pub prefill_bytes: usize,
    /// Whether the content is put in after rendering, so that the template cannot strip its reasoning.
    pub is_verbatim: bool,
    /// Whatever else the row says of it, such as `name` or `tool_call_id`.
    pub other_fields: Map<String, Value>,
}

/// A tool call in an assistant's message.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Call {
    pub name: String,
    pub arguments: Map<String, Value>,
    /// Whatever else the row says of it, such as `id`.
    pub other_fields: Map<String, Value>,
}

impl Message {
    /// A message of text alone, which is not learned.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            is_structured: false,
            reasoning: None,
            calls: Vec::new(),
            is_learned: false,
            prefill_bytes: 0,
            is_verbatim: false,
            other_fields: Map::new(),
        }
    }

    /// Reads each of `messages`. The error says which one is at fault.
    pub fn read_all(messages: &[Value]) -> Result<Vec<Self>> {
        let read = |(message, number): (&Value, usize)| {
            Self::read(message).map_err(|problem| input_error!("message {number} {problem}"))
        };
        messages.iter().zip(1..).map(read).collect()
    }

    /// The message in the form that transformers gives to templates.
    pub fn to_json(&self) -> Value {
        let mut message = json!({"role": self.role.name(), "content": self.content});
        if self.content.contains(IMAGE_MARK) {
            message["content"] = self.content_parts().into();
        }
        if let Some(reasoning) = &self.reasoning {
            for field in REASONING_FIELDS {
                message[field] = reasoning.as_str().into();
            }
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.iter().map(Call::to_json).collect();
        }
        for (name, value) in &self.other_fields {
            message[name] = value.clone();
        }
        message
    }

    /// Its content without the images.
    pub fn text(&self) -> String {
        self.content.replace(IMAGE_MARK, "")
    }

    /// Its content as a list of texts and images.
    pub(crate) fn content_parts(&self) -> Vec<Value> {
        let has_images = self.content.contains(IMAGE_MARK);
        let mut parts = Vec::new();
        for (index, text) in self.content.split(IMAGE_MARK).enumerate() {
            parts.extend((index > 0).then(image_part));
            parts.extend((!text.is_empty() || !has_images).then(|| json!({"type": "text", "text": text})));
        }
        parts
    }

    /// Whether `other` has the same speaker and words, whatever its weight or its other fields.
    pub fn says_the_same(&self, other: &Self) -> bool {
        self.role == other.role && self.content == other.content && self.calls == other.calls
    }

    /// Whether this is the start of a reply, which the model is to continue.
    pub fn can_be_continued(&self) -> bool {
        self.role == Role::Assistant && self.calls.is_empty()
    }
}

impl Call {
    pub fn to_json(&self) -> Value {
        let mut call = json!({"type": "function", "function": {"name": self.name, "arguments": self.arguments}});
        for (name, value) in &self.other_fields {
            call[name] = value.clone();
        }
        call
    }
}
