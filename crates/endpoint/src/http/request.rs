//! Reads a request. One that asks for something which is not implemented is refused, never ignored.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tidepool_config::input_error;
use tidepool_tokenizer::Tokenizer;

use super::prompts::template_variables;
use super::tool_choice::ToolChoice;
use crate::service::{CompletionRequest, Prompt, Service};

const MOST_CHOICES: usize = 256;
const MOST_ALTERNATIVES: u64 = 20;
const MOST_STOP_STRINGS: usize = 16;
const MOST_STOP_IDS: usize = 256;
/// The default `max_tokens` of OpenAI's completions route.
const DEFAULT_TEXT_TOKENS: usize = 16;
/// Fields that have no bearing on the answer.
const LABELS: [&str; 9] = [
    "model",
    "user",
    "metadata",
    "store",
    "safety_identifier",
    "prompt_cache_key",
    "request_id",
    "cache_salt",
    "priority",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Text,
    /// Ids in, and ids out.
    Tokens,
}

#[derive(Deserialize)]
pub(super) struct Body {
    messages: Option<Vec<Value>>,
    pub prompt: Option<Prompts>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    n: Option<usize>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i64>,
    min_p: Option<f64>,
    seed: Option<i64>,
    stop: Option<Strings>,
    stop_token_ids: Option<Vec<u32>>,
    logprobs: Option<Value>,
    top_logprobs: Option<u64>,
    return_token_ids: Option<bool>,
    return_tokens_as_token_ids: Option<bool>,
    stream: Option<bool>,
    stream_options: Option<Value>,
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
pub(super) enum Strings {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string, a list of token ids, or a list of either")]
pub(super) enum Prompts {
    Texts(Strings),
    Ids(Vec<u32>),
    ManyIds(Vec<Vec<u32>>),
}

/// What the reply is to hold.
pub(super) struct Options {
    pub route: Route,
    pub is_streamed: bool,
    pub streams_usage: bool,
    pub has_logprobs: bool,
    pub has_token_ids: bool,
    /// Whether log-probabilities name their tokens as `token_id:N`.
    pub spells_ids: bool,
    /// If the reply may call tools, the tokenizer that has their schemas, and so can read the calls.
    pub tool_reader: Option<Tokenizer>,
    /// How many of a completion's calls are returned.
    pub most_tool_calls: usize,
}

impl Strings {
    fn into_vec(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::Several(texts) => texts,
        }
    }
}

impl Body {
    /// Checks the request, and tokenises its prompts for `service`.
    pub fn read(mut self, route: Route, service: &Service) -> Result<(CompletionRequest, Options)> {
        refuse_unsupported(&self.others)?;
        let tools = self.tools.as_deref().unwrap_or_default();
        let tool_choice = ToolChoice::read(self.tool_choice.as_ref(), tools)?;
        let may_call = !tools.is_empty() && tool_choice != ToolChoice::None;
        let variables = template_variables(self.chat_template_kwargs.take(), self.tools.take());
        let tool_reader = may_call.then(|| service.tokenizer.with_variables(&variables).into_owned());
        tool_reader.as_ref().map(Tokenizer::tool_call_format).transpose()?;

        let prompts = self.prompts(route, variables, &tool_choice, service)?;
        let alternatives = self.alternatives(route, service)?;
        let count = self.n.unwrap_or(1);
        let stop = self.stop.map(Strings::into_vec).unwrap_or_default();
        let stop_ids = self.stop_token_ids.unwrap_or_default();
        if alternatives > Some(MOST_ALTERNATIVES)
            || count.saturating_mul(prompts.len()) > MOST_CHOICES
            || stop.len() > MOST_STOP_STRINGS
            || stop_ids.len() > MOST_STOP_IDS
        {
            return Err(input_error!(
                "a request may have at most {MOST_CHOICES} completions, {MOST_ALTERNATIVES} top log-probabilities, \
                 {MOST_STOP_STRINGS} stop strings and {MOST_STOP_IDS} stop ids"
            ));
        }
        let usual = &service.sampling;
        let request = CompletionRequest {
            prompts,
            count,
            max_tokens: self
                .max_completion_tokens
                .or(self.max_tokens)
                .or((route == Route::Text).then_some(DEFAULT_TEXT_TOKENS)),
            temperature: self.temperature.unwrap_or(usual.temperature),
            top_p: self.top_p.unwrap_or(usual.top_p),
            // For vLLM, 0 and -1 mean no limit.
            top_k: self.top_k.map_or(usual.top_k, |count| count.try_into().ok().filter(|&count| count > 0)),
            min_p: self.min_p.unwrap_or(usual.min_p),
            alternatives: alternatives.unwrap_or(0) as usize,
            seed: self.seed.map(i64::cast_unsigned),
            stop_ids,
            stop,
            continues_text: route != Route::Chat,
        };
        let options = Options {
            route,
            is_streamed: self.stream == Some(true),
            streams_usage: self.stream_options.is_some_and(|options| options["include_usage"] == true),
            has_logprobs: alternatives.is_some(),
            has_token_ids: self.return_token_ids == Some(true) || route == Route::Tokens,
            spells_ids: self.return_tokens_as_token_ids == Some(true) || route == Route::Tokens,
            tool_reader,
            most_tool_calls: if self.parallel_tool_calls == Some(false) { 1 } else { usize::MAX },
        };
        Ok((request, options))
    }

