//! Turns a prompt into the ids that transformers would give.

use anyhow::Result;
use serde_json::Value;
use tidepool_config::input_error;
use tidepool_quote::{quote, shorten_message};

use super::Tokenizer;
use super::markup::is_written_out;
use crate::Prompt;
use crate::conversation::{Message, Role};
use crate::template::ChatTemplate;

/// How a prompt reaches the model.
pub(super) enum PromptForm<'a> {
    /// As text to continue, with no template.
    Plain(String),
    /// As text to which the model's template has been applied already.
    Templated(String),
    /// As messages that go through the template.
    Chat(&'a ChatTemplate, Vec<Message>),
}

impl Tokenizer {
    /// The ids from which the model continues `prompt`.
    ///
    /// They equal those of transformers' `apply_chat_template(messages, add_generation_prompt=True)`, or those of
    /// `tokenizer(text)` for a string when `data.chat` is off or there is no template. It is an error if the template
    /// leaves out any of the prompt.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        match self.form_of(prompt)? {
            PromptForm::Plain(text) => self.encode_plain(&text),
            PromptForm::Templated(text) => self.encode_rendered(&text),
            PromptForm::Chat(template, messages) => self.encode_rendered(&template.render_prompt(messages)?),
        }
    }

    /// The ids from which the model continues a client's `messages`, which go through the template whatever they say.
    pub fn encode_messages(&self, messages: &[Value]) -> Result<Vec<u32>> {
        self.encode_rendered(&self.render_messages(messages)?)
    }

    /// The text that [`encode_messages`](Self::encode_messages) encodes.
    pub fn render_messages(&self, messages: &[Value]) -> Result<String> {
        let messages = Message::read_all(messages)?;
        self.require_template()?.render_prompt(messages)
    }

    /// The ids of `text` with no chat template, as `tokenizer(text)` gives them, but never with two BOS tokens.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.backend.encode_fast(text, true).map_err(|error| cannot_encode(text, &error))?;
        let ids = encoding.get_ids();
        Ok(ids[usize::from(self.doubles_bos(ids))..].to_vec())
    }

    /// The ids of a template's `text`. That has its own special tokens, so none are added.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.backend.encode_fast(text, false).map_err(|error| cannot_encode(text, &error))?.get_ids().to_vec())
    }

    /// Whether the tokenizer has put a BOS token before one that the text began with.
    pub(super) fn doubles_bos(&self, ids: &[u32]) -> bool {
        self.added_bos_id.is_some_and(|bos| ids.starts_with(&[bos, bos]))
    }

    pub(super) fn form_of(&self, prompt: &Prompt) -> Result<PromptForm<'_>> {
        let mut messages = match prompt {
            Prompt::Text(text) if !self.text_is_chat || self.template.is_none() => {
                return Ok(PromptForm::Plain(text.clone()));
            }
            prompt => Message::read_all(&prompt.as_messages("user"))?,
        };
        // The template writes the BOS token itself.
        if let Some(question) = messages.iter_mut().find(|message| !message.role.is_system())
            && let Some(rest) = self.markup.leading_bos.as_ref().and_then(|bos| question.content.strip_prefix(bos))
            && !self.markup.is_templated(&question.content)
        {
            question.content = rest.into();
        }
        let template = self.require_template()?;

        // verl's layout has such text as the content of one message.
        let (system, text) = match &messages[..] {
            [user] if user.role == Role::User => ("", &user.content),
            [system, user] if system.role.is_system() && user.role == Role::User => {
                (system.content.trim(), &user.content)
            }
            _ => return Ok(PromptForm::Chat(template, messages)),
        };
        let is_own_markup = self.markup.is_templated(text);
        if !is_own_markup && !is_written_out(text) {
            return Ok(PromptForm::Chat(template, messages));
        }
        if let Some(lost) = Some(system).filter(|system| !text.contains(system)).or(template.first_unnamed_tool(text)) {
            return Err(input_error!(
                "the prompt is templated already, so {} cannot be added to it; write the prompt as a list of messages",
                quote(lost)
            ));
        }
        let missing_bos = self.markup.leading_bos.as_deref().filter(|bos| !text.trim_start().starts_with(bos));
        Ok(if is_own_markup {
            PromptForm::Templated([missing_bos.unwrap_or_default(), text].concat())
        } else {
            PromptForm::Plain(text.clone())
        })
    }

    pub(super) fn require_template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or_else(|| {
            input_error!(
                "the prompt is a list of messages or has a system prompt, but the model has no chat template; \
                 set data.chat_template to a Jinja file, or write prompts as strings"
            )
        })
    }
}

pub(super) fn cannot_encode(text: &str, error: &tokenizers::Error) -> anyhow::Error {
    let text = quote(text);
    let cause = shorten_message(&error.to_string());
    input_error!("the model's tokenizer cannot encode {text}: {cause}; change or remove that prompt")
}
