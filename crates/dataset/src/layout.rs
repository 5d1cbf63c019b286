//! Makes an example of a row in the layout of TRL, verl, GSM8K, ShareGPT or Alpaca.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tidepool_config::{Data, Schema, Source, input_error, setting_error};
use tidepool_image::is_image_part;
use tidepool_tokenizer::jinja::{Template, describe, mentions};
use tidepool_tokenizer::{Message, Prompt, question_index};

use crate::formats::{folded, json_error_cause, untagged};
use crate::images::ImageColumn;
use crate::row::Row;
use crate::store::StoredRow;
use crate::{Example, variables};

/// The names that are tried in turn when a column's setting is left at its default.
const PROMPTS: [&str; 3] = ["prompt", "question", "problem"];
const ANSWERS: [&str; 4] = ["reward_model.ground_truth", "answer", "ground_truth", "solution"];
const COMPLETIONS: [&str; 4] = ["completion", "response", "solution", "answer"];
const SYSTEM_PROMPTS: [&str; 2] = ["system", "system_prompt"];
/// The columns that hold a whole conversation.
const CONVERSATIONS: [&str; 3] = ["messages", "conversations", "conversation"];
/// The columns that together make Alpaca's prompt. Dolly calls the input `context`.
const ALPACA_PROMPT: [&str; 3] = ["instruction", "input", "context"];
const ALPACA_OUTPUT: &str = "output";

/// How the rows of one source are read.
pub(crate) struct RowLayout {
    schema: Schema,
    prompts: Vec<String>,
    pub answers: Vec<String>,
    completions: Vec<String>,
    system_columns: Vec<String>,
    image_column: ImageColumn,
    template: Option<Template>,
    system_prompt: Option<Arc<str>>,
    /// Whether a string prompt becomes a user's message.
    text_is_chat: bool,
    name: Option<Arc<str>>,
}

/// What a row asks, and the responses that it gives.
type Exchange = (Prompt, Vec<Prompt>);

impl RowLayout {
    pub fn new(schema: Schema, source: &Source, data: &Data, setting: &str) -> Result<Self> {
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
        let template = source.prompt_template.as_ref().or(data.prompt_template.as_ref());
        let mut system_columns: Vec<String> = names(None, &data.system_column, "system", &SYSTEM_PROMPTS);
        // A column that the prompt template writes is in the prompt already.
        system_columns.retain(|name| !name.is_empty() && template.is_none_or(|text| !writes_column(text, name)));
        let system_prompt = source.system_prompt.as_ref().or(data.system_prompt.as_ref());
        Ok(Self {
            schema,
            prompts: names(source.prompt_column.as_ref(), &data.prompt_column, "prompt", &PROMPTS),
            answers: names(source.answer_column.as_ref(), &data.answer_column, "answer", &ANSWERS),
            completions: names(None, &data.completion_column, "completion", &COMPLETIONS),
            system_columns,
            image_column: ImageColumn::of(data),
            template: template.map(compile).transpose()?,
            system_prompt: system_prompt.filter(|text| !text.is_empty()).map(|text| text.as_str().into()),
            text_is_chat: data.chat,
            name: source.name.as_deref().map(Into::into),
        })
    }

    /// The columns that may hold prompts or responses, folded.
    pub fn text_columns(&self) -> Vec<String> {
        let mut columns = Vec::from_iter(self.prompts.iter().map(String::as_str));
        match self.schema {
            Schema::Rollouts | Schema::Tasks => {}
            Schema::Preferences => columns.extend(["chosen", "rejected"]),
            _ => columns.extend(self.completions.iter().map(String::as_str).chain(["text", ALPACA_OUTPUT])),
        }
        if self.tries_usual_prompts() {
            columns.extend(CONVERSATIONS.into_iter().chain(["instruction"]));
        } else if !matches!(self.schema, Schema::Rollouts | Schema::Tasks | Schema::Preferences) {
            columns.extend(CONVERSATIONS);
        }
        columns.into_iter().map(folded).collect()
    }

    /// The example for `stored`. `file_name` is its source's name, if neither the config nor the row gives one.
    pub fn read(&self, stored: &StoredRow<'_>, file_name: &Arc<str>) -> Result<Example> {
        let &StoredRow { origin, json, unpadded, folder } = stored;
        let folder = folder.map(Path::new);
        let readable = untagged(unpadded.unwrap_or(json));
        let row = Row::parse(origin.into(), &readable)?;
        if readable == json {
            return self.example(&row, &row, file_name, folder);
        }
        let padded = untagged(json);
        let mut example = self.example(&Row::parse(row.origin.clone(), &padded)?, &row, file_name, folder)?;
        // Prompts and answers take bytes and infinities as text, but rewards get them as they are stored.
        if self.schema.is_generated() {
            if let Some((_, answer)) = Row::parse(row.origin, json)?.find(&self.answers)? {
                example.stored_answer = whole_if_possible(answer.get()).into();
            }
            example.row = json.into();
        }
        Ok(example)
    }

