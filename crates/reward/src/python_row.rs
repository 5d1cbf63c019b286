//! How a row goes to Python.

use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;
use tidepool_dataset::Example;
use tidepool_tokenizer::Prompt;

/// A row, as the handlers get it.
#[derive(Serialize)]
pub(crate) struct PythonRow<'a> {
    /// The prompt as the row has it: a string, or a list of messages.
    prompt: Prompt,
    messages: Vec<Value>,
    is_conversation: bool,
    answer: &'a RawValue,
    source: &'a str,
    columns: &'a RawValue,
    #[serde(serialize_with = "images_of")]
    images: &'a Example,
}

impl<'a> From<&'a Example> for PythonRow<'a> {
    fn from(example: &'a Example) -> Self {
        Self {
            prompt: if example.is_conversation() {
                example.prompt.clone()
            } else {
                Prompt::Text(example.prompt.text())
            },
            messages: example.prompt.as_messages("user"),
            is_conversation: example.is_conversation(),
            answer: example.stored_answer(),
            source: &example.source,
            columns: example.columns(),
            images: example,
        }
    }
}

/// Writes the images of `example` as data URLs.
pub(crate) fn images_of<S: Serializer>(example: &&Example, serializer: S) -> Result<S::Ok, S::Error> {
    example.images().map_err(|error| S::Error::custom(format!("{error:#}")))?.serialize(serializer)
}

/// The arguments of a handler's `describe`, which checks the code against a row.
#[derive(Serialize)]
pub(crate) struct SampleRow<'a> {
    pub row: PythonRow<'a>,
}
