//! Every chat template that TRL ships, on conversations of every kind.
//! The templates are read from the installed package.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};
use tidepool::anyhow::{Result, ensure};
use tidepool_config::{Data, InputError, Schema, Source};
use tidepool_dataset::{DataFormats, Dataset, EncodedPrompt};
use tidepool_hub::ModelSource;
use tidepool_tokenizer::{TemplateOverLimit, Tokenizer};

use crate::support::*;

#[derive(Deserialize)]
struct Template {
    source: String,
    /// What transformers makes of each conversation up to its last reply, unless the template raises.
    prompts: Vec<Option<String>>,
}

fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn reasoned(mut message: Value, reasoning: &str) -> Value {
    message["reasoning_content"] = reasoning.into();
    message
}

fn tools() -> Value {
    let typed = |kind| json!({"type": kind, "description": "What to look up."});
    let properties =
        json!({"city": typed("string"), "zip": typed("string"), "days": typed("integer"), "metric": typed("boolean")});
    let parameters = json!({"type": "object", "properties": properties, "required": ["city"]});
    json!([{"type": "function", "function": {"name": "forecast", "description": "Looks ahead.", "parameters": parameters}}])
}

/// A call and its result.
fn tool_round(city: &str, result: &str) -> [Value; 2] {
    let id = format!("call{city:_<5}").replace('_', "0");
    let arguments = json!({"city": city, "zip": "0150", "days": 3, "metric": true});
    let call = json!({"id": id, "type": "function", "function": {"name": "forecast", "arguments": arguments}});
    [
        json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        json!({"role": "tool", "name": "forecast", "tool_call_id": id, "content": result}),
    ]
}

/// By name. No text is part of another, so each shows where its message went.
fn conversations() -> Vec<(&'static str, Value)> {
    let [question, second_question] = ["Moss colour?", "Lichen colour?"].map(|text| said("user", text));
    let [answer, second_answer] = ["Verdant.", "Ochre."].map(|text| said("assistant", text));
    let [oslo_call, oslo_result] = tool_round("Oslo", "Drizzle");
    let [rome_call, rome_result] = tool_round("Rome", "Scorching");
    let thinking_agent = [
        &question,
        &reasoned(oslo_call.clone(), "Ponder."),
        &oslo_result,
        &reasoned(answer.clone(), "Muse."),
        &second_question,
        &reasoned(rome_call, "Deliberate."),
        &rome_result,
        &reasoned(second_answer.clone(), "Cogitate."),
    ];
    vec![
        ("one turn", json!({"messages": [question, answer]})),
        ("a system message", json!({"messages": [said("system", "Botanise."), question, answer]})),
        ("several turns", json!({"messages": [question, answer, second_question, second_answer]})),
        ("reasoning in a field", json!({"messages": [question, reasoned(answer.clone(), "Ponder.")]})),
        (
            "reasoning in tags",
            json!({"messages": [question, said("assistant", "<think>\nPonder.\n</think>\n\nVerdant.")]}),
        ),
        (
            "reasoning in several turns",
            json!({"messages": [question, reasoned(answer.clone(), "Ponder."), second_question, reasoned(second_answer.clone(), "Muse.")]}),
        ),
        ("tools", json!({"messages": [question, oslo_call, oslo_result, answer], "tools": tools()})),
        ("reasoning, tools and several turns", json!({"messages": thinking_agent, "tools": tools()})),
    ]
}

/// The row that asks for the last reply of `conversation`.
fn last_prompt(conversation: &Value) -> Value {
    let (_, asked) = conversation["messages"].as_array().unwrap().split_last().unwrap();
    json!({"prompt": asked, "tools": conversation["tools"]})
}

/// A base model for `template`: it has the template's markup as special tokens, and lists only `</s>` as an ending.
fn load_model(folder: &Path, template: &str) -> Result<Tokenizer> {
    let markup =
        Regex::new(r"<\|\w+\|?>|<\w+\|>|<｜[^｜>]+｜>|<(start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(assistant|user)>")
            .unwrap();
    let tokens = BTreeSet::from_iter(markup.find_iter(template).map(|found| found.as_str()));
    let config = json!({"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": tokens});
    fs::write(folder.join("tokenizer_config.json"), config.to_string())?;
    fs::write(folder.join("chat_template.jinja"), template)?;
    fs::write(folder.join("config.json"), "{}")?;
    fs::copy(model_folder("qwen3").join("tokenizer.json"), folder.join("tokenizer.json"))?;
    Tokenizer::load(&ModelSource::open(folder.to_str().unwrap(), None)?, &Data::default())
}