    /// Conversations come from `row`, which has no padding. Answers and prompt templates see the row as it is `stored`.
    fn example(&self, stored: &Row<'_>, row: &Row<'_>, file_name: &Arc<str>, folder: Option<&Path>) -> Result<Example> {
        // What a row means is up to its agent, so a prompt or an answer that cannot be read is no fault of the row's.
        let own =
            if self.schema == Schema::Tasks { self.own_prompt(row).ok().flatten() } else { self.own_prompt(row)? };
        let mut is_conversation = matches!(own, Some(Prompt::Messages(_)));
        let mut answer = None;
        let (mut prompt, mut responses) = match self.schema {
            Schema::Rollouts => {
                let (own, reply) = match own {
                    None if self.tries_usual_prompts() && self.template.is_none() => split_conversation(row)?,
                    own => (own, None),
                };
                is_conversation = matches!(own, Some(Prompt::Messages(_)));
                answer = self.answer(stored)?.or(reply.map(|text| (Value::from(&*text).to_string(), vec![text])));
                (self.apply_template(stored, own)?.ok_or_else(|| self.no_prompt(stored))?, Vec::new())
            }
            Schema::Tasks => {
                answer = self.answer(stored).ok().flatten();
                (own.unwrap_or_else(|| Prompt::Text(stored.text.into())), Vec::new())
            }
            Schema::Preferences => self.preference(stored, row, own)?,
            _ => self.demonstration(stored, row, own)?,
        };
        let images = match self.schema {
            // An agent sends whichever images it likes.
            Schema::Tasks => Vec::new(),
            _ => self.image_column.take_images(row, folder, &mut prompt, &mut responses)?,
        };
        if self.schema == Schema::Text && !images.is_empty() {
            return Err(input_error!("{}: it has images, and plain text can have none; use `sft`", row.origin));
        }
        let (stored_answer, answers) = answer.unwrap_or_else(|| ("null".into(), Vec::new()));
        let own_name =
            row.find(&["data_source"])?.and_then(|(_, value)| serde_json::from_str::<String>(value.get()).ok());
        let variables = variables::read(row)?;
        let mut example = Example {
            prompt,
            answers,
            responses,
            source: self.name.clone().or(own_name.map(Into::into)).unwrap_or_else(|| file_name.clone()),
            stored_answer: stored_answer.into(),
            row: if self.schema.is_generated() { stored.text } else { "{}" }.into(),
            plain_prompt: None,
            system_prompt: self.system_prompt.clone(),
            variables: None,
            origin: row.origin.clone(),
            is_conversation,
            images,
        };
        for conversation in [&mut example.prompt].into_iter().chain(&mut example.responses) {
            variables::remove_padded_arguments(conversation, &variables);
        }
        example.variables = (!variables.is_empty()).then(|| Arc::new(variables));
        self.add_system_prompt(&mut example, row)?;
        Ok(example)
    }

    fn tries_usual_prompts(&self) -> bool {
        self.prompts.len() > 1
    }

    /// The prompt as the row has it, before any prompt template.
    fn own_prompt(&self, row: &Row<'_>) -> Result<Option<Prompt>> {
        match turns(row, &self.prompts)? {
            // A prompt template says itself what to make of Alpaca's columns.
            None if self.tries_usual_prompts() && self.template.is_none() => alpaca_prompt(row),
            own => Ok(own),
        }
    }

    fn no_prompt(&self, row: &Row<'_>) -> anyhow::Error {
        let empty = self.prompts.iter().find(|name| row.names().any(|column| folded(column) == **name));
        row.lacks("data.prompt_column", empty.unwrap_or(&self.prompts[0]))
    }

    /// The answer as JSON, and each right answer that it gives.
    fn answer(&self, row: &Row<'_>) -> Result<Option<(String, Vec<String>)>> {
        let Some((column, value)) = row.find(&self.answers)? else { return Ok(None) };
        let answers = parse_answers(value).map_err(|error| row.unusable(column, value, &json_error_cause(&error)))?;
        Ok(Some((whole_if_possible(value.get()), answers)))
    }

