//! What the model is asked: a text or a conversation.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidepool_image::{content_field, is_image_part};

use crate::conversation::{Message, Role};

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
    pub fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Messages(messages) => {
                let question = messages.get(question_index(messages));
                question.map(|message| content_text(&message["content"])).unwrap_or_default()
            }
        }
    }

    /// Puts a system message first, unless there is one. True if it did.
    #[doc(hidden)]
    pub fn add_system_message(&mut self, text: &str) -> bool {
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

    /// Messages in another layout, such as ShareGPT's, are rewritten in the usual one.
    /// The rest stay as they are stored.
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
            if is_usual { stored } else { with_images_of(&stored, typed.to_json()) }
        };
        Ok(Self::Messages(stored.into_iter().zip(typed).map(in_usual_layout).collect()))
    }
}

/// `rewritten` with the image parts of `stored`, since rewriting a message keeps only the places of its images.
fn with_images_of(stored: &Value, mut rewritten: Value) -> Value {
    let images = stored[content_field(stored)].as_array().into_iter().flatten().filter(|part| is_image_part(part));
    let places = rewritten["content"].as_array_mut().into_iter().flatten().filter(|part| is_image_part(part));
    for (place, image) in places.zip(images) {
        place.clone_from(image);
    }
    rewritten
}

/// The index of the last message that is not the assistant's.
pub fn question_index(messages: &[Value]) -> usize {
    messages.iter().rposition(|message| message["role"] != Role::Assistant.name()).unwrap_or(0)
}

/// The text of a message's `content`, which is a string or a list of parts.
pub fn content_text(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        _ => content.as_str().unwrap_or_default().into(),
    }
}
