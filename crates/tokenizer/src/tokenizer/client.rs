//! What a client's conversations need beyond a prompt: replies that come back as text, and calls that are demanded.

use anyhow::Result;
use serde_json::Value;

use super::Tokenizer;
use crate::ToolCallFormat;
use crate::conversation::tool_calls::GRANITE_OPEN;
use crate::conversation::{Message, Role, reasoning};

impl Tokenizer {
    /// Whether `message` is the model's `reply` as a client would send it back, with or without its calls set apart.
    pub fn repeats_reply(&self, message: &Value, reply: &str) -> bool {
        let Ok(message) = Message::read(message) else { return false };
        if message.role != Role::Assistant || message.reasoning.is_some() {
            return false;
        } else if message.calls.is_empty() {
            return message.content.trim() == reply.trim();
        }
        let Ok(sent) = Message::read(&self.read_action(reply.into()).to_message()) else { return false };
        // Ids are the server's own, so they say nothing of what the model wrote.
        let calls = |message: &Message| {
            Vec::from_iter(message.calls.iter().map(|call| (call.name.clone(), call.arguments.clone())))
        };
        message.content.trim() == sent.content.trim() && calls(&message) == calls(&sent)
    }

    /// The ids that close the reply to `earlier`, give the `later` messages, and open the next reply.
    ///
    /// `None` if the conversation does not simply go on, so that it has to be rendered whole.
    pub fn encode_after_reply(
        &self,
        earlier: &[Value],
        stopped_at: Option<u32>,
        later: &[Value],
    ) -> Result<Option<Vec<u32>>> {
        let later = Message::read_all(later)?;
        let ends_in_prefill = later.last().is_none_or(|last| last.role == Role::Assistant);
        // A template may move a system message to the top.
        if ends_in_prefill || later.iter().any(|message| message.role.is_system()) {
            return Ok(None);
        }
        let text = self.require_template()?.render_after_reply(Message::read_all(earlier)?, later)?;
        self.encode_after_turn(&text, stopped_at).map(Some)
    }

    /// The ids with which a reply to the `rendered` prompt starts if it has to be a call: of the tool `name`, or of any.
    pub fn encode_call_opening(&self, rendered: &str, name: Option<&str>) -> Result<Vec<u32>> {
        let format = self.tool_call_format()?;
        let mut opening = format.call_opening(name);
        if format == ToolCallFormat::GraniteList && self.backend.token_to_id(GRANITE_OPEN).is_none() {
            opening = opening.replacen(GRANITE_OPEN, "<tool_call>", 1);
        }
        if rendered.trim_end().ends_with(reasoning::OPEN) {
            opening = format!("\n{}\n\n{opening}", reasoning::CLOSE);
        }
        self.encode_rendered(&opening)
    }
}
