//! A row as a JSON object: its columns, how their names are compared, and why it cannot be parsed.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;
use tidepool_quote::shorten_message;

/// A JSON object. Its values stay as text, so that numbers keep every digit, and a repeated key stays twice.
pub(crate) struct Columns<'a>(pub Vec<(String, &'a RawValue)>);

impl Columns<'_> {
    pub fn to_json(&self) -> String {
        let fields = Vec::from_iter(self.0.iter().map(|(name, value)| format!("{}:{value}", Value::from(&**name))));
        format!("{{{}}}", fields.join(","))
    }
}

impl<'de> Deserialize<'de> for Columns<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Columns<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

/// A column's name as it is compared.
pub(crate) fn folded(column: &str) -> String {
    column.trim().to_lowercase()
}

/// The message of `error` without its position, whose line may not be the file's.
pub(crate) fn json_error_cause(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    shorten_message(error.to_string().trim_end_matches(&position))
}