    fn prompts(
        &mut self,
        route: Route,
        variables: Map<String, Value>,
        tool_choice: &ToolChoice,
        service: &Service,
    ) -> Result<Vec<Prompt>> {
        match (route, self.messages.take(), self.prompt.take()) {
            (Route::Chat, Some(messages), None) => Ok(vec![service.chat_prompt(messages, variables, tool_choice)?]),
            (Route::Chat, ..) => Err(input_error!("this route takes `messages`, and no `prompt`")),
            (_, None, Some(Prompts::Texts(texts))) if variables.is_empty() => {
                let texts = texts.into_vec();
                if texts.len() > MOST_CHOICES {
                    return Err(input_error!("a request may have at most {MOST_CHOICES} prompts"));
                }
                texts.into_iter().map(|text| service.text_prompt(text)).collect()
            }
            (_, None, Some(Prompts::Ids(ids))) if variables.is_empty() => Ok(vec![ids.into()]),
            (_, None, Some(Prompts::ManyIds(ids))) if variables.is_empty() => {
                Ok(ids.into_iter().map(Prompt::from).collect())
            }
            _ => Err(input_error!("this route takes a `prompt`, and no `messages`, `tools` or `chat_template_kwargs`")),
        }
    }

    /// How many of the likeliest tokens go beside each sampled one. `None` if no log-probabilities are wanted.
    fn alternatives(&self, route: Route, service: &Service) -> Result<Option<u64>> {
        match (route, &self.logprobs, self.top_logprobs) {
            (_, None | Some(Value::Bool(false)), None) => Ok(None),
            (Route::Chat, Some(Value::Bool(true)), count) => Ok(Some(count.unwrap_or(0))),
            // This is how trainers' clients ask vLLM for the sampled token's alone.
            (Route::Tokens, Some(count), None) if *count == 1 && service.episode.is_some() => Ok(Some(0)),
            (Route::Text | Route::Tokens, Some(count), None) if count.is_u64() => Ok(count.as_u64()),
            _ => Err(input_error!(
                "for chat, set `logprobs: true` with any `top_logprobs`; for completions, `logprobs` is a count"
            )),
        }
    }
}

/// Fails if any of `fields`, which are not implemented, would change the answer.
pub(super) fn refuse_unsupported(fields: &Map<String, Value>) -> Result<()> {
    match fields.iter().find(|(name, value)| !changes_nothing(name, value)) {
        Some((name, _)) => Err(input_error!("`{name}` is not supported; leave it out")),
        None => Ok(()),
    }
}

/// Whether a field that is not implemented has a value with no effect. Clients often send a field's default.
fn changes_nothing(name: &str, value: &Value) -> bool {
    match name {
        _ if value.is_null() || LABELS.contains(&name) => true,
        "frequency_penalty" | "presence_penalty" => *value == 0.0,
        "repetition_penalty" | "best_of" => *value == 1.0,
        "echo" => *value == false,
        "add_generation_prompt" => *value == true,
        "logit_bias" => *value == json!({}),
        "response_format" => *value == json!({"type": "text"}),
        _ => false,
    }
}
