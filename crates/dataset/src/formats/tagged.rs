//! Carries the values that JSON has no form for: bytes, infinities and NaN.
//!
//! In a row's JSON each is an object with one field, its tag: `{"tidepool:bytes":"BASE64"}`, or
//! `{"tidepool:float":"inf"}` with `inf`, `-inf` or `nan`. The Python worker turns those into `bytes` and `float`.

use std::borrow::Cow;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use regex::{Captures, Regex};
use serde_json::Value;

/// Quotes inside a JSON string are escaped, so this never matches within one.
static TAGGED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\{"tidepool:(?<tag>bytes|float)":"(?<text>[A-Za-z0-9+/=-]*)"\}"#).expect("the pattern is valid")
});

/// Strings are matched too, so that the same words within one are passed over.
static STRING_OR_NON_FINITE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|-?Infinity|NaN"#).expect("the pattern is valid"));

pub(super) fn bytes(bytes: &[u8]) -> String {
    format!(r#"{{"tidepool:bytes":"{}"}}"#, BASE64_STANDARD.encode(bytes))
}

/// A JSON number if it is finite.
pub(super) fn float(number: f64) -> String {
    if number.is_finite() {
        return Value::from(number).to_string();
    }
    format!(r#"{{"tidepool:float":"{}"}}"#, number.to_string().to_lowercase())
}

/// `json`, with tags for the bare `Infinity` and `NaN` that Python writes.
pub(super) fn tag_non_finite(json: &str) -> Cow<'_, str> {
    if !json.contains("Infinity") && !json.contains("NaN") {
        return json.into();
    }
    STRING_OR_NON_FINITE.replace_all(json, |found: &Captures<'_>| found[0].parse().map_or(found[0].to_owned(), float))
}

/// `json` as prompts, answers and templates read it. It is borrowed if it has no tags.
///
/// Bytes that are UTF-8 become that text, and other bytes stay tagged. An infinity becomes the text `inf` or `-inf`.
/// NaN becomes null, because data frames mark a gap with it.
pub(crate) fn untagged(json: &str) -> Cow<'_, str> {
    TAGGED.replace_all(json, |found: &Captures<'_>| {
        let value = match (&found["tag"], &found["text"]) {
            ("float", "nan") => Some(Value::Null),
            ("float", infinity) => Some(infinity.into()),
            (_, base64) => {
                BASE64_STANDARD.decode(base64).ok().and_then(|bytes| String::from_utf8(bytes).ok()).map(Value::from)
            }
        };
        value.map_or_else(|| found[0].to_owned(), |value| value.to_string())
    })
}

/// The bytes that `value` stands for, if it is their tag.
pub(crate) fn tagged_bytes(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value["tidepool:bytes"].as_str()?).ok()
}

/// Whether there are tagged bytes anywhere in `json`.
pub(crate) fn holds_bytes(json: &str) -> bool {
    json.contains(r#"{"tidepool:bytes":""#)
}