fn encode(folder: &Path, tokenizer: &Tokenizer, schema: Schema, row: &Value) -> Result<EncodedPrompt> {
    let file = folder.join("row.jsonl");
    fs::write(&file, row.to_string())?;
    let rows = Dataset::open(
        schema,
        &mut [Source::from(file.to_str().unwrap())],
        &Data::default(),
        "data.train",
        &DataFormats::default(),
    )?;
    EncodedPrompt::new(&rows.get(0).unwrap(), schema, tokenizer, usize::MAX)
}

/// The texts of `message` that must be in a rendering. Reasoning must be only in the turns since the user's last.
fn texts_of(message: &Value, is_current: bool) -> Vec<&str> {
    let content = message["content"].as_str().unwrap();
    let mut texts = Vec::from_iter(content.lines().filter(|line| !line.is_empty() && !line.ends_with("think>")));
    texts.extend(message["tool_calls"][0]["function"]["arguments"]["city"].as_str());
    texts.extend(message["reasoning_content"].as_str().filter(|_| is_current));
    texts
}

/// Fails unless each assistant's turn, and nothing else, is learned from its generation prompt to the end of the turn.
fn check_transcript(folder: &Path, tokenizer: &Tokenizer, row: &Value, encoded: &EncodedPrompt) -> Result<()> {
    let messages = row["messages"].as_array().unwrap();
    let last_question = messages.iter().rposition(|message| message["role"] == "user").unwrap();
    let marked = tokenizer.mark_learned(&encoded.transcripts[0]);
    // What is only read and what is learned take turns.
    let runs = Vec::from_iter(marked.split(['⟦', '⟧']));
    let mut run = 0;
    for (index, message) in messages.iter().enumerate() {
        let is_assistant = message["role"] == "assistant";
        run += usize::from(is_assistant);
        ensure!(run < runs.len(), "a turn is not learned: {marked}");
        for text in texts_of(message, index > last_question) {
            ensure!(runs[run].contains(text), "{text} is misplaced: {marked}");
        }
        if is_assistant {
            let asked = json!({"prompt": messages[..index], "tools": row["tools"]});
            let prompt = tokenizer.spell(&encode(folder, tokenizer, Schema::Rollouts, &asked)?.ids);
            let last_word = texts_of(&messages[index - 1], false)[0];
            let lead = |text: &str| without_reasoning_tags(text.rsplit_once(last_word).unwrap().1);
            ensure!(lead(runs[run - 1]) == lead(&prompt), "turn {index} does not start as {prompt} ends: {marked}");
            ensure!(runs[run].trim_end().ends_with(['>', ']']), "turn {index} does not learn its closing: {marked}");
            run += 1;
        }
    }
    ensure!(runs[run..] == [""], "more than the assistant's turns is learned: {marked}");
    let last_id = encoded.transcripts[0].ids.last().unwrap();
    ensure!(tokenizer.end_of_sequence_ids().contains(last_id), "generation would not stop: {marked}");
    Ok(())
}

/// A generation prompt may open or close the reasoning where an earlier turn, or one with no reasoning, does not.
fn without_reasoning_tags(text: &str) -> String {
    Regex::new(r"</?think>|<\|channel>thought|<channel\|>|\s").unwrap().replace_all(text, "").into()
}

/// Fails unless the call in the first learned turn is read back from its tokens.
fn check_call(tokenizer: &Tokenizer, row: &Value, encoded: &EncodedPrompt) -> Result<()> {
    let transcript = &encoded.transcripts[0];
    let tokens = transcript.ids.iter().zip(&transcript.mask).skip_while(|(_, is_learned)| !**is_learned);
    let ids = Vec::from_iter(tokens.take_while(|(_, is_learned)| **is_learned).map(|(id, _)| *id));
    let message = tokenizer.read_action(tokenizer.decode(&ids)?).to_message();
    ensure!(
        message["tool_calls"][0]["function"] == row["messages"][1]["tool_calls"][0]["function"],
        "misread: {message}"
    );
    Ok(())
}

