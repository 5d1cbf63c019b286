//! One row, and how a column is found in it.

use anyhow::Result;
use serde_json::value::RawValue;
use tidepool_config::{input_error, unknown_name};
use tidepool_quote::{quote, shorten};

use crate::formats::{Columns, folded, holds_bytes, json_error_cause};

pub(crate) struct Row<'a> {
    pub origin: String,
    pub text: &'a str,
    columns: Columns<'a>,
}

impl<'a> Row<'a> {
    pub fn parse(origin: String, text: &'a str) -> Result<Self> {
        let error = match serde_json::from_str(text) {
            Ok(columns) => return Ok(Self { origin, text, columns }),
            Err(error) => error,
        };
        let column = error.column();
        let rest = text.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let problem = if !text.trim_start().starts_with('{') {
            format!("{} is not a JSON object; write each row as one", quote(text))
        } else if error.is_eof() {
            "the line ends before its object does; each row must be whole and on one line".into()
        } else if ["NaN", "Infinity"].iter().any(|word| rest.starts_with(word)) {
            // Python writes these unless told not to.
            format!("column {column}: JSON has no NaN or Infinity; write null instead")
        } else {
            format!("not valid JSON at column {column}: {}; correct the line", json_error_cause(&error))
        };
        Err(input_error!("{origin}: {problem}"))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.0.iter().map(|(name, _)| name.as_str())
    }

    /// The first of `names` whose value is not null. A dot leads into an object.
    pub fn find<'n>(&self, names: &'n [impl AsRef<str>]) -> Result<Option<(&'n str, &'a RawValue)>> {
        for name in names.iter().map(AsRef::as_ref) {
            if let Some(value) = self.find_in(&self.columns, name)?.filter(|value| value.get() != "null") {
                return Ok(Some((name, value)));
            }
        }
        Ok(None)
    }

    /// Letter case counts only if some column has the name exactly.
    fn find_in(&self, Columns(columns): &Columns<'a>, name: &str) -> Result<Option<&'a RawValue>> {
        let is_exact = columns.iter().any(|(column, _)| column == name);
        let is_like = |column: &str| {
            column.trim().eq_ignore_ascii_case(name) || (!name.is_ascii() && folded(column) == folded(name))
        };
        let mut found = columns.iter().filter(|(column, _)| if is_exact { column == name } else { is_like(column) });
        match (found.next(), found.next(), name.split_once('.')) {
            (Some((first, _)), Some((second, _)), _) => Err(input_error!(
                "{}: the columns {} and {} could both be {}; rename one",
                self.origin,
                quote(first),
                quote(second),
                quote(name)
            )),
            (Some(&(_, value)), ..) => Ok(Some(value)),
            (None, _, Some((outer, inner))) => {
                let object = self
                    .find_in(&Columns(columns.clone()), outer)?
                    .and_then(|value| serde_json::from_str(value.get()).ok());
                object.map_or(Ok(None), |object| self.find_in(&object, inner))
            }
            _ => Ok(None),
        }
    }

    /// The error for a `column`, which `setting` names, that is not there or is null.
    pub fn lacks(&self, setting: &str, column: &str) -> anyhow::Error {
        if self.names().any(|name| folded(name) == folded(column)) {
            return input_error!(
                "{}: the column {} is empty; fill it in, or remove the row",
                self.origin,
                quote(column)
            );
        }
        input_error!("{}: {}", self.origin, missing_column(setting, column, self.names()))
    }

    pub fn unusable(&self, column: &str, value: &RawValue, problem: &str) -> anyhow::Error {
        let problem =
            if holds_bytes(value.get()) { "it has bytes that are not UTF-8; store them as text" } else { problem };
        input_error!("{}: the column {} holds {}: {problem}", self.origin, quote(column), quote(value.get()))
    }
}

/// Says that `setting` names a `column` which is not among those `present`.
pub(crate) fn missing_column<'a>(setting: &str, column: &str, present: impl Iterator<Item = &'a str>) -> String {
    const MAX_LISTED: usize = 30;
    let present: Vec<String> = present.take(MAX_LISTED).map(shorten).collect();
    if present.is_empty() {
        return "the row has no columns; remove it".into();
    }
    let present: Vec<&str> = present.iter().map(String::as_str).collect();
    format!("{setting} names an {}. Change that setting or the row", unknown_name("column", &shorten(column), &present))
}
