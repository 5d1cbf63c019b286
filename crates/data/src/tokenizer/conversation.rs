//! The tokens between two turns of an episode. What the policy sampled is never tokenised again.

use std::borrow::Cow;

use anyhow::Result;
use serde_json::{Value, json};
use tidepool_config::input_error;

use super::{Tokenizer, cannot_encode};
use crate::{Example, Prompt};

/// Stands for the policy's turn, so that whatever a template does to earlier turns does not matter.
pub(super) const PLACEHOLDER: &str = "\u{e000}turn\u{e000}";

/// The shortest conversation that ends with it.
pub(super) fn exchange() -> [Value; 2] {
    [json!({"role": "user", "content": "?"}), json!({"role": "assistant", "content": PLACEHOLDER})]
}

impl Tokenizer {
    /// The same tokenizer, with whatever `example` adds to the chat template's variables.
    pub fn for_row(&self, example: &Example) -> Cow<'_, Self> {
        example.variables.as_ref().map_or(Cow::Borrowed(self), |own| self.with_variables(own))
    }

    /// The ids of `prompt`, with `opening` added to its last message.
    pub fn encode_opened(&self, prompt: &Prompt, opening: &str) -> Result<Vec<u32>> {
        let joined = |text: &str| if text.is_empty() { opening.into() } else { format!("{text}\n\n{opening}") };
        let mut prompt = prompt.clone();
        match &mut prompt {
            Prompt::Text(text) => *text = joined(text),
            Prompt::Messages(messages) => match &mut messages.last_mut().expect("a prompt has a message")["content"] {
                Value::Array(parts) => parts.push(json!({"type": "text", "text": opening})),
                content => *content = joined(content.as_str().unwrap_or_default()).into(),
            },
        }
        self.encode_prompt(&prompt)
    }

    /// The ids that close a turn which ended with `last_id`, give `messages`, and open the next turn.
    pub fn encode_between_turns(&self, prompt: &Prompt, last_id: u32, messages: &[Value]) -> Result<Vec<u32>> {
        let encode = |text: &str| {
            Ok(self.backend.encode_fast(text, false).map_err(|error| cannot_encode(text, &error))?.get_ids().to_vec())
        };
        let is_chat = self.text_is_chat || matches!(prompt, Prompt::Messages(_));
        let Some(template) = self.template.as_ref().filter(|_| is_chat) else {
            return encode(&String::from_iter(messages.iter().filter_map(|message| message["content"].as_str())));
        };
        let text = template.render(&[&exchange(), messages].concat())?;
        let (_, after) = text.split_once(PLACEHOLDER).ok_or_else(|| {
            input_error!(
                "the chat template leaves out the assistant's messages, so no turn can follow; set data.chat_template"
            )
        })?;
        let mut ids: Vec<u32> = encode(after)?;
        // The policy has closed its turn itself. A template may put a space before that token.
        if let Some(at) = ids.iter().take(2).position(|&id| id == last_id && self.end_of_sequence_ids.contains(&id)) {
            ids.drain(..=at);
        }
        Ok(ids)
    }
}

/// The same conversation for a template that knows no tools: they are described and called in plain messages.
pub(super) fn spell_out_tools(tools: &[Value], messages: &[Value]) -> Vec<Value> {
    let described = format!(
        "You may call these tools:\n<tools>\n{}</tools>\nTo call one, write:\n<tool_call>\n{{\"name\": ..., \"arguments\": {{...}}}}\n</tool_call>",
        String::from_iter(tools.iter().map(|tool| format!("{tool}\n")))
    );
    let mut plain = vec![json!({"role": "system", "content": described})];
    for (index, message) in messages.iter().enumerate() {
        let content = message["content"].as_str().unwrap_or_default();
        match (message["role"].as_str(), message["tool_calls"].as_array()) {
            (Some("system"), _) if index == 0 => plain[0]["content"] = format!("{content}\n\n{described}").into(),
            (Some("tool"), _) => {
                let earlier = plain.pop_if(|_| index > 0 && messages[index - 1]["role"] == "tool");
                let earlier =
                    earlier.and_then(|earlier| Some(format!("{}\n", earlier["content"].as_str()?))).unwrap_or_default();
                plain.push(json!({"role": "user", "content": format!("{earlier}<tool_response>\n{content}\n</tool_response>")}));
            }
            (role, Some(calls)) => {
                let calls = calls
                    .iter()
                    .map(|call| format!("\n<tool_call>\n{}\n</tool_call>", call.get("function").unwrap_or(call)));
                plain.push(
                    json!({"role": role, "content": format!("{content}{}", String::from_iter(calls)).trim_start()}),
                );
            }
            _ => plain.push(message.clone()),
        }
    }
    plain
}
