//! A turn of the policy's, and the tool calls in it, in the format of Hermes and Qwen.

use serde::Serialize;
use serde_json::{Value, json};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

/// What the policy said.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Action {
    /// All of it, without special tokens.
    pub text: String,
    /// Each `<tool_call>` that follows any reasoning.
    pub calls: Vec<ToolCall>,
}

/// `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool.
    pub name: String,
    /// An object.
    pub arguments: Value,
    /// What is wrong with it, to tell the policy. The other fields are then empty.
    pub fault: Option<String>,
}

impl Action {
    /// Finds the calls in `text`.
    pub fn parse(text: String) -> Self {
        Self { calls: split(&text).1, text }
    }

    /// As a message in the form of transformers, with the calls apart from the content.
    pub fn to_message(&self) -> Value {
        if self.calls.is_empty() || self.calls.iter().any(|call| call.fault.is_some()) {
            return json!({"role": "assistant", "content": self.text});
        }
        let call =
            |call: &ToolCall| json!({"type": "function", "function": {"name": call.name, "arguments": call.arguments}});
        json!({"role": "assistant", "content": split(&self.text).0.trim(), "tool_calls": Vec::from_iter(self.calls.iter().map(call))})
    }
}

/// The text outside the calls, and the calls.
fn split(text: &str) -> (String, Vec<ToolCall>) {
    let (reasoning, mut rest) = text.split_at(text.find("</think>").unwrap_or(0));
    let (mut content, mut calls) = (reasoning.to_owned(), Vec::new());
    while let Some((before, inside)) = rest.split_once(OPEN) {
        // The closing tag may also be inside one of the call's strings.
        let mut values = serde_json::Deserializer::from_str(inside).into_iter::<Value>();
        let value = values.next().and_then(Result::ok);
        let after = inside[values.byte_offset()..].trim_start();
        calls.push(read_call(value.filter(|_| after.is_empty() || after.starts_with(CLOSE))));
        content += before;
        rest = after.split_once(CLOSE).map_or("", |(_, rest)| rest);
    }
    (content + rest, calls)
}

fn read_call(value: Option<Value>) -> ToolCall {
    let read = |value: Value| {
        let arguments = match &value["arguments"] {
            Value::Null => json!({}),
            Value::String(encoded) => serde_json::from_str(encoded).ok()?,
            arguments => arguments.clone(),
        };
        Some(ToolCall { name: value["name"].as_str()?.into(), arguments, fault: None })
            .filter(|call| call.arguments.is_object())
    };
    let fault = r#"a call must be JSON, as {"name": ..., "arguments": {...}}"#;
    value.and_then(read).unwrap_or_else(|| ToolCall {
        name: String::new(),
        arguments: json!({}),
        fault: Some(fault.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_calls_and_marks_broken_ones() {
        let text = r#"<think><tool_call>no</tool_call></think>So <tool_call>
            {"name": "a", "arguments": {"x": "</tool_call>"}}
            </tool_call><tool_call>{'name': 1}</tool_call><tool_call>{"name": "b", "arguments": "{\"y\": 2}"}"#;
        let calls = Action::parse(text.into()).calls;
        let found =
            Vec::from_iter(calls.iter().map(|call| (&*call.name, call.arguments.clone(), call.fault.is_some())));
        assert_eq!(
            found,
            [("a", json!({"x": "</tool_call>"}), false), ("", json!({}), true), ("b", json!({"y": 2}), false)]
        );
        let message = Action::parse(r#"Wait. <tool_call>{"name": "a"}</tool_call>"#.into()).to_message();
        assert_eq!(
            (&message["content"], &message["tool_calls"][0]["function"]["name"]),
            (&json!("Wait."), &json!("a"))
        );
    }
}
