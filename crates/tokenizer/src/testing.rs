//! Fixtures that the tests of several modules share.

use anyhow::Result;
use serde_json::{Value, json};
use tidepool_config::Data;
use tidepool_hub::ModelSource;
use tidepool_testing::model_folder;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::Tokenizer;

/// Loads the tokenizer of a [`model_folder`] with `files`.
pub(crate) fn tokenizer(files: &[(&str, &str)], data: &Data) -> Result<Tokenizer> {
    let folder = model_folder(files);
    Tokenizer::load(&ModelSource::open(folder.path().to_str().unwrap(), None)?, data)
}

/// Loads a tokenizer with `template`, a token for each byte, and `special_tokens`. Only `</s>` is listed as an ending.
pub(crate) fn byte_tokenizer(template: &str, special_tokens: &[&str]) -> Tokenizer {
    let mut bytes = Vec::from_iter(ByteLevel::alphabet().into_iter().map(String::from));
    bytes.sort();
    let vocabulary = Value::from_iter(bytes.into_iter().zip(0..));
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    let backend = json!({"pre_tokenizer": byte_level, "decoder": byte_level, "model": model}).to_string();
    let config = json!({"eos_token": "</s>", "additional_special_tokens": special_tokens}).to_string();
    let files = [("tokenizer.json", &*backend), ("tokenizer_config.json", &*config), ("chat_template.jinja", template)];
    tokenizer(&files, &Data::default()).unwrap()
}