#[test]
#[ignore = "needs TRL; `./x parity` runs it"]
fn every_template_learns_exactly_the_assistants_turns_or_is_refused_with_the_cause() {
    let trial = Trial::new("qwen3");
    let conversations = conversations();
    let prompts = Vec::from_iter(conversations.iter().map(|(_, row)| last_prompt(row)));
    fs::write(trial.path("prompts.json"), json!(prompts).to_string()).unwrap();
    trial.python("trl_templates.py", &["prompts.json", "templates.json"]);
    let templates: BTreeMap<String, Template> = read_json(trial.path("templates.json"));

    let folder = trial.folder.path();
    let mut counts = BTreeMap::<String, usize>::new();
    let mut faults = Vec::new();
    for (name, template) in &templates {
        let mut count = |what: String| *counts.entry(what).or_default() += 1;
        let tokenizer = load_model(folder, &template.source).unwrap_or_else(|error| panic!("{name}: {error:#}"));
        let with_tools = tokenizer.with_variables(json!({"tools": tools()}).as_object().unwrap());
        let format = with_tools.tool_call_format();
        count(format!("tool calls: {}", format.as_ref().map_or("refused".into(), ToString::to_string)));
        if let Err(error) = &format {
            eprintln!("{name}, tool calls: {error:#}");
        }

        for ((kind, row), reference) in conversations.iter().zip(&template.prompts) {
            let encoded = match encode(folder, &tokenizer, Schema::Demonstrations, row) {
                Ok(encoded) => encoded,
                Err(error) => {
                    assert!(InputError::caused(&error), "{name}, {kind}: {error:#}");
                    eprintln!("{name}, {kind}: {error:#}");
                    count(format!("{kind}: refused"));
                    continue;
                }
            };
            count(format!("{kind}: learned"));
            let mut outcome = check_transcript(folder, &tokenizer, row, &encoded);
            if format.is_ok() && row["tools"].is_array() {
                outcome = outcome.and_then(|()| check_call(&with_tools, row, &encoded));
            }
            // Where transformers loses nothing, the prompt must be its own. Reasoning is offered under more names here.
            let messages = last_prompt(row)["prompt"].as_array().unwrap().clone();
            let is_whole = |text: &&String| {
                let describes_tools = row["tools"].is_null() || text.contains("Looks ahead.");
                describes_tools
                    && messages.iter().flat_map(|message| texts_of(message, false)).all(|part| text.contains(part))
            };
            if let Some(reference) = reference.as_ref().filter(is_whole).filter(|_| !kind.starts_with("reasoning")) {
                let own =
                    tokenizer.spell(&encode(folder, &tokenizer, Schema::Rollouts, &last_prompt(row)).unwrap().ids);
                faults.extend((own != *reference).then(|| format!("{name}, {kind}: {own:?} is not {reference:?}")));
                count("prompts compared with those of transformers".into());
            }
            faults.extend(outcome.err().map(|error| format!("{name}, {kind}: {:?}", error.to_string())));
        }
    }
    eprintln!("{} templates: {counts:#?}", templates.len());
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
    assert_eq!(counts["one turn: learned"], templates.len());
}

/// An agent's conversation of about 1,000 messages and 1 MB, with 100 tools, up to a last question.
fn long_prompt() -> Value {
    let long = |word: &str| format!("{word} ").repeat(250);
    let mut messages = Vec::new();
    for round in 0..250 {
        let [call, result] = tool_round("Oslo", &long("Drizzle"));
        messages.extend([said("user", &format!("Question {round}?")), call, result]);
        messages.push(reasoned(said("assistant", &long("Verdant")), "Ponder."));
    }
    messages.push(said("user", "Moss colour?"));
    json!({"prompt": messages, "tools": vec![&tools()[0]; 100]})
}

#[test]
#[ignore = "needs TRL; `./x parity` runs it"]
fn no_template_reaches_a_limit_on_a_long_conversation() {
    let trial = Trial::new("qwen3");
    fs::write(trial.path("prompts.json"), "[]").unwrap();
    trial.python("trl_templates.py", &["prompts.json", "templates.json"]);
    let templates: BTreeMap<String, Template> = read_json(trial.path("templates.json"));

    let folder = trial.folder.path();
    let row = long_prompt();
    // Stopping at the end of the rendering saves tokenising it, which takes far longer.
    let stop = "{% if messages | length > 100 %}{{ raise_exception('all is written') }}{% endif %}";
    let mut num_rendered = 0;
    for (name, template) in &templates {
        let tokenizer = load_model(folder, &format!("{}{stop}", template.source)).unwrap();
        let error = encode(folder, &tokenizer, Schema::Rollouts, &row).unwrap_err();
        assert!(!error.is::<TemplateOverLimit>(), "{name}: {error:#}");
        num_rendered += usize::from(format!("{error:#}").contains("all is written"));
    }
    eprintln!("{num_rendered} of {} templates render the conversation", templates.len());
    assert!(num_rendered > templates.len() * 9 / 10);
}
