//! Finds the tool calls in what a model wrote.

use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::reasoning;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
/// The tags of every format. Some tokenizers count them as special tokens, which decoding would otherwise drop.
pub(crate) const TAGS: [&str; 6] = [OPEN, CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];

/// How a model writes a tool call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolCallFormat {
    /// `<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>`, as Hermes and Qwen3 do.
    #[default]
    Hermes,
    /// `{"name": "add", "parameters": {"a": 2}}` as the whole reply, as Llama 3 does.
    BareJson,
    /// `<tool_call><function=add><parameter=a>2</parameter></function></tool_call>`, as Qwen3-Coder does.
    FunctionXml,
    /// `<tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value></tool_call>`, as GLM does.
    KeyValueXml,
}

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
        let reply_start = text.find(reasoning::CLOSE).map_or(0, |at| at + reasoning::CLOSE.len());
        let (reasoning, mut rest) = text.split_at(reply_start);
        let mut content = reasoning.to_owned();
        let mut calls = Vec::new();
        if format == ToolCallFormat::BareJson {
            while let Some((call, after)) = read_bare_json(rest) {
                calls.push(call.unwrap_or_else(|| format.malformed_call()));
                rest = after;
            }
        }
        while let Some((before, inside)) = rest.split_once(OPEN) {
            let (call, after) = match format {
                _ if inside.trim_start().starts_with('{') => read_hermes(inside),
                ToolCallFormat::FunctionXml => read_to_close(inside, |body| read_function_xml(body, tools)),
                ToolCallFormat::KeyValueXml => read_to_close(inside, |body| read_key_value_xml(body, tools)),
                ToolCallFormat::Hermes | ToolCallFormat::BareJson => read_hermes(inside),
            };
            calls.push(call.unwrap_or_else(|| format.malformed_call()));
            content += before;
            rest = after;
        }
        content += rest;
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

impl ToolCallFormat {
    pub(crate) const ALL: [Self; 4] = [Self::Hermes, Self::BareJson, Self::FunctionXml, Self::KeyValueXml];

    fn malformed_call(self) -> ToolCall {
        let form = match self {
            Self::Hermes => r#"JSON, as {"name": ..., "arguments": {...}}"#,
            Self::BareJson => r#"JSON, as {"name": ..., "parameters": {...}}"#,
            Self::FunctionXml => "written as <function=NAME><parameter=KEY>VALUE</parameter></function>",
            Self::KeyValueXml => "written as NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
        };
        ToolCall { name: String::new(), arguments: json!({}), fault: Some(format!("a call must be {form}")) }
    }
}

impl fmt::Display for ToolCallFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Hermes => "Hermes",
            Self::BareJson => "bare JSON",
            Self::FunctionXml => "XML with <function=...>",
            Self::KeyValueXml => "XML with <arg_key>",
        })
    }
}

/// A call, or `None` if it is malformed, and the text that follows it.
type Reading<'a> = (Option<ToolCall>, &'a str);

fn read_hermes(text: &str) -> Reading<'_> {
    // The JSON is read first, because the closing tag may also be inside one of its strings.
    let (value, after) = leading_json(text);
    let is_closed = after.is_empty() || after.starts_with(CLOSE);
    let call = value.filter(|_| is_closed).and_then(|value| json_call(&value));
    (call, after.split_once(CLOSE).map_or("", |(_, rest)| rest))
}

/// `None` if `text` does not begin with a call. Other JSON is an ordinary answer.
fn read_bare_json(text: &str) -> Option<Reading<'_>> {
    let text = text.trim_start_matches(|character: char| character.is_whitespace() || character == ';');
    let first_key = text.strip_prefix('{')?.trim_start();
    let is_meant_as_call = ["\"parameters\"", "\"arguments\""].iter().any(|key| text.contains(key));
    match leading_json(text) {
        (Some(value), after) => {
            let has_arguments = value.get("parameters").or(value.get("arguments")).is_some();
            (has_arguments && value["name"].is_string()).then(|| (json_call(&value), after))
        }
        (None, _) => (first_key.starts_with("\"name\"") && is_meant_as_call).then_some((None, "")),
    }
}

fn leading_json(text: &str) -> (Option<Value>, &str) {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let value = values.next().and_then(Result::ok);
    (value, text[values.byte_offset()..].trim_start())
}

fn json_call(value: &Value) -> Option<ToolCall> {
    let arguments = match value.get("arguments").unwrap_or(&value["parameters"]) {
        Value::Null => json!({}),
        Value::String(encoded) => serde_json::from_str(encoded).ok()?,
        arguments => arguments.clone(),
    };
    let name = value["name"].as_str()?.into();
    arguments.is_object().then_some(ToolCall { name, arguments, fault: None })
}

fn read_to_close(text: &str, read_body: impl Fn(&str) -> Option<ToolCall>) -> Reading<'_> {
    let (body, after) = text.split_once(CLOSE).unwrap_or((text, ""));
    (read_body(body.trim()), after)
}

