//! Calls as DeepSeek-V3 and V3.1 write them: a list in tags, with each call in tags of its own.

use super::format::{DEEPSEEK_CALL_CLOSE, DEEPSEEK_CALL_OPEN, DEEPSEEK_CLOSE, DEEPSEEK_SEPARATOR};
use super::json::leading_json;
use super::xml::{after_tag, checked_name};
use super::{Reading, ToolCall};

const FENCE: &str = "```";

/// Reads V3's calls, each of them `function<｜tool▁sep｜>NAME` and a block of JSON, and the tag that closes the list.
pub(super) fn read_v3(text: &str) -> Reading<'_> {
    read_list(text, read_fenced_call)
}

/// Reads V3.1's calls, each of them `NAME<｜tool▁sep｜>JSON`, and the tag that closes the list.
pub(super) fn read_v3_1(text: &str) -> Reading<'_> {
    read_list(text, read_plain_call)
}

fn read_list(text: &str, read_call: fn(&str) -> Option<Reading<'_>>) -> Reading<'_> {
    let mut calls = Vec::new();
    let mut rest = text;
    while let Some(call_text) = after_tag(rest, DEEPSEEK_CALL_OPEN) {
        let reading = read_call(call_text).unwrap_or_else(|| Reading::malformed(call_text, DEEPSEEK_CALL_CLOSE));
        calls.extend(reading.calls);
        rest = reading.rest;
    }
    if calls.is_empty() {
        return Reading::malformed(text, DEEPSEEK_CLOSE);
    }
    Reading { calls, rest: after_tag(rest, DEEPSEEK_CLOSE).unwrap_or(rest) }
}

fn read_fenced_call(text: &str) -> Option<Reading<'_>> {
    let after_separator = after_tag(after_tag(text, "function")?, DEEPSEEK_SEPARATOR)?;
    let (name, block) = after_separator.split_once(FENCE)?;
    let (call, after_json) = read_arguments(name, block.strip_prefix("json").unwrap_or(block))?;
    let rest = after_tag(after_tag(after_json, FENCE)?, DEEPSEEK_CALL_CLOSE)?;
    Some(Reading::of_call(call, rest))
}

fn read_plain_call(text: &str) -> Option<Reading<'_>> {
    let (name, after_separator) = text.split_once(DEEPSEEK_SEPARATOR)?;
    let (call, after_json) = read_arguments(name, after_separator)?;
    Some(Reading::of_call(call, after_tag(after_json, DEEPSEEK_CALL_CLOSE)?))
}

/// The call of `name` with the JSON object at the start of `text`, and the text that follows the object.
fn read_arguments<'a>(name: &str, text: &'a str) -> Option<(ToolCall, &'a str)> {
    let (arguments, rest) = leading_json(text);
    let arguments = arguments.filter(|arguments| arguments.is_object())?;
    Some((ToolCall::new(checked_name(name)?, arguments), rest))
}
