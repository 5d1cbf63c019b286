//! Calls that are written as XML. Nothing in a value is escaped, so a value ends at its own closing tag.

use serde_json::{Map, Value};

use super::argument_types::typed_argument;
use super::format::{CLOSE, KEY_CLOSE, KEY_OPEN, VALUE_CLOSE, VALUE_OPEN};
use super::{Reading, ToolCall};

const PARAMETER_OPEN: &str = "<parameter=";

/// An argument as the model wrote it.
struct Argument<'a> {
    key: &'a str,
    value: &'a str,
}

/// Reads `<function=NAME><parameter=KEY>VALUE</parameter></function>` and the call's closing tag.
pub(super) fn read_function<'a>(text: &'a str, tools: &[Value]) -> Reading<'a> {
    read_well_formed_function(text, tools).unwrap_or_else(|| Reading::malformed(text, CLOSE))
}

/// Reads `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` and the call's closing tag.
pub(super) fn read_key_value<'a>(text: &'a str, tools: &[Value]) -> Reading<'a> {
    read_well_formed_key_value(text, tools).unwrap_or_else(|| Reading::malformed(text, CLOSE))
}

fn read_well_formed_function<'a>(text: &'a str, tools: &[Value]) -> Option<Reading<'a>> {
    let (name, mut rest) = after_tag(text, "<function=")?.split_once('>')?;
    let mut arguments = Vec::new();
    while let Some(parameter) = after_tag(rest, PARAMETER_OPEN) {
        let (key, after_key) = parameter.split_once('>')?;
        let (value, after_value) = after_key.split_once("</parameter>")?;
        // A value that was left open has run on into the next argument.
        if value.contains(PARAMETER_OPEN) {
            return None;
        }
        // The value is on lines of its own. Any further blank lines are part of it.
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.push(Argument { key, value });
        rest = after_value;
    }
    let after_function = after_tag(rest, "</function>")?;
    // `</function>` shows that the call is whole, so the text may end there.
    let rest = if after_function.trim().is_empty() { "" } else { after_tag(after_function, CLOSE)? };
    Some(Reading::of_call(to_call(name, &arguments, tools)?, rest))
}

fn read_well_formed_key_value<'a>(text: &'a str, tools: &[Value]) -> Option<Reading<'a>> {
    let (name, mut rest) = text.split_at(text.find('<')?);
    let mut arguments = Vec::new();
    while let Some(pair) = after_tag(rest, KEY_OPEN) {
        let (key, after_key) = pair.split_once(KEY_CLOSE)?;
        let (value, after_value) = after_tag(after_key, VALUE_OPEN)?.split_once(VALUE_CLOSE)?;
        // A value that was left open has run on into the next argument.
        if value.contains(VALUE_OPEN) {
            return None;
        }
        arguments.push(Argument { key, value });
        rest = after_value;
    }
    // Only the closing tag shows that the call was not cut off between two arguments.
    let rest = after_tag(rest, CLOSE)?;
    Some(Reading::of_call(to_call(name, &arguments, tools)?, rest))
}

/// What follows `tag`, if `text` begins with it after any white space.
pub(super) fn after_tag<'a>(text: &'a str, tag: &str) -> Option<&'a str> {
    text.trim_start().strip_prefix(tag)
}

/// It is `None` if the name or a key is malformed, or if a key is given twice.
fn to_call(name: &str, arguments: &[Argument<'_>], tools: &[Value]) -> Option<ToolCall> {
    let name = checked_name(name)?;
    let mut by_key = Map::new();
    for argument in arguments {
        let key = checked_name(argument.key)?;
        let earlier_value = by_key.insert(key.into(), typed_argument(argument.value, tools, name, key));
        if earlier_value.is_some() {
            return None;
        }
    }
    Some(ToolCall::new(name, by_key.into()))
}

/// The name of a tool or of a parameter, trimmed. It is `None` if it is empty, or runs on into another line or tag.
pub(super) fn checked_name(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|name| !name.is_empty() && !name.contains(['<', '\n']))
}
