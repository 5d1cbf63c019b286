//! Turns lines of `rollouts.jsonl` into completions, without their token ids.

use memchr::memmem;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The lists with a number for each token, in the order in which a line has them. They are most of its bytes.
const TOKEN_LISTS: [&str; 4] = ["\"prompt_ids\":[", COMPLETION_IDS, "\"logprobs\":[", LOSS_MASK];
const COMPLETION_IDS: &str = "\"completion_ids\":[";
const LOSS_MASK: &str = "\"loss_mask\":[";

/// One completion, or one episode.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Completion {
    pub step: u64,
    pub group: usize,
    /// Its place among the completions that were read with it.
    pub index: usize,
    source: Option<String>,
    answer: Value,
    pub reward: Option<f64>,
    rewards: Map<String, Value>,
    extras: Map<String, Value>,
    weight_version: u64,
    episode: Option<usize>,
    /// How many tokens the policy sampled, in all its sequences.
    pub tokens: usize,
    /// An agent's episode has one for each branch. Any other completion has one.
    sequences: Vec<Sequence>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Sequence {
    prompt: Value,
    images: Vec<String>,
    text: String,
    finish_reason: String,
    messages: Option<Vec<Value>>,
    turn_rewards: Vec<Option<f64>>,
}

#[derive(Deserialize)]
struct Line {
    #[serde(flatten)]
    completion: Completion,
    #[serde(flatten)]
    sequence: Sequence,
}

/// Joins the lines of each episode.
#[derive(Default)]
pub(super) struct Gatherer(Vec<Completion>);

impl Gatherer {
    /// Takes the next line. One that is damaged is left out.
    pub fn add(&mut self, line: &[u8]) {
        let (brief, tokens) = without_token_lists(line);
        let Ok(Line { completion, sequence }) = serde_json::from_slice(&brief) else { return };
        let episode_of = |one: &Completion| Some((one.step, one.group, one.episode?));
        match self.0.last_mut() {
            Some(last) if episode_of(last).is_some() && episode_of(last) == episode_of(&completion) => {
                last.tokens += tokens;
                last.sequences.push(sequence);
            }
            _ => self.0.push(Completion { index: self.0.len(), tokens, sequences: vec![sequence], ..completion }),
        }
    }

    pub fn finish(self) -> Vec<Completion> {
        self.0
    }
}

/// `line` with its lists of tokens emptied, and how many tokens it had sampled.
fn without_token_lists(line: &[u8]) -> (Vec<u8>, usize) {
    let mut brief = Vec::new();
    let mut tokens = 0;
    let mut rest = line;
    for opening in TOKEN_LISTS {
        // Within a string the quotes would be escaped, so text cannot be taken for a key.
        let Some(start) = memmem::find(rest, opening.as_bytes()).map(|at| at + opening.len()) else { continue };
        let Some(length) = memchr::memchr(b']', &rest[start..]) else { break };
        let list = &rest[start..start + length];
        // A reward's extras may have such a key too, with a list of another kind.
        if memchr::memchr2(b'[', b'"', list).is_some() {
            continue;
        }
        match opening {
            COMPLETION_IDS if !list.is_empty() => tokens = memchr::memchr_iter(b',', list).count() + 1,
            LOSS_MASK => tokens = memchr::memchr_iter(b'1', list).count(),
            _ => {}
        }
        brief.extend(&rest[..start]);
        rest = &rest[start + length..];
    }
    brief.extend(rest);
    (brief, tokens)
}

impl Completion {
    /// Whether both set out from the same words and image, towards the same answer.
    pub(super) fn has_prompt_of(&self, other: &Self) -> bool {
        self.answer == other.answer && self.opening() == other.opening()
    }

    /// Some text that the log has in the first line of each completion with this prompt.
    pub(super) fn mark(&self) -> String {
        match self.opening() {
            Some((_, Some(image))) => image.clone(),
            Some((prompt, None)) => format!("\"prompt\":{prompt}"),
            None => String::new(),
        }
    }

    fn opening(&self) -> Option<(&Value, Option<&String>)> {
        self.sequences.first().map(|first| (&first.prompt, first.images.first()))
    }

    /// Whether any of its text has `lowercase_words` in it, in any case.
    pub(super) fn mentions(&self, lowercase_words: &str) -> bool {
        let is_in = |text: &str| text.to_lowercase().contains(lowercase_words);
        let is_in_sequence = |sequence: &Sequence| {
            is_in(&sequence.text)
                || has_text(&sequence.prompt, &is_in)
                || sequence.messages.iter().flatten().any(|message| message_has_text(message, &is_in))
        };
        self.sequences.iter().any(is_in_sequence)
            || has_text(&self.answer, &is_in)
            || self.extras.values().any(|extra| has_text(extra, &is_in))
    }
}

/// A message's role is not searched, since "user" or "assistant" would find every episode.
fn message_has_text(message: &Value, is_wanted: &impl Fn(&str) -> bool) -> bool {
    ["content", "reasoning_content", "tool_calls"].iter().any(|field| has_text(&message[field], is_wanted))
}

fn has_text(value: &Value, is_wanted: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => is_wanted(text),
        Value::Number(number) => is_wanted(&number.to_string()),
        Value::Array(items) => items.iter().any(|item| has_text(item, is_wanted)),
        Value::Object(fields) => fields.iter().any(|(name, field)| name != "type" && has_text(field, is_wanted)),
        Value::Null | Value::Bool(_) => false,
    }
}
