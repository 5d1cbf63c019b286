//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, State};

use super::limits::check_value;
use crate::python_json::Style;

/// Indentation is capped so that a template cannot exhaust memory with it.
const MAX_INDENT: usize = 64;
/// Separators are written once for each item, so a long one could exhaust memory.
const MAX_SEPARATOR_BYTES: usize = 64;

pub(super) fn tojson(
    state: &State<'_, '_>,
    value: &minijinja::Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    check_value(state, value)?;
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let [item_separator, key_separator] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be two strings"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    if item_separator.len().max(key_separator.len()) > MAX_SEPARATOR_BYTES {
        return Err(invalid(format!("a separator is over the limit of {MAX_SEPARATOR_BYTES} bytes")));
    }
    let style = Style {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    Ok(style.value(&serde_json::to_value(value).map_err(invalid)?, 0))
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
