//! Finds the tool calls in what a model wrote.

mod argument_types;
mod deepseek;
mod format;
mod harmony;
mod json;
#[cfg(test)]
mod tests;
mod xml;

use std::ops::Range;

use serde::Serialize;
use serde_json::{Value, json};

pub use self::format::ToolCallFormat;
use self::format::{CLOSE, NEMOTRON_CLOSE, NEMOTRON_OPEN, OPEN};
pub(crate) use self::format::{DEEPSEEK_CLOSE, GRANITE_OPEN, TAGS};
pub(crate) use self::json::write_granite_list;
use super::reasoning;

/// What the policy said.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Action {
    /// All of it, without special tokens.
    pub text: String,
    /// Each tool call that follows any reasoning.
    pub calls: Vec<ToolCall>,
    /// The text outside the calls.
    #[serde(skip)]
    content: String,
}

/// One call, whichever format it was written in.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The name of the tool.
    pub name: String,
    /// The arguments by name, as a JSON object.
    pub arguments: Value,
    /// What is wrong with it, to tell the policy. The other fields are then empty.
    pub fault: Option<String>,
}

impl Action {
    /// Finds the calls in `text`. The schemas in `tools` tell which of an XML call's values are strings.
    ///
    /// Hermes's format is read for every model, since a prompt may ask for it.
    pub fn parse(text: String, format: ToolCallFormat, tools: &[Value]) -> Self {
        let (reasoning, reply) = text.split_at(reasoning_length(&text, format, tools));
        let mut content = reasoning.to_owned();
        let mut calls = Vec::new();
        let mut previous_end = 0;
        for block in find_blocks(reply, format, tools) {
            content += &reply[previous_end..block.bytes.start];
            previous_end = block.bytes.end;
            calls.extend(block.calls.into_iter().map(|call| call.unwrap_or_else(|| ToolCall::malformed(format))));
        }
        content += &reply[previous_end..];
        Self { text, calls, content }
    }

    /// As a message in the form of transformers, with the calls apart from the content.
    pub fn to_message(&self) -> Value {
        if self.calls.is_empty() || self.calls.iter().any(|call| call.fault.is_some()) {
            return json!({"role": "assistant", "content": self.text});
        }
        let to_json =
            |call: &ToolCall| json!({"type": "function", "function": {"name": call.name, "arguments": call.arguments}});
        let calls = Vec::from_iter(self.calls.iter().map(to_json));
        json!({"role": "assistant", "content": self.content.trim(), "tool_calls": calls})
    }
}

impl ToolCall {
    fn new(name: &str, arguments: Value) -> Self {
        Self { name: name.into(), arguments, fault: None }
    }

    fn malformed(format: ToolCallFormat) -> Self {
        Self { name: String::new(), arguments: json!({}), fault: Some(format!("a call must be {}", format.usage())) }
    }
}

/// A tool's name, description and parameters. OpenAI's form has them one level down.
pub fn function_of(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

/// A part of a text that is meant as one call, or as one list of calls.
struct CallBlock {
    /// Where it is, with its tags.
    bytes: Range<usize>,
    /// Each call, or `None` for one that is malformed.
    calls: Vec<Option<ToolCall>>,
}

/// What was read at the start of a text.
struct Reading<'a> {
    /// Each call, or `None` for one that is malformed.
    calls: Vec<Option<ToolCall>>,
    /// The text that follows the calls and their closing tag.
    rest: &'a str,
}

impl<'a> Reading<'a> {
    fn of_call(call: ToolCall, rest: &'a str) -> Self {
        Self { calls: vec![Some(call)], rest }
    }

    /// A malformed call, which takes up `text` as far as `closing_tag`, or else all of it.
    fn malformed(text: &'a str, closing_tag: &str) -> Self {
        Self { calls: vec![None], rest: text.split_once(closing_tag).map_or("", |(_, rest)| rest) }
    }
}

/// How many bytes at the start of `text` are reasoning, with its closing tag.
///
/// No opening tag is needed, since the prompt may end with it. A `</think>` in an argument of a call closes nothing.
fn reasoning_length(text: &str, format: ToolCallFormat, tools: &[Value]) -> usize {
    let mut well_formed = find_blocks(text, format, tools);
    well_formed.retain(|block| block.calls.iter().all(Option::is_some));
    let is_in_call = |offset: &usize| well_formed.iter().any(|block| block.bytes.contains(offset));
    let mut tag_offsets = text.match_indices(reasoning::CLOSE).map(|(offset, _)| offset);
    tag_offsets.find(|offset| !is_in_call(offset)).map_or(0, |offset| offset + reasoning::CLOSE.len())
}

fn find_blocks(text: &str, format: ToolCallFormat, tools: &[Value]) -> Vec<CallBlock> {
    let mut blocks = Vec::new();
    let mut offset = 0;
    if format == ToolCallFormat::BareJson {
        while let Some(reading) = json::read_bare(&text[offset..]) {
            let end = text.len() - reading.rest.len();
            blocks.push(CallBlock { bytes: offset..end, calls: reading.calls });
            offset = end;
        }
    }
    while let Some((distance, tag)) = format.find_opening_tag(&text[offset..]) {
        let start = offset + distance;
        let reading = read_after_tag(tag, &text[start + tag.len()..], format, tools);
        offset = text.len() - reading.rest.len();
        blocks.push(CallBlock { bytes: start..offset, calls: reading.calls });
    }
    blocks
}

/// Reads the calls at the start of `text`, which follows `opening_tag`.
fn read_after_tag<'a>(opening_tag: &str, text: &'a str, format: ToolCallFormat, tools: &[Value]) -> Reading<'a> {
    let is_json_object = text.trim_start().starts_with('{');
    match format {
        ToolCallFormat::NemotronList if opening_tag == NEMOTRON_OPEN => json::read_list(text, NEMOTRON_CLOSE),
        // Granite's list has no closing tag, but the model may borrow Hermes's.
        ToolCallFormat::GraniteList => json::read_list(text, CLOSE),
        ToolCallFormat::FunctionXml if !is_json_object => xml::read_function(text, tools),
        ToolCallFormat::KeyValueXml if !is_json_object => xml::read_key_value(text, tools),
        ToolCallFormat::DeepSeekFenced if opening_tag != OPEN => deepseek::read_v3(text),
        ToolCallFormat::DeepSeekPlain if opening_tag != OPEN => deepseek::read_v3_1(text),
        ToolCallFormat::Harmony if opening_tag != OPEN => harmony::read_call(text),
        _ => json::read_hermes(text),
    }
}
