//! Makes an example of a row in TRL's, verl's or GSM8K's layout.

use std::sync::Arc;

use anyhow::Result;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tidepool_config::{Data, Schema, Source, input_error, setting_error};

use super::row::Row;
use super::{Example, Prompt};
use crate::formats::{cause, folded};
use crate::tokenizer::jinja::{Template, describe};

/// The names that are tried in turn when a column's setting is left at its default.
const PROMPTS: [&str; 3] = ["prompt", "question", "problem"];
const ANSWERS: [&str; 4] = ["reward_model.ground_truth", "answer", "ground_truth", "solution"];
const COMPLETIONS: [&str; 4] = ["completion", "response", "solution", "answer"];

/// How the rows of one source are read.
pub(super) struct Layout<'a> {
    schema: Schema,
    prompts: Vec<String>,
    pub answers: Vec<String>,
    completions: Vec<String>,
    template: Option<Template>,
    system_prompt: Option<&'a String>,
    name: Option<Arc<str>>,
}

impl<'a> Layout<'a> {
    pub fn new(schema: Schema, source: &'a Source, data: &'a Data, setting: &str) -> Result<Self> {
        let names = |own: Option<&String>, shared: &String, default: &str, usual: &[&str]| match own.unwrap_or(shared) {
            name if name == default => usual.iter().map(|&name| name.into()).collect(),
            name => vec![name.clone()],
        };
        let compile = |text: &String| {
            let section = if source.prompt_template.is_some() { setting } else { "data" };
            let fault = |problem: &str| setting_error!(format!("{section}.prompt_template"), "{problem}");
            if !text.contains("{{") {
                return Err(fault("names no column, so every prompt would be the same; write one as `{{ question }}`"));
            }
            Template::compile_strict(text).map_err(|error| fault(&format!("is not valid Jinja: {}", describe(&error))))
        };
        Ok(Self {
            schema,
            prompts: names(source.prompt_column.as_ref(), &data.prompt_column, "prompt", &PROMPTS),
            answers: names(source.answer_column.as_ref(), &data.answer_column, "answer", &ANSWERS),
            completions: names(None, &data.completion_column, "completion", &COMPLETIONS),
            template: source.prompt_template.as_ref().or(data.prompt_template.as_ref()).map(compile).transpose()?,
            system_prompt: source
                .system_prompt
                .as_ref()
                .or(data.system_prompt.as_ref())
                .filter(|text| !text.is_empty()),
            name: source.name.as_deref().map(Into::into),
        })
    }

    /// The columns that may hold prompts or responses, folded.
    pub fn text_columns(&self) -> Vec<String> {
        let others = match self.schema {
            Schema::Rollouts => Vec::new(),
            Schema::Preferences => vec!["chosen", "rejected"],
            _ => self.completions.iter().map(String::as_str).chain(["messages", "text"]).collect(),
        };
        self.prompts.iter().map(String::as_str).chain(others).map(folded).collect()
    }

    /// `file_name` is its source's name, if neither the config nor the row gives one.
    pub fn example(&self, row: Row<'_>, file_name: &Arc<str>) -> Result<Example> {
        let no_prompt = || {
            let empty = self.prompts.iter().find(|name| row.names().any(|column| folded(column) == **name));
            row.lacks("data.prompt_column", empty.unwrap_or(&self.prompts[0]))
        };
        let (own, mut answer) = (turns(&row, &self.prompts)?, None);
        let is_conversation = matches!(own, Some(Prompt::Messages(_)));
        let asked = self.apply_template(&row, own)?;
        let (prompt, responses) = match self.schema {
            Schema::Rollouts => {
                answer = row.find(&self.answers)?;
                (asked.ok_or_else(no_prompt)?, Vec::new())
            }
            Schema::Preferences => {
                let side = |column| turns(&row, &[column])?.ok_or_else(|| row.lacks("a row of preferences", column));
                let mut pair = vec![side("chosen")?, side("rejected")?];
                // Whole conversations have their prompt in them, whatever a string beside them says.
                let are_whole = pair.iter().all(|side| side.as_messages("assistant")[0]["role"] != "assistant");
                let shared = (asked.is_none() || (are_whole && !is_conversation && self.template.is_none()))
                    .then(|| take_shared_start(&mut pair));
                (shared.flatten().or(asked).ok_or_else(no_prompt)?, pair)
            }
            _ if row.find(&["label"])?.is_some_and(|(_, label)| label.get() == "false") => {
                return Err(input_error!(
                    "{}: its `label` is false, and it would be learned as a demonstration; remove such rows",
                    row.origin
                ));
            }
            // The usual other names of a completion count for less than a whole text, and one that the user gave for more.
            _ => match (turns(&row, &self.completions[..1])?, turns(&row, &["messages", "text"])?) {
                (None, Some(whole)) if self.completions.len() > 1 => (whole, Vec::new()),
                _ => {
                    let setting = if self.completions.len() > 1 {
                        "there is no `messages` or `text`, and data.completion_column"
                    } else {
                        "data.completion_column"
                    };
                    let response =
                        turns(&row, &self.completions)?.ok_or_else(|| row.lacks(setting, &self.completions[0]))?;
                    (asked.ok_or_else(no_prompt)?, vec![response])
                }
            },
        };
        let is_plain_text =
            self.schema != Schema::Rollouts && responses.is_empty() && matches!(prompt, Prompt::Text(_));
        let answers = answer
            .map(|(column, value)| parse_answers(value).map_err(|error| row.unusable(column, value, &cause(&error))));
        let own_name =
            row.find(&["data_source"])?.and_then(|(_, value)| serde_json::from_str::<String>(value.get()).ok());
        let mut example = Example {
            prompt,
            answers: answers.transpose()?.unwrap_or_default(),
            responses,
            source: self.name.clone().or(own_name.map(Into::into)).unwrap_or_else(|| file_name.clone()),
            stored_answer: whole_if_possible(answer.map_or("null", |(_, value)| value.get())).into(),
            row: if self.schema == Schema::Rollouts { row.text } else { "{}" }.into(),
            variables: template_variables(&row)?,
            origin: row.origin,
            is_conversation,
        };
        if let Some(text) = self.system_prompt.filter(|_| !is_plain_text) {
            add_system_prompt(&mut example, text);
        }
        Ok(example)
    }

