//! The `tojson` filter of transformers, which is Python's `json.dumps`. Its spacing and escapes end up in prompts.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, State};
use serde_json::Value;

use crate::template::jinja::check_value;

/// Indentation is capped so that a template cannot exhaust memory with it.
const MAX_INDENT: usize = 64;
/// So are separators, which are written once for each item.
const MAX_SEPARATOR_BYTES: usize = 64;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
}

pub(crate) fn tojson(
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

/// `value` as `json.dumps` writes it with its usual spacing.
pub(crate) fn dumps(value: &Value) -> String {
    let style = Style {
        ensure_ascii: false,
        sort_keys: false,
        indent: None,
        item_separator: ", ".into(),
        key_separator: ": ".into(),
    };
    style.value(value, 0)
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

impl Style {
    fn value(&self, value: &Value, depth: usize) -> String {
        match value {
            Value::String(text) => self.string(text),
            Value::Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
            Value::Array(items) => {
                self.enclose('[', items.iter().map(|item| self.value(item, depth + 1)).collect(), ']', depth)
            }
            Value::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                if self.sort_keys {
                    fields.sort_by_key(|&(key, _)| key);
                }
                let field = |(key, value): (&String, _)| {
                    format!("{}{}{}", self.string(key), self.key_separator, self.value(value, depth + 1))
                };
                self.enclose('{', fields.into_iter().map(field).collect(), '}', depth)
            }
            scalar => scalar.to_string(),
        }
    }

    fn enclose(&self, open: char, items: Vec<String>, close: char, depth: usize) -> String {
        let line_break = |depth| match self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
            _ => String::new(),
        };
        let (inner, outer) = (line_break(depth + 1), line_break(depth));
        format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.item_separator)))
    }

    fn string(&self, text: &str) -> String {
        let json = Value::from(text).to_string();
        if !self.ensure_ascii {
            return json;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        json.encode_utf16().map(escape).collect()
    }
}

/// Rust switches to an exponent at the same sizes as Python, but Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>())) {
        Some((mantissa, Ok(exponent))) => format!("{mantissa}e{exponent:+03}"),
        _ => text,
    }
}
