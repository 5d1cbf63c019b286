//! Tools for a template that describes none: they are described in the system message. Unless the template has a
//! format of its own, they are also called and answered in plain messages.

use serde_json::{Value, json};

use crate::conversation::tool_calls::{ToolCallFormat, function_of};
use crate::conversation::{Message, Role};
use crate::python_json;

/// Describes `tools` in the system message, in the layout that DeepSeek-V3.1 knows, and asks for calls in `format`.
pub(super) fn describe(tools: &[Value], format: ToolCallFormat, messages: Vec<Message>) -> Vec<Message> {
    let mut description = String::from("## Tools\nYou have access to the following tools:\n\n");
    for function in tools.iter().map(function_of) {
        let name = function["name"].as_str().unwrap_or_default();
        let purpose = function["description"].as_str().unwrap_or_default();
        let parameters = function.get("parameters").map_or("{}".into(), python_json::dumps);
        description += &format!("### {name}\nDescription: {purpose}\n\nParameters: {parameters}\n\n");
    }
    description += &format!("A call must be {}", format.usage());
    add_to_system_message(description, messages)
}

/// Rewrites `messages` in Hermes's format, so that tools, calls and results are all plain text.
pub(super) fn spell_out(tools: &[Value], messages: Vec<Message>) -> Vec<Message> {
    let schemas = String::from_iter(tools.iter().map(|tool| format!("{tool}\n")));
    let description = format!(
        "You may call these tools:\n<tools>\n{schemas}</tools>\nTo call one, write:\n\
         <tool_call>\n{{\"name\": ..., \"arguments\": {{...}}}}\n</tool_call>"
    );
    let mut messages = add_to_system_message(description, messages).into_iter().peekable();
    let mut plain = Vec::new();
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

fn add_to_system_message(text: String, messages: Vec<Message>) -> Vec<Message> {
    let mut messages = messages.into_iter().peekable();
    let system_text = match messages.next_if(|first| first.role.is_system()) {
        Some(system) => format!("{}\n\n{text}", system.content),
        None => text,
    };
    [Message::new(Role::System, system_text)].into_iter().chain(messages).collect()
}

fn tagged_result(result: &Message) -> String {
    format!("<tool_response>\n{}\n</tool_response>", result.content)
}