    fn preference(&self, stored: &Row<'_>, row: &Row<'_>, own: Option<Prompt>) -> Result<Exchange> {
        let side = |column| turns(row, &[column])?.ok_or_else(|| stored.lacks("a row of preferences", column));
        let mut pair = vec![side("chosen")?, side("rejected")?];
        let are_whole = pair.iter().all(|side| side.as_messages("assistant")[0]["role"] != "assistant");
        let own = match own {
            None if !are_whole && self.tries_usual_prompts() => split_conversation(row)?.0,
            own => own,
        };
        // Whole conversations have their prompt in them, whatever a string beside them says.
        let overrides_own = are_whole && !matches!(own, Some(Prompt::Messages(_))) && self.template.is_none();
        let asked = self.apply_template(stored, own)?;
        let shared = if asked.is_none() || overrides_own { take_shared_start(&mut pair) } else { None };
        Ok((shared.or(asked).ok_or_else(|| self.no_prompt(stored))?, pair))
    }

    fn demonstration(&self, stored: &Row<'_>, row: &Row<'_>, own: Option<Prompt>) -> Result<Exchange> {
        if row.find(&["label"])?.is_some_and(|(_, label)| label.get() == "false") {
            return Err(input_error!(
                "{}: its `label` is false, and it would be learned as a demonstration; remove such rows",
                row.origin
            ));
        }
        // The usual other names of a completion count for less than a whole text, and one that the user gave for more.
        let tries_usual_completions = self.completions.len() > 1;
        if tries_usual_completions
            && turns(row, &self.completions[..1])?.is_none()
            && let Some(whole) = turns(row, &["messages", "text"])?
        {
            return Ok((whole, Vec::new()));
        }
        // `output` goes with Alpaca's prompt. Beside another prompt column, an `input` would be lost.
        let has_alpaca_prompt = self.template.is_some() || turns(row, &self.prompts)?.is_none();
        let output = if tries_usual_completions && has_alpaca_prompt { turns(row, &[ALPACA_OUTPUT])? } else { None };
        let named = turns(row, &self.completions)?;
        let response = if self.template.is_some() { named.or(output) } else { output.or(named) };
        let is_exchange = response.is_some() && (own.is_some() || self.template.is_some());
        if !is_exchange
            && tries_usual_completions
            && let Some(whole) = conversation(row)?
        {
            return Ok((whole, Vec::new()));
        }
        let setting = if tries_usual_completions {
            "there is no `messages`, `conversations` or `text`, and data.completion_column"
        } else {
            "data.completion_column"
        };
        let response = response.ok_or_else(|| stored.lacks(setting, &self.completions[0]))?;
        Ok((self.apply_template(stored, own)?.ok_or_else(|| self.no_prompt(stored))?, vec![response]))
    }

    /// A system message in the prompt counts for more than the row's column, and that for more than the config's.
    fn add_system_prompt(&self, example: &mut Example, row: &Row<'_>) -> Result<()> {
        let is_plain_text =
            !self.schema.is_generated() && example.responses.is_empty() && matches!(example.prompt, Prompt::Text(_));
        if is_plain_text {
            return Ok(());
        }
        let from_column = system_text(row, &self.system_columns)?;
        if let (Some(system), Prompt::Text(prompt)) = (&from_column, &example.prompt) {
            let joined = Prompt::Text(format!("{system}\n\n{prompt}"));
            if !self.text_is_chat {
                example.prompt = joined;
                return Ok(());
            }
            example.plain_prompt = Some(joined);
        }
        let Some(text) = from_column.as_deref().or(self.system_prompt.as_deref()) else { return Ok(()) };
        let own = example.prompt.as_messages("user");
        if example.prompt.add_system_message(text) {
            for response in &mut example.responses {
                if matches!(response, Prompt::Messages(messages) if messages.starts_with(&own)) {
                    response.add_system_message(text);
                }
            }
        }
        Ok(())
    }

    /// The template gives the user's last message. In it, `prompt` is what that message was.
    fn apply_template(&self, row: &Row<'_>, own: Option<Prompt>) -> Result<Option<Prompt>> {
        let Some(template) = &self.template else { return Ok(own) };
        let mut columns: Map<String, Value> = serde_json::from_str(row.text)
            .map_err(|error| input_error!("{}: {}", row.origin, json_error_cause(&error)))?;
        for (name, value) in columns.clone() {
            columns.entry(folded(&name)).or_insert(value);
        }
        columns.extend(own.as_ref().map(|prompt| ("prompt".into(), question_text(prompt).into())));
        let text = template.render(&columns).map_err(|error| {
            let names = Vec::from_iter(row.names().take(30).map(tidepool_quote::quote)).join(", ");
            input_error!(
                "{}: the prompt template failed: {}; the row has the columns {names}",
                row.origin,
                describe(&error)
            )
        })?;
        Ok(Some(match own {
            Some(Prompt::Messages(mut messages)) => {
                let question = question_index(&messages);
                let content = &mut messages[question]["content"];
                let mut images = content.as_array().cloned().unwrap_or_default();
                images.retain(is_image_part);
                *content = if images.is_empty() {
                    text.into()
                } else {
                    images.into_iter().chain([json!({"type": "text", "text": text})]).collect()
                };
                Prompt::Messages(messages)
            }
            _ => Prompt::Text(text),
        }))
    }
}

