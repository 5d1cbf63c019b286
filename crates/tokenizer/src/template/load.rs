//! Chooses the chat template, and gives it the variables that transformers gives it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::ZonedDateTime;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use serde_json::{Map, Value, json};
use tidepool_config::{Data, input_error, setting_error};
use tidepool_hub::{ModelSource, read_text};
use tidepool_quote::quote;

use super::dialect::{Dialect, PROBE_QUESTION};
use super::probe::learn_dialect;
use super::{ChatTemplate, CompiledTemplate, Ending, TemplateOverLimit};
use crate::conversation::{Message, Role};
use crate::jinja::{self, Template, mentions};

const ARGS_SETTING: &str = "data.chat_template_args";
const DEFAULT_NAME: &str = "default";
const TOOL_USE_NAME: &str = "tool_use";

/// A template that has not been compiled.
struct TemplateText {
    text: String,
    origin: String,
}

/// This moment, as a value for `data.template_date`.
pub fn current_date() -> String {
    format!("{:.0}", ZonedDateTime::now().datetime())
}

impl ChatTemplate {
    /// The user's template, or else the model's, if there is either. `variables` are the special tokens, by name.
    pub fn load(
        model: &ModelSource,
        config: &Value,
        mut variables: Map<String, Value>,
        data: &Data,
    ) -> Result<Option<Self>> {
        let args = &data.chat_template_args;
        let date = data.template_date.as_deref().map(parse_date).transpose()?;
        let mut by_name = find(model, config, data)?;
        if by_name.is_empty() && args.is_empty() {
            return Ok(None);
        } else if by_name.is_empty() {
            let model = model.name();
            return Err(setting_error!(
                ARGS_SETTING,
                "the model {model} has no chat template to take these; remove them, or set data.chat_template"
            ));
        }
        let mut for_tools = by_name.remove(TOOL_USE_NAME);
        let usual = for_tools.take_if(|_| args.contains_key("tools")).or(by_name.remove(DEFAULT_NAME));
        let usual = usual.ok_or_else(|| {
            let model = model.name();
            input_error!(
                "{model} has no default chat template; save the one to use in a file and set data.chat_template"
            )
        })?;
        check_arguments(&usual, data)?;

        let fixed = [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", json!(true))];
        variables.extend(fixed.map(|(name, value)| (name.into(), value)));
        variables.extend(args.clone());
        let compile = |template: TemplateText| template.compile(&variables, date.clone());
        let source = compile(usual)?;
        let source_for_tools = for_tools.map(compile).transpose()?;
        Ok(Some(Self { source, source_for_tools, variables }))
    }
}

impl TemplateText {
    fn compile(self, variables: &Map<String, Value>, date: Option<ZonedDateTime>) -> Result<CompiledTemplate> {
        let Self { text, origin } = self;
        let jinja = Template::compile(&text, date).map_err(|error| {
            let cause = jinja::describe(&error);
            input_error!("the chat template in {origin} is not valid: {cause}; correct it, or set data.chat_template")
        })?;
        let source = CompiledTemplate {
            jinja: Arc::new(jinja),
            origin: origin.into(),
            dialect: Arc::new(Dialect::assumed(&text)),
        };
        let unprobed = ChatTemplate { source: source.clone(), source_for_tools: None, variables: variables.clone() };
        // The probes pass over errors, so each would run into the same limit again.
        if let Err(error) = unprobed.render(&[Message::new(Role::User, PROBE_QUESTION)], Ending::GenerationPrompt)
            && error.is::<TemplateOverLimit>()
        {
            return Err(error);
        }
        Ok(CompiledTemplate { dialect: Arc::new(learn_dialect(unprobed)), ..source })
    }
}

/// The templates by name. As in transformers, files of their own replace all that are in `tokenizer_config.json`.
fn find(model: &ModelSource, config: &Value, data: &Data) -> Result<BTreeMap<String, TemplateText>> {
    let mut by_name = BTreeMap::new();
    if let Some(path) = &data.chat_template {
        let text = read_text(path).map_err(|error| setting_error!("data.chat_template", "{error}"))?;
        by_name.insert(DEFAULT_NAME.into(), TemplateText { text, origin: path.display().to_string() });
        return Ok(by_name);
    }

    let in_file = |text: String, file: &str| TemplateText { text, origin: format!("{file} of {}", model.name()) };
    if let Some(text) = model.text("chat_template.jinja")? {
        by_name.insert(DEFAULT_NAME.into(), in_file(text, "chat_template.jinja"));
    }
    for (name, path) in model.additional_chat_templates()? {
        let file = format!("additional_chat_templates/{name}.jinja");
        by_name.insert(name, in_file(read_text(&path)?, &file));
    }
    if !by_name.is_empty() {
        return Ok(by_name);
    }

    if let Some(text) = model.processor_chat_template()? {
        by_name.insert(DEFAULT_NAME.into(), in_file(text, "chat_template.json"));
        return Ok(by_name);
    }

    let named: Vec<(&str, &Value)> = match &config["chat_template"] {
        Value::Null => Vec::new(),
        Value::Array(list) => {
            list.iter().map(|entry| (entry["name"].as_str().unwrap_or_default(), &entry["template"])).collect()
        }
        Value::Object(map) => map.iter().map(|(name, text)| (name.as_str(), text)).collect(),
        single => vec![(DEFAULT_NAME, single)],
    };
    for (name, text) in named {
        let text = text.as_str().ok_or_else(|| {
            input_error!(
                "`chat_template` in tokenizer_config.json of {} is not text; set data.chat_template",
                model.name()
            )
        })?;
        by_name.insert(name.into(), in_file(text.into(), "tokenizer_config.json"));
    }
    Ok(by_name)
}

fn check_arguments(TemplateText { text, origin }: &TemplateText, data: &Data) -> Result<()> {
    let args = &data.chat_template_args;
    if let Some(name) = ["messages", "add_generation_prompt"].into_iter().find(|name| args.contains_key(*name)) {
        return Err(setting_error!(ARGS_SETTING, "Tidepool sets `{name}` itself; remove it"));
    }
    for name in args.keys().filter(|name| *name != "tools" && !mentions(text, name)) {
        tracing::warn!("{ARGS_SETTING}: {} has no effect, because {origin} never uses it", quote(name));
    }
    if !data.chat && (data.chat_template.is_some() || !args.is_empty()) {
        tracing::warn!("data.chat is false, so the chat template settings affect only lists of messages");
    }
    Ok(())
}

/// The date is read as UTC, so that it prints alike on every machine.
fn parse_date(text: &str) -> Result<ZonedDateTime> {
    text.parse::<DateTime>()
        .and_then(|date| date.to_zoned_datetime(TimeZone::UTC))
        .map_err(|_| setting_error!("data.template_date", "{} is not a date; write it as `2026-03-14`", quote(text)))
}
