//! Writes a tree as RON.

use super::{Brackets, Entry, Group, Node, Value, identifier};

const WIDTH: usize = 100;
const INDENT: &str = "    ";

impl Node {
    /// The value on one line. Texts that differ only in layout and comments give the same line.
    pub fn to_line(&self) -> String {
        match &self.value {
            Value::Text(text) => ron::to_string(text).expect("any string can be written as RON"),
            // `ron` writes 1e-8 with all its zeros.
            Value::Word(word) => match word.parse::<f64>() {
                Ok(number) if word.contains('.') && number.is_finite() => format!("{number:?}"),
                _ => word.clone(),
            },
            Value::Group(group) => {
                let entries = group.entries.iter().map(|entry| group.label(entry) + &entry.node.to_line());
                group.enclose(&entries.collect::<Vec<_>>().join(", "))
            }
        }
    }

    /// The value with one entry to a line in every group that is too wide for one.
    pub fn to_lines(&self) -> String {
        self.wrapped(0, 0)
    }

    /// The nearest JSON. A variant becomes its name.
    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Group(group) if group.has_keys() => {
                group.entries.iter().filter_map(|entry| Some((entry.key_text()?, entry.node.to_json()))).collect()
            }
            Value::Group(group) => group.entries.iter().map(|entry| entry.node.to_json()).collect(),
            _ => self.read().unwrap_or_else(|_| self.to_line().into()),
        }
    }

    fn wrapped(&self, depth: usize, label_width: usize) -> String {
        let line = self.to_line();
        let indent = INDENT.repeat(depth);
        match &self.value {
            Value::Group(group) if !group.entries.is_empty() && indent.len() + label_width + line.len() >= WIDTH => {
                let entries = group.entries.iter().map(|entry| {
                    let label = group.label(entry);
                    format!("{indent}{INDENT}{label}{},\n", entry.node.wrapped(depth + 1, label.len()))
                });
                group.enclose(&format!("\n{}{indent}", entries.collect::<String>()))
            }
            _ => line,
        }
    }
}

impl Group {
    fn enclose(&self, body: &str) -> String {
        let (open, close) = self.brackets.pair();
        format!("{}{open}{body}{close}", self.name.as_deref().unwrap_or_default())
    }

    /// What comes before the entry's value.
    fn label(&self, entry: &Entry) -> String {
        let Some(key) = &entry.key else { return String::new() };
        match &key.value {
            Value::Text(name) if self.brackets == Brackets::Round => {
                format!("{}{name}: ", if identifier(name).is_some() { "" } else { "r#" })
            }
            _ => format!("{}: ", key.to_line()),
        }
    }
}
