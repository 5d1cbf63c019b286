//! Tools for a template that knows none: they are described, called and answered in plain messages.

use serde_json::{Value, json};

use crate::conversation::{Message, Role};

/// Rewrites `messages` in Hermes's format, so that tools, calls and results are all plain text.
pub(super) fn spell_out(tools: &[Value], messages: Vec<Message>) -> Vec<Message> {
    let schemas = String::from_iter(tools.iter().map(|tool| format!("{tool}\n")));
    let description = format!(
        "You may call these tools:\n<tools>\n{schemas}</tools>\nTo call one, write:\n\
         <tool_call>\n{{\"name\": ..., \"arguments\": {{...}}}}\n</tool_call>"
    );
    let mut messages = messages.into_iter().peekable();
    let system_text = match messages.next_if(|first| first.role.is_system()) {
        Some(system) => format!("{}\n\n{description}", system.content),
        None => description,
    };

    let mut plain = vec![Message::new(Role::System, system_text)];
    while let Some(mut message) = messages.next() {
        if message.role == Role::Tool {
            // The results of one turn's calls share a message, since many templates want the roles to alternate.
            let mut results = vec![tagged_result(&message)];
            while let Some(next) = messages.next_if(|next| next.role == Role::Tool) {
                results.push(tagged_result(&next));
            }
            message = Message::new(Role::User, results.join("\n"));
        } else if !message.calls.is_empty() {
            for call in std::mem::take(&mut message.calls) {
                let call = json!({"name": call.name, "arguments": call.arguments});
                message.content += &format!("\n<tool_call>\n{call}\n</tool_call>");
            }
            message.content = message.content.trim_start().into();
        }
        plain.push(message);
    }
    plain
}

fn tagged_result(result: &Message) -> String {
    format!("<tool_response>\n{}\n</tool_response>", result.content)
}
