//! The form in which a template takes messages, and writes tool calls.

use serde_json::Value;

use crate::conversation::tool_calls::{ToolCallFormat, write_granite_list};
use crate::conversation::{Message, Role};
use crate::jinja::mentions;

/// The texts of a probe. No template writes them by itself.
pub(crate) const PROBE_QUESTION: &str = "Zebu?";
pub(crate) const PROBE_REASONING: &str = "Okapi.";
pub(crate) const PROBE_ANSWER: &str = "Quoll.";

/// What one template expects and does.
#[derive(Debug, Clone)]
pub(crate) struct Dialect {
    pub prints_date: bool,
    pub knows_developer: bool,
    /// Templates of vision models read content only as a list of parts.
    pub needs_content_parts: bool,
    /// DeepSeek-V3's reads a call's arguments only as JSON in a string.
    pub needs_arguments_as_text: bool,
    /// DeepSeek-R1's writes a turn's calls only if its content is null.
    pub needs_null_beside_calls: bool,
    /// Granite 3's asks the model for calls but never writes any, so it is given them as part of the content.
    pub needs_calls_in_content: bool,
    /// Llama 3's encodes a tool's result as JSON itself, so it is given a structured result as it is stored.
    pub encodes_results: bool,
    /// Whether it writes the tools' schemas. If not, tools are described in the messages.
    pub describes_tools: bool,
    /// The format of a template that writes calls and results although it describes no tools, as DeepSeek-V3.1's does.
    pub own_call_format: Option<ToolCallFormat>,
    /// Whether a turn is a series of messages on harmony's channels, as in gpt-oss's.
    pub writes_channels: bool,
    pub writes_arguments: bool,
    /// Whether it writes the reasoning field of a last turn, if only of one that calls a tool.
    pub writes_reasoning_field: bool,
    /// Whether reasoning must be in its field, because the template takes `<think>` tags for part of the answer.
    pub needs_reasoning_field: bool,
    /// Nemotron 3's writes a turn's reasoning without `<think>` unless the content has that tag.
    pub needs_opening_tag: bool,
    /// Nemotron Nano 2's writes `<think>` before a last turn, even if the content begins with that tag.
    pub doubles_opening_tag: bool,
    /// Whether it keeps reasoning once the user has spoken again.
    pub keeps_earlier_reasoning: bool,
    /// How it writes a call, or why its tools cannot be used.
    pub tool_call_format: Result<ToolCallFormat, String>,
}

impl Dialect {
    /// What the template's source suggests. The probes start from this.
    pub(super) fn assumed(source: &str) -> Self {
        Self {
            prints_date: mentions(source, "strftime_now"),
            knows_developer: mentions(source, "developer"),
            needs_content_parts: false,
            needs_arguments_as_text: false,
            needs_null_beside_calls: false,
            needs_calls_in_content: false,
            encodes_results: false,
            describes_tools: mentions(source, "tools"),
            own_call_format: None,
            writes_channels: false,
            writes_arguments: false,
            writes_reasoning_field: false,
            needs_reasoning_field: false,
            needs_opening_tag: false,
            doubles_opening_tag: false,
            keeps_earlier_reasoning: false,
            tool_call_format: Ok(ToolCallFormat::default()),
        }
    }

    /// `message` as this template wants it.
    pub(super) fn to_json(&self, message: &Message) -> Value {
        if self.needs_calls_in_content && !message.calls.is_empty() {
            let content = format!("{}{}", message.content, write_granite_list(&message.calls));
            return self.to_json(&Message { content, calls: Vec::new(), ..message.clone() });
        }
        let mut json = message.to_json();
        if message.role == Role::Developer && !self.knows_developer {
            json["role"] = Role::System.name().into();
        }
        if self.needs_content_parts {
            json["content"] = message.content_parts().into();
        }
        if self.needs_null_beside_calls && !message.calls.is_empty() && message.content.is_empty() {
            json["content"] = Value::Null;
        }
        if self.encodes_results && message.is_structured {
            json["content"] = serde_json::from_str(&message.content).unwrap_or(json["content"].take());
        }
        if self.needs_arguments_as_text {
            for (index, call) in message.calls.iter().enumerate() {
                let arguments = crate::python_json::dumps(&call.arguments.clone().into());
                json["tool_calls"][index]["function"]["arguments"] = arguments.into();
            }
        }
        json
    }
}
