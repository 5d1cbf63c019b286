//! Turns a request's messages or texts into ids.

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tidepool_config::input_error;
use tidepool_image::{PlacedImages, take_images};

use super::tool_choice::ToolChoice;
use crate::service::{Prompt, PromptSource, Service};

/// The limit on messages, their tool calls and tools together. Rendering each takes time and memory before the prompt's
/// length is known.
const MOST_CHAT_ENTRIES: usize = 8192;
const SYSTEM_ROLES: [&str; 2] = ["system", "developer"];

/// The variables of the chat template: a request's `chat_template_kwargs`, and its `tools` if it has any.
pub(super) fn template_variables(given: Option<Map<String, Value>>, tools: Option<Vec<Value>>) -> Map<String, Value> {
    let mut variables = given.unwrap_or_default();
    variables.extend(tools.filter(|tools| !tools.is_empty()).map(|tools| ("tools".into(), tools.into())));
    variables
}

impl Service {
    /// The prompt of a conversation. In an episode, it starts with the ids of any call that it goes on from.
    pub(super) fn chat_prompt(
        &self,
        mut messages: Vec<Value>,
        variables: Map<String, Value>,
        tool_choice: &ToolChoice,
    ) -> Result<Prompt> {
        check_size(&messages, &variables)?;
        let images = take_images(&mut messages, &[]).context("`messages`")?;
        self.refuse_too_many_image_tokens(&images)?;
        let has_own = SYSTEM_ROLES.iter().any(|&role| messages[0]["role"] == role || messages[0]["from"] == role);
        if let Some(message) = self.system_message().filter(|_| !has_own) {
            messages.insert(0, message);
        }
        let tokenizer = self.tokenizer.with_variables(&variables);
        let text = tokenizer.render_messages(&messages).context("`messages`")?;
        self.refuse_far_too_long(&text)?;

        let continued =
            self.episode.as_ref().map(|calls| calls.continue_chat(&messages, &images, &variables, &tokenizer));
        let (mut ids, images) = match continued.transpose()?.flatten() {
            Some(tokens) => tokens,
            None => {
                let ids = tokenizer.encode_rendered(&text).context("`messages`")?;
                let (ids, images) = tokenizer.place_images(ids, &images).context("`messages`")?;
                images.check().context("`messages`")?;
                (ids, images)
            }
        };
        let prefill = match tool_choice {
            ToolChoice::Call(name) => tokenizer.encode_call_opening(&text, name.as_deref())?,
            ToolChoice::Auto | ToolChoice::None => Vec::new(),
        };
        ids.extend(&prefill);
        Ok(Prompt { ids, images, num_prefilled: prefill.len(), source: PromptSource::Chat { messages, variables } })
    }

    /// The prompt of a text to continue. In an episode, it starts with the ids of any call that it goes on from.
    pub(super) fn text_prompt(&self, text: String) -> Result<Prompt> {
        self.refuse_far_too_long(&text)?;
        let continued = self.episode.as_ref().map(|episode| episode.continue_text(&text, &self.tokenizer));
        let ids = match continued.transpose()?.flatten() {
            Some(ids) => ids,
            None => self.tokenizer.encode_plain(&text)?,
        };
        Ok(Prompt { ids, images: PlacedImages::default(), num_prefilled: 0, source: PromptSource::Text(text) })
    }
}

fn check_size(messages: &[Value], variables: &Map<String, Value>) -> Result<()> {
    let num_calls: usize = messages.iter().filter_map(|message| message["tool_calls"].as_array()).map(Vec::len).sum();
    let num_tools = variables.get("tools").and_then(Value::as_array).map_or(0, Vec::len);
    if messages.is_empty() {
        Err(input_error!("`messages`: the list has no messages; add one"))
    } else if messages.len() + num_calls + num_tools > MOST_CHAT_ENTRIES {
        Err(input_error!("a request may have at most {MOST_CHAT_ENTRIES} messages, tool calls and tools together"))
    } else {
        Ok(())
    }
}
