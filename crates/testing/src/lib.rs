//! Helpers that the unit tests of several crates share. Only tests depend on this crate.

use std::fmt::Debug;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidepool_config::InputError;

/// A temporary folder that holds `files`, each a name and a content.
pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    folder
}

/// The message of an error that must be the user's.
#[track_caller]
pub fn refusal<T: Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert!(InputError::caused(&error), "not an input error: {error:#}");
    format!("{error:#}")
}

/// Panics unless `message` contains each of the `expected` texts.
#[track_caller]
pub fn assert_mentions(message: &str, expected: &[&str]) {
    for part in expected {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}

/// An entry for the `added_tokens` of a `tokenizer.json`.
pub fn special_token(id: u32, content: &str) -> Value {
    json!({"id": id, "content": content, "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
}

/// A `tokenizer.json` with one token per word, and `<s>` before plain text.
///
/// It stores truncation and padding, which must be ignored.
pub fn word_tokenizer() -> Value {
    let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "added_tokens": [special_token(0, "<s>"), special_token(1, "</s>")],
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

/// A model folder that has [`word_tokenizer`] and no weights. `files` are added to it, or replace its own.
pub fn model_folder(files: &[(&str, &str)]) -> TempDir {
    let words = word_tokenizer().to_string();
    folder(&[&[("config.json", "{}"), ("tokenizer.json", &words)], files].concat())
}
