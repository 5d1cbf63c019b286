//! A row's `tools` and `chat_template_kwargs`, which become variables of the chat template.

use anyhow::Result;
use serde_json::{Map, Value};
use tidepool_tokenizer::{Prompt, function_of};

use crate::row::Row;

/// The variables that `row` sets.
pub(crate) fn read(row: &Row<'_>) -> Result<Map<String, Value>> {
    let column = |name| {
        let value = row.find(&[name])?.and_then(|(_, value)| serde_json::from_str(value.get()).ok());
        anyhow::Ok(decoded(value.unwrap_or_default()))
    };
    let mut variables = column("chat_template_kwargs")?.as_object().cloned().unwrap_or_default();
    // A table gives every row the keys of all rows. A null is such a gap, and leaves the config's value in force.
    variables.retain(|_, value| !value.is_null());

    // A list of anything but schemas, such as the names of tools, is for rewards and environments.
    let mut tools = Vec::from_iter(column("tools")?.as_array().into_iter().flatten().cloned().map(decoded));
    if !tools.is_empty() && tools.iter().all(Value::is_object) {
        tools.iter_mut().filter(|tool| is_padded(tool)).for_each(remove_nulls);
        variables.insert("tools".into(), tools.into());
    }
    Ok(variables)
}

/// Removes from each call the null arguments that its tool does not take.
///
/// Arrow pads every call with the arguments of all other calls, and the padding stays when a table is saved as JSON.
pub(crate) fn remove_padded_arguments(conversation: &mut Prompt, variables: &Map<String, Value>) {
    let (Prompt::Messages(messages), Some(Value::Array(tools))) = (conversation, variables.get("tools")) else {
        return;
    };
    let calls = messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut()).flatten();
    for call in calls {
        let Some(tool) = tools.iter().map(function_of).find(|tool| tool["name"] == function_of(call)["name"]) else {
            continue;
        };
        let path = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
        if let Some(Value::Object(arguments)) = call.pointer_mut(path) {
            arguments.retain(|name, value| !value.is_null() || tool["parameters"]["properties"].get(name).is_some());
        }
    }
}

/// No schema has a null for a parameter, so one that does has been padded.
fn is_padded(tool: &Value) -> bool {
    function_of(tool)["parameters"]["properties"].as_object().is_some_and(|all| all.values().any(Value::is_null))
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

/// The value that a string holds as JSON, which is how tables avoid that padding.
fn decoded(value: Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}
