//! Reads a request. One that asks for something which is not implemented is refused, never ignored.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tidepool_config::input_error;
use tidepool_tokenizer::Tokenizer;

use crate::service::{CompletionRequest, Service};

const MOST_CHOICES: usize = 256;
/// The limit on messages, their tool calls and tools together. Rendering each takes time and memory before the prompt's
/// length is known.
const MOST_CHAT_ENTRIES: usize = 8192;
const MOST_ALTERNATIVES: u64 = 20;
const MOST_STOP_STRINGS: usize = 16;
/// The default `max_tokens` of OpenAI's completions route.
const DEFAULT_TEXT_TOKENS: usize = 16;
const SYSTEM_ROLES: [&str; 2] = ["system", "developer"];
/// Fields that have no bearing on the answer.
const LABELS: [&str; 6] = ["model", "user", "metadata", "store", "safety_identifier", "prompt_cache_key"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Text,
}

#[derive(Deserialize)]
pub(super) struct Body {
    messages: Option<Vec<Value>>,
    prompt: Option<Prompts>,
    tools: Option<Vec<Value>>,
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
    logprobs: Option<Value>,
    top_logprobs: Option<u64>,
    return_token_ids: Option<bool>,
    stream: Option<bool>,
    stream_options: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
enum Strings {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string, a list of token ids, or a list of either")]
enum Prompts {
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
    /// With tools, the tokenizer that has their schemas, and so can read their calls.
    pub tool_reader: Option<Tokenizer>,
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
    pub fn read(self, route: Route, service: &Service) -> Result<(CompletionRequest, Options)> {
        let tokenizer = &service.tokenizer;
        if let Some((name, _)) = self.others.iter().find(|(name, value)| !changes_nothing(name, value)) {
            return Err(input_error!("`{name}` is not supported; leave it out"));
        }
        let tools = self.tools.unwrap_or_default();
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        let num_tools = tools.len();
        let has_tools = num_tools > 0;
        variables.extend(has_tools.then(|| ("tools".into(), tools.into())));
        let with_variables = tokenizer.with_variables(&variables);
        let tool_reader = has_tools.then(|| with_variables.clone().into_owned());
        tool_reader.as_ref().map(Tokenizer::tool_call_format).transpose()?;
        let prompts = match (route, self.messages, self.prompt) {
            (Route::Chat, Some(mut messages), None) => {
                if messages.is_empty() {
                    return Err(input_error!("`messages`: the list has no messages; add one"));
                }
                let calls = messages.iter().filter_map(|message| message["tool_calls"].as_array());
                if messages.len() + calls.map(Vec::len).sum::<usize>() + num_tools > MOST_CHAT_ENTRIES {
                    return Err(input_error!(
                        "a request may have at most {MOST_CHAT_ENTRIES} messages, tool calls and tools together"
                    ));
                }
                let has_own =
                    SYSTEM_ROLES.iter().any(|&role| messages[0]["role"] == role || messages[0]["from"] == role);
                if let Some(message) = service.system_message().filter(|_| !has_own) {
                    messages.insert(0, message);
                }
                let text = with_variables.render_messages(&messages).context("`messages`")?;
                service.refuse_far_too_long(&text)?;
                vec![tokenizer.encode_rendered(&text).context("`messages`")?]
            }
            (Route::Chat, ..) => return Err(input_error!("this route takes `messages`, and no `prompt`")),
            (_, None, Some(Prompts::Texts(texts))) if variables.is_empty() => {
                let texts = texts.into_vec();
                if texts.len() > MOST_CHOICES {
                    return Err(input_error!("a request may have at most {MOST_CHOICES} prompts"));
                }
                texts.iter().try_for_each(|text| service.refuse_far_too_long(text))?;
                texts.iter().map(|text| tokenizer.encode_plain(text)).collect::<Result<_>>()?
            }
            (_, None, Some(Prompts::Ids(ids))) if variables.is_empty() => vec![ids],
            (_, None, Some(Prompts::ManyIds(ids))) if variables.is_empty() => ids,
            _ => {
                return Err(input_error!(
                    "this route takes a `prompt`, and no `messages`, `tools` or `chat_template_kwargs`"
                ));
            }
        };
        let alternatives = match (route, self.logprobs, self.top_logprobs) {
            (_, None | Some(Value::Bool(false)), None) => None,
            (Route::Chat, Some(Value::Bool(true)), count) => Some(count.unwrap_or(0)),
            (Route::Text, Some(count), None) if count.is_u64() => count.as_u64(),
            _ => {
                return Err(input_error!(
                    "for chat, set `logprobs: true` with any `top_logprobs`; for completions, `logprobs` is a count"
                ));
            }
        };
        let count = self.n.unwrap_or(1);
        let stop = self.stop.map(Strings::into_vec).unwrap_or_default();
        if alternatives > Some(MOST_ALTERNATIVES)
            || count.saturating_mul(prompts.len()) > MOST_CHOICES
            || stop.len() > MOST_STOP_STRINGS
        {
            return Err(input_error!(
                "a request may have at most {MOST_CHOICES} completions, \
                 {MOST_ALTERNATIVES} top log-probabilities and {MOST_STOP_STRINGS} stop strings"
            ));
        }
        let request = CompletionRequest {
            prompts,
            count,
            max_tokens: self
                .max_completion_tokens
                .or(self.max_tokens)
                .or((route == Route::Text).then_some(DEFAULT_TEXT_TOKENS)),
            temperature: self.temperature.unwrap_or(1.0),
            top_p: self.top_p.unwrap_or(1.0),
            // For vLLM, 0 and -1 mean no limit.
            top_k: self.top_k.and_then(|count| count.try_into().ok()).filter(|&count| count > 0),
            min_p: self.min_p.unwrap_or(0.0),
            alternatives: alternatives.unwrap_or(0) as usize,
            seed: self.seed.map(i64::cast_unsigned),
            stop,
            continues_text: route == Route::Text,
        };
        let options = Options {
            route,
            is_streamed: self.stream == Some(true),
            streams_usage: self.stream_options.is_some_and(|options| options["include_usage"] == true),
            has_logprobs: alternatives.is_some(),
            has_token_ids: self.return_token_ids == Some(true),
            tool_reader,
        };
        Ok((request, options))
    }
}

/// Whether a field that is not implemented has a value with no effect. Clients often send a field's default.
fn changes_nothing(name: &str, value: &Value) -> bool {
    match name {
        _ if value.is_null() || LABELS.contains(&name) => true,
        "frequency_penalty" | "presence_penalty" => *value == 0.0,
        "repetition_penalty" | "best_of" => *value == 1.0,
        "echo" => *value == false,
        "parallel_tool_calls" => *value == true,
        "tool_choice" => value == "auto",
        "logit_bias" => *value == json!({}),
        "response_format" => *value == json!({"type": "text"}),
        _ => false,
    }
}
