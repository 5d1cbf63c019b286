//! One completion that an episode has asked for and got.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tidepool_rollout::Completion;
use tidepool_tokenizer::Tokenizer;

use crate::service::{Prompt, PromptSource};

/// One completion of an episode, with all that it was sampled from.
pub struct Call {
    /// What the model read.
    pub prompt: Arc<Prompt>,
    /// What it wrote.
    pub completion: Completion,
    /// The temperature at which it was sampled.
    pub temperature: f64,
}

impl Call {
    /// The reply's text, with any start that the request has demanded.
    pub fn text(&self, tokenizer: &Tokenizer) -> Result<String> {
        tokenizer.decode(&[self.prompt.prefill(), &self.completion.ids].concat())
    }

    /// The prompt as messages. Text or ids count as one message from the user.
    pub fn messages(&self, tokenizer: &Tokenizer) -> Result<Vec<Value>> {
        let content = match &self.prompt.source {
            PromptSource::Chat { messages, .. } => return Ok(messages.clone()),
            PromptSource::Text(text) => text.clone(),
            PromptSource::Ids => tokenizer.decode(&self.prompt.ids)?,
        };
        Ok(vec![json!({"role": "user", "content": content})])
    }

    /// The reply as a message, with its tool calls set apart if the request had tools.
    pub fn reply(&self, tokenizer: &Tokenizer) -> Result<Value> {
        let text = self.text(tokenizer)?;
        Ok(match &self.prompt.source {
            PromptSource::Chat { variables, .. } if variables.contains_key("tools") => {
                tokenizer.with_variables(variables).read_action(text).to_message()
            }
            _ => json!({"role": "assistant", "content": text}),
        })
    }
}