    /// The template gives the user's last message. In it, `prompt` is what that message was.
    fn apply_template(&self, row: &Row<'_>, own: Option<Prompt>) -> Result<Option<Prompt>> {
        let Some(template) = &self.template else { return Ok(own) };
        let mut columns: Map<String, Value> =
            serde_json::from_str(row.text).map_err(|error| input_error!("{}: {}", row.origin, cause(&error)))?;
        for (name, value) in columns.clone() {
            columns.entry(folded(&name)).or_insert(value);
        }
        columns.extend(own.as_ref().map(|prompt| ("prompt".into(), prompt.text().into())));
        let text = template.render(&columns).map_err(|error| {
            let names = Vec::from_iter(row.names().take(30).map(crate::quote::quote)).join(", ");
            input_error!(
                "{}: the prompt template failed: {}; the row has the columns {names}",
                row.origin,
                describe(&error)
            )
        })?;
        Ok(Some(match own {
            Some(Prompt::Messages(mut messages)) => {
                messages.last_mut().expect("a prompt has a message")["content"] = text.into();
                Prompt::Messages(messages)
            }
            _ => Prompt::Text(text),
        }))
    }
}

fn turns(row: &Row<'_>, names: &[impl AsRef<str>]) -> Result<Option<Prompt>> {
    let parse = |(column, value): (&str, &RawValue)| match value.get().as_bytes() {
        [b'-' | b'0'..=b'9', ..] => Ok(Prompt::Text(whole_if_possible(value.get()))),
        _ => serde_json::from_str(value.get()).map_err(|error| row.unusable(column, value, &cause(&error))),
    };
    row.find(names)?.map(parse).transpose()
}

/// TRL's `tools` and `chat_template_kwargs`, either of which may be JSON in a string.
fn template_variables(row: &Row<'_>) -> Result<Option<Arc<Map<String, Value>>>> {
    let read = |name| {
        let value = row.find(&[name])?.and_then(|(_, value)| serde_json::from_str::<Value>(value.get()).ok());
        anyhow::Ok(value.map(|value| value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)))
    };
    let mut variables = read("chat_template_kwargs")?.and_then(|value| value.as_object().cloned()).unwrap_or_default();
    let are_schemas =
        |tools: &Value| tools.as_array().is_some_and(|tools| !tools.is_empty() && tools.iter().all(Value::is_object));
    variables.extend(read("tools")?.filter(are_schemas).map(|tools| ("tools".into(), tools)));
    Ok((!variables.is_empty()).then(|| Arc::new(variables)))
}

fn add_system_prompt(example: &mut Example, text: &str) {
    let (system, own) = (json!({"role": "system", "content": text}), example.prompt.as_messages("user"));
    if own[0]["role"] == "system" {
        return;
    }
    for response in &mut example.responses {
        if let Prompt::Messages(messages) = response
            && messages.starts_with(&own)
        {
            messages.insert(0, system.clone());
        }
    }
    example.prompt = Prompt::Messages([vec![system], own].concat());
}

/// Splits off the prompt of two whole texts or conversations, which is the words or messages that they share.
fn take_shared_start(pair: &mut [Prompt]) -> Option<Prompt> {
    if let [Prompt::Text(chosen), Prompt::Text(rejected)] = pair {
        let same = chosen.char_indices().zip(rejected.chars()).take_while(|((_, a), b)| a == b);
        let end = same.filter(|(_, character)| character.is_whitespace()).last()?.0.0;
        rejected.drain(..end);
        return (end > 0).then(|| Prompt::Text(chosen.drain(..end).collect()));
    }
    let [Prompt::Messages(chosen), Prompt::Messages(rejected)] = pair else { return None };
    let most = chosen.len().min(rejected.len()) - 1;
    let shared = chosen.iter().zip(&*rejected).take(most).take_while(|(a, b)| a == b).count();
    rejected.drain(..shared);
    (shared > 0).then(|| Prompt::Messages(chosen.drain(..shared).collect()))
}

/// Only a reward of the user's own can make sense of an object, so that stays JSON.
fn parse_answers(value: &RawValue) -> serde_json::Result<Vec<String>> {
    Ok(match value.get().as_bytes() {
        b"null" => Vec::new(),
        [b'"', ..] => vec![serde_json::from_str(value.get())?],
        [b'[', ..] => {
            let items: Vec<&RawValue> = serde_json::from_str(value.get())?;
            items.into_iter().map(parse_answers).collect::<Result<Vec<_>, _>>()?.concat()
        }
        _ => vec![whole_if_possible(value.get())],
    })
}

/// A column of integers with a gap in it is saved as floats.
fn whole_if_possible(number: &str) -> String {
    number.strip_suffix(".0").unwrap_or(number).into()
}