fn read_function_xml(body: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut rest) = body.strip_prefix("<function=")?.split_once('>')?;
    let mut arguments = Map::new();
    while let Some(parameter) = rest.trim_start().strip_prefix("<parameter=") {
        let (key, after_key) = parameter.split_once('>')?;
        let (value, after_value) = after_key.split_once("</parameter>")?;
        // The value is on lines of its own. Any further blank lines are part of it.
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.into(), typed_value(value, schema_of(tools, name, key)));
        rest = after_value;
    }
    (rest.trim() == "</function>").then(|| ToolCall { name: name.into(), arguments: arguments.into(), fault: None })
}

fn read_key_value_xml(body: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut rest) = body.split_at(body.find('<').unwrap_or(body.len()));
    let name = name.trim();
    let mut arguments = Map::new();
    while let Some(pair) = rest.trim_start().strip_prefix("<arg_key>") {
        let (key, after_key) = pair.split_once("</arg_key>")?;
        let (value, after_value) = after_key.trim_start().strip_prefix("<arg_value>")?.split_once("</arg_value>")?;
        arguments.insert(key.into(), typed_value(value, schema_of(tools, name, key)));
        rest = after_value;
    }
    let is_whole = rest.trim().is_empty() && !name.is_empty();
    is_whole.then(|| ToolCall { name: name.into(), arguments: arguments.into(), fault: None })
}

/// A tool's name, description and parameters. OpenAI's form has them one level down.
pub fn function_of(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

/// The schema of one parameter of one tool, or null if there is none.
fn schema_of<'a>(tools: &'a [Value], tool: &str, parameter: &str) -> &'a Value {
    let function = tools.iter().map(function_of).find(|function| function["name"] == tool);
    function.map_or(&Value::Null, |function| &function["parameters"]["properties"][parameter])
}

/// XML does not quote strings, so only the schema tells the string `2` from the number.
fn typed_value(text: &str, schema: &Value) -> Value {
    let is_nullable = schema["nullable"] == true;
    match text.trim() {
        "None" | "null" if is_nullable => Value::Null,
        _ if schema["type"] == "string" => text.into(),
        // Templates write these as Python does.
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        trimmed => serde_json::from_str(trimmed).unwrap_or_else(|_| text.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The name and arguments of each call, and null for one that is malformed.
    fn calls(text: &str, format: ToolCallFormat) -> Value {
        let tools = [json!({"function": {"name": "a", "parameters": {"properties": {"zip": {"type": "string"}}}}})];
        let summary = |call: ToolCall| call.fault.is_none().then(|| json!([call.name, call.arguments]));
        json!(Vec::from_iter(Action::parse(text.into(), format, &tools).calls.into_iter().map(summary)))
    }

    #[test]
    fn finds_hermes_calls_and_marks_broken_ones() {
        let text = r#"<think><tool_call>no</tool_call></think>So <tool_call>
            {"name": "a", "arguments": {"x": "</tool_call>"}}
            </tool_call><tool_call>{'name': 1}</tool_call><tool_call>{"name": "b", "arguments": "{\"y\": 2}"}"#;
        assert_eq!(calls(text, ToolCallFormat::Hermes), json!([["a", {"x": "</tool_call>"}], null, ["b", {"y": 2}]]));

        for format in ToolCallFormat::ALL {
            let message =
                Action::parse(r#"Wait. <tool_call>{"name": "a"}</tool_call>"#.into(), format, &[]).to_message();
            assert_eq!(message["content"], "Wait.");
            assert_eq!(message["tool_calls"][0]["function"]["name"], "a");
        }
    }

    #[test]
    fn bare_json_is_a_call_only_with_a_name_and_parameters() {
        let read = |text| calls(text, ToolCallFormat::BareJson);
        let two = r#" {"name": "a", "parameters": {"x": 1}}; {"type": "function", "name": "b", "arguments": {}}"#;
        assert_eq!(read(two), json!([["a", {"x": 1}], ["b", {}]]));
        assert_eq!(read(r#"{"name": "a", "parameters": {"x": "#), json!([null]));
        assert_eq!(read(r#"{"name": "Ada", "age": 36}"#), json!([]));
        assert_eq!(calls(two, ToolCallFormat::Hermes), json!([]));
    }

    #[test]
    fn xml_values_are_typed_by_the_schema() {
        let expected = json!([["a", {"zip": "1234", "n": 2, "on": true, "code": "  x\n"}], null]);
        let function = "<tool_call>\n<function=a>\n<parameter=zip>\n1234\n</parameter>\n<parameter=n>\n2\n</parameter>\n\
            <parameter=on>\nTrue\n</parameter>\n<parameter=code>\n  x\n\n</parameter>\n</function>\n</tool_call>\
            <tool_call>\n<function=a>\n<parameter=n>\n2";
        assert_eq!(calls(function, ToolCallFormat::FunctionXml), expected);

        let key_value = "<tool_call>a\n<arg_key>zip</arg_key>\n<arg_value>1234</arg_value><arg_key>n</arg_key>\
            <arg_value>2</arg_value><arg_key>on</arg_key><arg_value>true</arg_value><arg_key>code</arg_key>\
            <arg_value>  x\n</arg_value>\n</tool_call><tool_call>a<arg_key>n</arg_key></tool_call>";
        assert_eq!(calls(key_value, ToolCallFormat::KeyValueXml), expected);
    }
}
