//! `tool_choice`: whether a reply may call a tool, or has to.

use anyhow::Result;
use serde_json::Value;
use tidepool_config::input_error;

/// What a request demands of the reply's calls.
#[derive(Default, PartialEq)]
pub(super) enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The reply is text, whatever it says.
    None,
    /// The reply starts as a call: of the tool with this name, or else of any.
    Call(Option<String>),
}

impl ToolChoice {
    /// Reads the field `choice` of a request that has `tools`.
    pub fn read(choice: Option<&Value>, tools: &[Value]) -> Result<Self> {
        let Some(choice) = choice else { return Ok(Self::Auto) };
        let names = Vec::from_iter(tools.iter().filter_map(name_of));
        match (choice.as_str(), name_of(choice), &names[..]) {
            (Some("auto"), ..) => Ok(Self::Auto),
            (Some("none"), ..) => Ok(Self::None),
            (Some("required"), _, []) => Err(input_error!("`tool_choice` demands a call, and there are no `tools`")),
            (Some("required"), _, &[only]) => Ok(Self::Call(Some(only.into()))),
            (Some("required"), ..) => Ok(Self::Call(None)),
            (_, Some(name), _) if names.contains(&name) => Ok(Self::Call(Some(name.into()))),
            (_, Some(name), _) => Err(input_error!("`tool_choice` names {name:?}, which is not among `tools`")),
            _ => Err(input_error!(
                r#"`tool_choice` must be "auto", "none", "required" or {{"type": "function", "function": {{"name": ...}}}}"#
            )),
        }
    }
}

fn name_of(tool: &Value) -> Option<&str> {
    tool.get("function").unwrap_or(tool)["name"].as_str()
}