fn turns(row: &Row<'_>, names: &[impl AsRef<str>]) -> Result<Option<Prompt>> {
    let parse = |(column, value): (&str, &RawValue)| match value.get().as_bytes() {
        [b'-' | b'0'..=b'9', ..] => Ok(Prompt::Text(whole_if_possible(value.get()))),
        _ => serde_json::from_str(value.get()).map_err(|error| row.unusable(column, value, &json_error_cause(&error))),
    };
    row.find(names)?.map(parse).transpose()
}

/// The first of the columns `names` that holds text. Any other value says something else about the row.
fn system_text(row: &Row<'_>, names: &[String]) -> Result<Option<String>> {
    for name in names {
        let text = row.find(&[name])?.and_then(|(_, value)| serde_json::from_str::<String>(value.get()).ok());
        if let Some(text) = text.filter(|text| !text.trim().is_empty()) {
            return Ok(Some(text));
        }
    }
    Ok(None)
}

/// The first of the columns for a whole conversation that holds a list. One that holds anything else may be an id.
fn conversation(row: &Row<'_>) -> Result<Option<Prompt>> {
    for name in CONVERSATIONS {
        if row.find(&[name])?.is_some_and(|(_, value)| value.get().starts_with('[')) {
            return turns(row, &[name]);
        }
    }
    Ok(None)
}

/// The instruction and its input as one message, after any `history` of questions and replies.
fn alpaca_prompt(row: &Row<'_>) -> Result<Option<Prompt>> {
    // With no instruction, a context asks nothing.
    if row.find(&ALPACA_PROMPT[..2])?.is_none() {
        return Ok(None);
    }
    if let Some(messages @ Prompt::Messages(_)) = turns(row, &ALPACA_PROMPT[..2])? {
        return Ok(Some(messages));
    }
    let mut parts = Vec::new();
    for name in ALPACA_PROMPT {
        let Some((column, value)) = row.find(std::slice::from_ref(&name))? else { continue };
        match turns(row, &[name]) {
            Ok(Some(Prompt::Text(text))) => parts.extend((!text.trim().is_empty()).then_some(text)),
            _ => {
                return Err(row.unusable(column, value, "it must be text; write the prompt with data.prompt_template"));
            }
        }
    }
    let question = parts.join("\n\n");
    let history: Vec<[String; 2]> = match row.find(&["history"])? {
        Some((column, value)) if value.get() != r#""""# => serde_json::from_str(value.get())
            .map_err(|_| row.unusable(column, value, "it must be a list of [question, reply] pairs"))?,
        _ => Vec::new(),
    };
    if history.is_empty() {
        return Ok((!question.is_empty()).then_some(Prompt::Text(question)));
    }
    let mut messages = Vec::new();
    for [earlier_question, reply] in history {
        messages.push(json!({"role": "user", "content": earlier_question}));
        messages.push(json!({"role": "assistant", "content": reply}));
    }
    messages.push(json!({"role": "user", "content": question}));
    Ok(Some(Prompt::Messages(messages)))
}

/// The row's whole conversation as a prompt, and the answer of any reply that it ended with.
fn split_conversation(row: &Row<'_>) -> Result<(Option<Prompt>, Option<String>)> {
    let mut conversation = conversation(row)?;
    let mut answer = None;
    if let Some(Prompt::Messages(messages)) = &mut conversation {
        let replies = messages.split_off(question_index(messages) + 1);
        answer = replies.last().and_then(|reply| Message::read(reply).ok()).map(|reply| reply.answer().trim().into());
    }
    Ok((conversation, answer))
}

/// All the text of the user's last message, even if it is stored in several parts.
fn question_text(prompt: &Prompt) -> String {
    let messages = prompt.as_messages("user");
    Message::read(&messages[question_index(&messages)]).map(|question| question.text()).unwrap_or_default()
}

/// Whether the prompt `template` has the column `name` in one of its expressions.
fn writes_column(template: &str, name: &str) -> bool {
    template.split("{{").skip(1).any(|rest| mentions(rest.split("}}").next().unwrap_or_default(), name))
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
