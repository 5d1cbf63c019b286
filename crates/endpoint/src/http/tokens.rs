//! The requests of clients that work in token ids, as vLLM takes them.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tidepool_config::input_error;

use super::prompts::template_variables;
use super::request::{Body, Options, Prompts, Route, refuse_unsupported};
use super::tool_choice::ToolChoice;
use crate::service::{CompletionRequest, Service};

/// Sampling parameters that only say how to write text, of which a reply in ids has none.
const ABOUT_TEXT: [&str; 2] = ["skip_special_tokens", "detokenize"];

/// The body of `/inference/v1/generate`.
#[derive(Deserialize)]
pub(super) struct GenerateBody {
    token_ids: Vec<u32>,
    sampling_params: Body,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl GenerateBody {
    pub fn read(self, service: &Service) -> Result<(CompletionRequest, Options)> {
        refuse_unsupported(&self.others)?;
        let mut body = self.sampling_params;
        body.others.retain(|name, _| !ABOUT_TEXT.contains(&name.as_str()));
        body.prompt = Some(Prompts::Ids(self.token_ids));
        body.read(Route::Tokens, service)
    }
}

/// The body of `/tokenize`.
#[derive(Deserialize)]
pub(super) struct TokenizeBody {
    messages: Option<Vec<Value>>,
    prompt: Option<String>,
    tools: Option<Vec<Value>>,
    chat_template_kwargs: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl TokenizeBody {
    /// The ids that a request with the same fields would have as its prompt.
    pub fn answer(self, service: &Service) -> Result<Value> {
        refuse_unsupported(&self.others)?;
        let variables = template_variables(self.chat_template_kwargs, self.tools);
        let prompt = match (self.messages, self.prompt) {
            (Some(messages), None) => service.chat_prompt(messages, variables, &ToolChoice::Auto)?,
            (None, Some(text)) if variables.is_empty() => service.text_prompt(text)?,
            _ => return Err(input_error!("this route takes either `messages`, with any `tools`, or a `prompt`")),
        };
        if !prompt.images().is_empty() {
            return Err(input_error!("ids cannot carry an image; send the messages to /v1/chat/completions"));
        }
        Ok(json!({"tokens": prompt.ids, "count": prompt.ids.len(), "max_model_len": service.context}))
    }
}
