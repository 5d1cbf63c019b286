//! Gives an argument of an XML call its type. XML does not quote strings, so only the tool's schema tells the string
//! `2` from the number.

use serde_json::Value;

use super::function_of;

/// The most schemas that are looked at for one parameter. A schema may refer to itself.
const MOST_SCHEMAS: usize = 256;

/// The value that `text` stands for, as the argument `key` of the tool called `tool_name`.
pub(super) fn typed_argument(text: &str, tools: &[Value], tool_name: &str, key: &str) -> Value {
    let function = tools.iter().map(function_of).find(|function| function["name"] == tool_name);
    let parameters = function.map_or(&Value::Null, |function| &function["parameters"]);
    let types = allowed_types(parameters, key);
    let Some(literal) = read_literal(text.trim()) else { return text.into() };

    let is_allowed = types.contains(&type_of(&literal)) || (literal.is_number() && types.contains(&"number"));
    // Quotes around a string are part of it, since templates write strings without any.
    let stays_text = types.contains(&"string") && (literal.is_string() || !is_allowed);
    if stays_text { text.into() } else { literal }
}

/// The value that `text` spells in JSON, or as one of the Python constants that templates write.
fn read_literal(text: &str) -> Option<Value> {
    match text {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        _ => serde_json::from_str(text).ok(),
    }
}

/// The names of the JSON types that the schema `parameters` allows for `key`. There are none if it does not say.
fn allowed_types<'a>(parameters: &'a Value, key: &str) -> Vec<&'a str> {
    let mut types = Vec::new();
    let mut unread = vec![&parameters["properties"][key]];
    for _ in 0..MOST_SCHEMAS {
        let Some(schema) = unread.pop() else { break };
        types.extend(schema["type"].as_str());
        types.extend(items(&schema["type"]).filter_map(Value::as_str));
        for choice in items(&schema["enum"]).chain(schema.get("const")) {
            types.push(type_of(choice));
        }
        if schema["nullable"] == true {
            types.push("null");
        }
        for keyword in ["anyOf", "oneOf", "allOf"] {
            unread.extend(items(&schema[keyword]));
        }
        let reference = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
        unread.extend(reference.and_then(|pointer| parameters.pointer(pointer)));
    }
    types
}

/// The items of `list`, or none if it is not a list.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The name that JSON Schema gives the type of `value`.
fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
