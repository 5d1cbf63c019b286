//! Chooses the chat template, and gives it the variables that transformers gives it.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tidepool_config::{Data, input_error, setting_error};

use super::conversation::spell_out_tools;
use super::jinja::{self, Template};
use super::settings::TokenizerSettings;
use crate::ModelSource;
use crate::quote::quote;
use crate::source::read_text;

const ARGS_SETTING: &str = "data.chat_template_args";

/// A compiled template with everything but the messages bound.
#[derive(Clone)]
pub(super) struct ChatTemplate {
    template: Arc<Template>,
    /// Where the template came from, for messages.
    origin: String,
    variables: Map<String, Value>,
    /// If not, tools are described in plain messages.
    knows_tools: bool,
}

impl ChatTemplate {
    /// The user's template, or else the model's, if there is either.
    pub fn load(source: &ModelSource, settings: &TokenizerSettings, data: &Data) -> Result<Option<Self>> {
        let args = &data.chat_template_args;
        let Some((text, origin)) = find(source, settings, data)? else {
            if args.is_empty() {
                return Ok(None);
            }
            let model = source.name();
            return Err(setting_error!(
                ARGS_SETTING,
                "the model {model} has no chat template to take these; remove them, or set data.chat_template"
            ));
        };
        let template = Template::compile(&text).map_err(|error| {
            let cause = jinja::describe(&error);
            input_error!("the chat template in {origin} is not valid: {cause}; correct it, or set data.chat_template")
        })?;

        if let Some(name) = ["messages", "add_generation_prompt"].into_iter().find(|name| args.contains_key(*name)) {
            return Err(setting_error!(ARGS_SETTING, "Tidepool sets `{name}` itself; remove it"));
        }
        for name in args.keys().filter(|name| *name != "tools" && !mentions(&text, name)) {
            tracing::warn!("{ARGS_SETTING}: {} has no effect, because {origin} never uses it", quote(name));
        }
        if !data.chat && (data.chat_template.is_some() || !args.is_empty()) {
            tracing::warn!("data.chat is false, so the chat template settings affect only lists of messages");
        }

        let mut variables: Map<_, _> =
            settings.special_tokens().map(|(name, text)| (name.into(), text.into())).collect();
        let fixed = [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", json!(true))];
        variables.extend(fixed.map(|(name, value)| (name.into(), value)));
        variables.extend(args.clone());
        Ok(Some(Self { template: Arc::new(template), origin, variables, knows_tools: mentions(&text, "tools") }))
    }

    /// The same, with more variables.
    pub fn with(&self, variables: &Map<String, Value>) -> Self {
        let mut template = self.clone();
        template.variables.extend(variables.clone());
        template
    }

    /// The text of `messages`, followed by the opening of the assistant's turn.
    pub fn render(&self, messages: &[Value]) -> Result<String> {
        self.render_with(self.variables.clone(), messages)
    }

    /// The text of `messages` alone.
    pub fn render_closed(&self, messages: &[Value]) -> Result<String> {
        let mut variables = self.variables.clone();
        variables.insert("add_generation_prompt".into(), false.into());
        self.render_with(variables, messages)
    }

    fn render_with(&self, mut variables: Map<String, Value>, messages: &[Value]) -> Result<String> {
        let spelled_out = variables["tools"]
            .as_array()
            .filter(|tools| !self.knows_tools && !tools.is_empty())
            .map(|tools| spell_out_tools(tools, messages));
        variables.insert("messages".into(), spelled_out.as_deref().unwrap_or(messages).iter().map(normalize).collect());
        self.template.render(&variables).map_err(|error| {
            let (origin, cause) = (&self.origin, jinja::describe(&error));
            input_error!("the chat template in {origin} failed: {cause}; change the prompt, or set data.chat_template")
        })
    }
}

/// The template's text and origin.
fn find(source: &ModelSource, settings: &TokenizerSettings, data: &Data) -> Result<Option<(String, String)>> {
    if let Some(path) = &data.chat_template {
        let text = read_text(path).map_err(|error| setting_error!("data.chat_template", "{error}"))?;
        return Ok(Some((text, path.display().to_string())));
    }
    if let Some(text) = source.text("chat_template.jinja")? {
        return Ok(Some((text, format!("chat_template.jinja of {}", source.name()))));
    }
    let origin = format!("tokenizer_config.json of {}", source.name());
    let text = match &settings.config["chat_template"] {
        Value::Null => return Ok(None),
        Value::Array(templates) => {
            let named = |name| templates.iter().find(|entry| entry["name"] == name)?["template"].as_str();
            let for_tools = named("tool_use").filter(|_| data.chat_template_args.contains_key("tools"));
            for_tools.or_else(|| named("default"))
        }
        single => single.as_str(),
    };
    let text = text.ok_or_else(|| {
        input_error!("{origin} has no default chat template; save the one to use in a file and set data.chat_template")
    })?;
    Ok(Some((text.into(), origin)))
}

fn mentions(template: &str, name: &str) -> bool {
    template.split(|character: char| !character.is_alphanumeric() && character != '_').any(|word| word == name)
}

/// Drops null fields, and offers reasoning under each name that templates look for, as transformers does.
fn normalize(message: &Value) -> Value {
    let mut message = message.clone();
    if let Some(fields) = message.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
        let reasoning = ["reasoning_content", "thinking", "reasoning"].iter().find_map(|name| fields.get(*name));
        if let Some(reasoning) = reasoning.cloned() {
            fields.entry("thinking").or_insert_with(|| reasoning.clone());
            fields.insert("reasoning_content".into(), reasoning);
        }
    }
    message
}
