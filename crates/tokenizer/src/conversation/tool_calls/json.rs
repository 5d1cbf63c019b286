//! Calls that are written as JSON: alone, in tags, or in a list.

use serde_json::{Value, json};

use super::format::{CLOSE, GRANITE_OPEN};
use super::{Reading, ToolCall};
use crate::conversation::Call;
use crate::python_json;

/// Reads one call and its closing tag.
pub(super) fn read_hermes(text: &str) -> Reading<'_> {
    // The JSON is read first, because the closing tag may also be inside one of its strings.
    let (value, after_json) = leading_json(text);
    let rest = if after_json.is_empty() { Some("") } else { after_json.strip_prefix(CLOSE) };
    match (value.as_ref().and_then(to_call), rest) {
        (Some(call), Some(rest)) => Reading::of_call(call, rest),
        _ => Reading::malformed(after_json, CLOSE),
    }
}

/// Reads a call that has no tags. It is `None` if `text` does not begin with one, as other JSON is an ordinary answer.
pub(super) fn read_bare(text: &str) -> Option<Reading<'_>> {
    let text = text.trim_start_matches(|character: char| character.is_whitespace() || character == ';');
    let first_key = text.strip_prefix('{')?.trim_start();
    match leading_json(text) {
        (Some(value), rest) => {
            let has_arguments = value.get("parameters").or(value.get("arguments")).is_some();
            (has_arguments && value["name"].is_string()).then(|| Reading { calls: vec![to_call(&value)], rest })
        }
        (None, _) => {
            let mentions_arguments = ["\"parameters\"", "\"arguments\""].iter().any(|key| text.contains(key));
            let is_meant_as_call = first_key.starts_with("\"name\"") && mentions_arguments;
            is_meant_as_call.then(|| Reading { calls: vec![None], rest: "" })
        }
    }
}

/// Reads a list of calls, or a single call, and `closing_tag` if that follows.
pub(super) fn read_list<'a>(text: &'a str, closing_tag: &str) -> Reading<'a> {
    let (value, after_json) = leading_json(text);
    // A comma shows that more calls were meant to be in the list.
    let is_complete = !after_json.starts_with(',');
    let calls = match value.filter(|_| is_complete) {
        Some(Value::Array(items)) if !items.is_empty() => items.iter().map(to_call).collect(),
        Some(single @ Value::Object(_)) => vec![to_call(&single)],
        _ => return Reading::malformed(after_json, closing_tag),
    };
    Reading { calls, rest: after_json.strip_prefix(closing_tag).unwrap_or(after_json) }
}

/// `calls` as Granite's system prompt asks the model to write them.
pub(crate) fn write_granite_list(calls: &[Call]) -> String {
    let list = calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments})).collect();
    format!("{GRANITE_OPEN}{}", python_json::dumps(&list))
}

/// The JSON value with which `text` begins, if any, and the text that follows it.
pub(super) fn leading_json(text: &str) -> (Option<Value>, &str) {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let value = values.next().and_then(Result::ok);
    (value, text[values.byte_offset()..].trim_start())
}

fn to_call(value: &Value) -> Option<ToolCall> {
    let arguments = match value.get("arguments").unwrap_or(&value["parameters"]) {
        Value::Null => json!({}),
        Value::String(encoded) => serde_json::from_str(encoded).ok()?,
        arguments => arguments.clone(),
    };
    let name = value["name"].as_str()?;
    arguments.is_object().then(|| ToolCall::new(name, arguments))
}
