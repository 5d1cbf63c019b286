//! One row of a data set, whatever format it was read from.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tidepool_image::{Image, Size};
use tidepool_tokenizer::{Prompt, Tokenizer};

use crate::images::RowImage;

/// A prompt, with the rest of its row.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Example {
    /// What the model is asked. For a row of plain text or a whole conversation, all of it.
    pub prompt: Prompt,
    /// The right answers, any of which will do. A number is kept as it was written, less any `.0`.
    pub answers: Vec<String>,
    /// A demonstration's response, or the chosen and the rejected one.
    pub responses: Vec<Prompt>,
    /// The name of its source.
    pub source: Arc<str>,
    /// Where the row is, as `file:line`.
    pub origin: String,
    /// The row as JSON, which is parsed only for those who ask.
    pub(crate) row: Arc<str>,
    /// The answer as JSON.
    pub(crate) stored_answer: Box<str>,
    /// Whether the row's own prompt is a list of messages.
    pub(crate) is_conversation: bool,
    /// A string prompt with the row's system column before it, for a model that has no chat template.
    pub(crate) plain_prompt: Option<Prompt>,
    /// The config's system prompt, if any, for a prompt that an environment puts in place of the row's.
    pub(crate) system_prompt: Option<Arc<str>>,
    /// What the row adds to the chat template's variables.
    pub(crate) variables: Option<Arc<Map<String, Value>>>,
    /// One for each image part of the prompt, and then of the response.
    pub(crate) images: Vec<RowImage>,
}

impl Example {
    /// An example that does not come from a data set. `origin` stands for it in messages.
    pub fn new(prompt: Prompt, answer: Option<String>, origin: impl Into<String>) -> Self {
        Self {
            is_conversation: matches!(prompt, Prompt::Messages(_)),
            prompt,
            stored_answer: Value::from(answer.clone()).to_string().into(),
            answers: answer.into_iter().collect(),
            responses: Vec::new(),
            source: "".into(),
            origin: origin.into(),
            row: "{}".into(),
            plain_prompt: None,
            system_prompt: None,
            variables: None,
            images: Vec::new(),
        }
    }

    /// Every column of its row, as a JSON object.
    pub fn columns(&self) -> &RawValue {
        serde_json::from_str(&self.row).expect("it was parsed when it was read")
    }

    /// The images of its row, in the order of their places in the conversation.
    pub fn images(&self) -> Result<Vec<Image>> {
        let load = |(image, number): (&RowImage, usize)| {
            image.load().with_context(|| format!("{}: image {number}", self.origin))
        };
        self.images.iter().zip(1..).map(load).collect()
    }

    /// The size of each of its row's images, which is known without reading them.
    pub fn image_sizes(&self) -> impl ExactSizeIterator<Item = Size> {
        self.images.iter().map(RowImage::size)
    }

    /// The prompt that `messages` make in place of the row's own. The config's system prompt applies to it too.
    pub fn prompt_from(&self, messages: &[Value]) -> Result<Prompt, String> {
        let mut prompt = Prompt::try_from(Value::from(messages))?;
        if let Some(text) = &self.system_prompt {
            prompt.add_system_message(text);
        }
        Ok(prompt)
    }

    /// `tokenizer`, with whatever this row adds to the chat template's variables.
    #[doc(hidden)]
    pub fn tokenizer<'a>(&self, tokenizer: &'a Tokenizer) -> Cow<'a, Tokenizer> {
        self.variables.as_ref().map_or(Cow::Borrowed(tokenizer), |variables| tokenizer.with_variables(variables))
    }

    /// The prompt to give `tokenizer`. A model with no template reads a system column as the start of a string prompt.
    #[doc(hidden)]
    pub fn prompt_for(&self, tokenizer: &Tokenizer) -> &Prompt {
        let has_template = tokenizer.template_origin().is_some();
        self.plain_prompt.as_ref().filter(|_| !has_template).unwrap_or(&self.prompt)
    }

    /// Whether the row's own prompt is a list of messages.
    pub fn is_conversation(&self) -> bool {
        self.is_conversation
    }

    /// The answer as the row has it, in JSON.
    pub fn stored_answer(&self) -> &RawValue {
        serde_json::from_str(&self.stored_answer).expect("it was parsed when it was read")
    }
}
