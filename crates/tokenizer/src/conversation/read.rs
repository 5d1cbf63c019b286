//! Reads a message as transformers, OpenAI or ShareGPT stores it.

use serde_json::{Map, Value};
use tidepool_image::is_image_part;
use tidepool_quote::quote;

use super::{Call, IMAGE_MARK, Message, REASONING_FIELDS, Role};
use crate::python_json;

/// The fields by which OpenAI and others keep a turn out of the loss.
const WEIGHT_FIELDS: [&str; 2] = ["weight", "step_loss_mask"];
/// ShareGPT's role for a message whose text is a tool call, or a list of them.
const CALL_ROLE: &str = "function_call";
const USUAL_FORM: &str = r#"write it as {"role": "user", "content": "..."}"#;

/// What is wrong with a message, as the rest of a sentence that begins "message 3".
type Problem = String;

impl Message {
    /// An assistant's message comes back as learned, unless its weight is 0.
    pub fn read(message: &Value) -> Result<Self, Problem> {
        let mut fields = message.as_object().cloned().unwrap_or_default();
        fields.retain(|_, value| !value.is_null());
        let Some(Value::String(role_name)) = take_first(&mut fields, &["role", "from"]) else {
            return Err(format!("has no `role` text; {USUAL_FORM}"));
        };
        let mut message = Self::new(Role::named(&role_name), "");

        let mut content = take_first(&mut fields, &["content", "value"]);
        let mut calls = take_first(&mut fields, &["tool_calls", "function_call"]);
        if role_name == CALL_ROLE && calls.is_none() {
            calls = content.take();
        }
        message.calls = calls.map(read_calls).transpose()?.unwrap_or_default();
        for field in REASONING_FIELDS {
            // A field that is not text, such as `thinking: true`, is a switch for the template.
            if let Some(text) = fields.get(field).and_then(Value::as_str).map(String::from) {
                message.reasoning = message.reasoning.or((!text.is_empty()).then_some(text));
                fields.shift_remove(field);
            }
        }
        // A list of no parts says nothing, as null does.
        content.take_if(|content| message.role != Role::Tool && content.as_array().is_some_and(Vec::is_empty));
        match content {
            Some(content) => message.set_content(content)?,
            None if message.calls.is_empty() && message.reasoning.is_none() => {
                return Err(format!("has no `content` text; {USUAL_FORM}"));
            }
            None => {}
        }
        message.is_learned = message.role == Role::Assistant && has_weight(&fields)?;
        message.other_fields = fields;
        Ok(message)
    }

    fn set_content(&mut self, content: Value) -> Result<(), Problem> {
        let is_text_part = |part: &Value| part["text"].is_string() && part["type"].is_string();
        let are_parts =
            |all: &[Value]| all.iter().any(is_text_part) || (!all.is_empty() && all.iter().all(is_image_part));
        match content {
            Value::String(text) => self.content = text,
            Value::Array(parts) if self.role != Role::Tool || are_parts(&parts) => {
                parts.iter().try_for_each(|part| self.add_part(part))?;
            }
            Value::Number(number) => self.content = number.to_string(),
            // A tool's result may be any JSON.
            result if self.role == Role::Tool => {
                self.content = python_json::dumps(&result);
                self.is_structured = true;
            }
            _ => return Err(format!("has no `content` text; {USUAL_FORM}")),
        }
        Ok(())
    }

    fn add_part(&mut self, part: &Value) -> Result<(), Problem> {
        let kind = part["type"].as_str().unwrap_or("text");
        let text = [part, &part["text"], &part[kind]].into_iter().find_map(Value::as_str);
        match (kind, text) {
            _ if is_image_part(part) => self.content += IMAGE_MARK,
            ("text" | "input_text" | "output_text", Some(text)) => self.content += text,
            ("thinking" | "reasoning", Some(text)) => *self.reasoning.get_or_insert_default() += text,
            _ => {
                return Err(format!(
                    "has a part that is not text or an image, {}; remove it",
                    quote(&part.to_string())
                ));
            }
        }
        Ok(())
    }
}

impl Role {
    /// Letter case and punctuation around the name do not count.
    fn named(name: &str) -> Self {
        match name.trim_matches(|character: char| !character.is_alphanumeric()).to_lowercase().as_str() {
            "system" => Self::System,
            "developer" => Self::Developer,
            "user" | "human" => Self::User,
            "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" | CALL_ROLE => Self::Assistant,
            "tool" | "function" | "function_response" | "observation" => Self::Tool,
            _ => Self::Other(name.into()),
        }
    }
}

fn take_first(fields: &mut Map<String, Value>, names: &[&str]) -> Option<Value> {
    names.iter().find_map(|name| fields.shift_remove(*name))
}

fn has_weight(fields: &Map<String, Value>) -> Result<bool, Problem> {
    for name in WEIGHT_FIELDS {
        let Some(weight) = fields.get(name) else { continue };
        let number = decoded(weight.clone());
        match number.as_f64().or(number.as_bool().map(f64::from)) {
            Some(0.0) => return Ok(false),
            Some(1.0) => {}
            _ => return Err(format!("has the `{name}` {}; make it 0 or 1", quote(&weight.to_string()))),
        }
    }
    Ok(true)
}

fn read_calls(calls: Value) -> Result<Vec<Call>, Problem> {
    match decoded(calls) {
        Value::Array(calls) => calls.into_iter().map(read_call).collect(),
        Value::Null => Ok(Vec::new()),
        call => Ok(vec![read_call(call)?]),
    }
}

fn read_call(call: Value) -> Result<Call, Problem> {
    let call = decoded(call);
    let function = call.get("function").filter(|function| function.is_object()).unwrap_or(&call);
    let Some(name) = function["name"].as_str() else {
        return Err(format!("has a tool call with no `name`, {}", quote(&call.to_string())));
    };
    let stored_arguments = function.get("arguments").unwrap_or(&function["parameters"]);
    let arguments = match decoded(stored_arguments.clone()) {
        Value::Object(arguments) => arguments,
        Value::Null => Map::new(),
        _ => {
            let shown = quote(&stored_arguments.to_string());
            return Err(format!("calls {} with {shown}; write its `arguments` as a JSON object", quote(name)));
        }
    };
    let mut other_fields = call.as_object().cloned().unwrap_or_default();
    other_fields.retain(|field, value| {
        !value.is_null() && !["function", "name", "arguments", "parameters"].contains(&&**field)
    });
    Ok(Call { name: name.into(), arguments, other_fields })
}

/// The value that a string holds as JSON, as in OpenAI's logs. A blank string holds null.
fn decoded(value: Value) -> Value {
    match value.as_str() {
        Some(text) if text.trim().is_empty() => Value::Null,
        Some(text) => serde_json::from_str(text).unwrap_or(value),
        None => value,
    }
}
