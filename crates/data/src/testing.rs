//! Fixtures that the tests of several modules share.

use std::fmt::Debug;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidepool_config::{Data, InputError, Schema, Source};

use crate::{Dataset, ModelSource, Tokenizer};

/// A temporary folder that holds `files`, each a name and a content.
pub(crate) fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    folder
}

/// The message of an error that must be the user's.
#[track_caller]
pub(crate) fn refusal<T: Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert!(InputError::caused(&error), "not an input error: {error:#}");
    format!("{error:#}")
}

#[track_caller]
pub(crate) fn assert_mentions(message: &str, expected: &[&str]) {
    for part in expected {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}

/// Opens `content` as the data file `rows.jsonl`.
pub(crate) fn dataset(content: impl AsRef<[u8]>) -> Result<Dataset> {
    dataset_as("rows.jsonl", content, |_| {})
}

/// Opens it as the file `name`, with any options that `choose` sets.
pub(crate) fn dataset_as(name: &str, content: impl AsRef<[u8]>, choose: impl FnOnce(&mut Source)) -> Result<Dataset> {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join(name);
    std::fs::write(&file, content).unwrap();
    let mut source = file.to_str().unwrap().into();
    choose(&mut source);
    Dataset::open(Schema::Rollouts, &mut [source], &Data::default(), "data.train")
}

/// One token per word, and `<s>` before plain text. It stores truncation and padding, which must be ignored.
pub(crate) fn word_tokenizer() -> Value {
    let special = |id, content| {
        json!({"id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "added_tokens": [special(0, "<s>"), special(1, "</s>")],
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "</s>"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence],
            "pair": [sequence],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "unk_token": "?", "vocab":
            {"<s>": 0, "</s>": 1, "?": 2, "system": 3, "user": 4, "assistant": 5, "a": 6, "b": 7, "c": 8}},
    })
}

/// Loads [`word_tokenizer`] from a model folder to which `files` are added.
pub(crate) fn tokenizer(files: &[(&str, &str)], data: &Data) -> Result<Tokenizer> {
    let words = word_tokenizer().to_string();
    let folder = folder(&[&[("config.json", "{}"), ("tokenizer.json", &words)], files].concat());
    Tokenizer::load(&ModelSource::open(folder.path().to_str().unwrap(), None)?, data)
}
