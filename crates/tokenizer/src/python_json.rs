//! JSON as Python's `json.dumps` writes it. Its spacing and escapes end up in prompts.

use serde_json::Value;

/// The options of `json.dumps`.
pub(crate) struct Style {
    pub ensure_ascii: bool,
    pub sort_keys: bool,
    pub indent: Option<usize>,
    pub item_separator: String,
    pub key_separator: String,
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

impl Style {
    /// The JSON of `value`, which lies inside `depth` lists and objects.
    pub fn value(&self, value: &Value, depth: usize) -> String {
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
        let inner = line_break(depth + 1);
        let outer = line_break(depth);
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
