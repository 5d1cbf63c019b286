//! RON text as a tree that remembers where each value came from.
//!
//! `ron::Value` forgets enum variants and positions, which overrides and error messages need. Strings and numbers are
//! still read and written by `ron`.

mod deserialize;
mod difference;
mod parse;
mod print;

use serde::Serialize;

pub use self::difference::Difference;
use crate::setting_path::Segment;

/// Bounds the recursion of everything that walks a tree.
pub(crate) const MAX_DEPTH: usize = 32;

#[derive(Debug, Clone)]
pub(crate) struct Node {
    pub value: Value,
    pub origin: Origin,
    /// The text of an unquoted `--set` value. Only the setting's type can tell whether `123` is a number or a string.
    pub bare: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A byte offset in the config's text: of the value's key, if it has one.
    File(usize),
    /// An index into the overrides.
    Override(usize),
    /// Text that the program wrote.
    Generated,
}

#[derive(Debug, Clone)]
pub(crate) enum Value {
    /// A string, with its escapes undone.
    Text(String),
    /// A number or an identifier, as written.
    Word(String),
    Group(Group),
}

/// A struct, tuple, list or map. Either every entry has a key or none has.
#[derive(Debug, Clone)]
pub(crate) struct Group {
    /// The struct or variant named before the bracket.
    pub name: Option<String>,
    pub brackets: Brackets,
    pub entries: Vec<Entry>,
}

#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub key: Option<Node>,
    pub node: Node,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Brackets {
    Round,
    Square,
    Curly,
}

impl Brackets {
    fn pair(self) -> (char, char) {
        match self {
            Self::Round => ('(', ')'),
            Self::Square => ('[', ']'),
            Self::Curly => ('{', '}'),
        }
    }
}

impl Node {
    pub fn new(value: Value, origin: Origin) -> Self {
        Self { value, origin, bare: None }
    }

    /// The tree of any serializable value.
    pub fn of(value: &impl Serialize) -> anyhow::Result<Self> {
        Ok(Self::parse(&ron::to_string(value)?, Origin::Generated, 0)?)
    }

    /// This struct, with the fields of `defaults` that it lacks. Anything else stays as it is.
    pub fn over(mut self, defaults: Self) -> Self {
        if let (Value::Group(own), Value::Group(defaults)) = (&mut self.value, defaults.value)
            && own.has_keys()
        {
            let named: Vec<_> = own.entries.iter().map(Entry::key_text).collect();
            own.entries.extend(defaults.entries.into_iter().filter(|entry| !named.contains(&entry.key_text())));
        }
        self
    }

    pub fn field_mut(&mut self, name: &str) -> Option<&mut Self> {
        let Value::Group(group) = &mut self.value else { return None };
        group.entries.iter_mut().find(|entry| entry.key_text().as_deref() == Some(name)).map(|entry| &mut entry.node)
    }

    pub fn is_none(&self) -> bool {
        matches!(&self.value, Value::Word(word) if word == "None")
    }

    /// The value at `path`, or else the nearest that would hold it. Never the root.
    pub fn nearest(&self, path: &[Segment]) -> Option<&Self> {
        let Value::Group(group) = &self.value else { return None };
        let (segment, rest) = path.split_first()?;
        let child = &group.entries[group.position(segment)?].node;
        child.nearest(rest).or(Some(child))
    }
}

impl Group {
    /// Whether this can stand for a struct or a map. `()` both can and [`Self::has_items`].
    pub fn has_keys(&self) -> bool {
        self.brackets != Brackets::Square && self.entries.iter().all(|entry| entry.key.is_some())
    }

    /// Whether this can stand for a list or a tuple.
    pub fn has_items(&self) -> bool {
        self.brackets != Brackets::Curly && self.entries.iter().all(|entry| entry.key.is_none())
    }

    pub fn position(&self, segment: &Segment) -> Option<usize> {
        if self.has_keys() {
            self.entries.iter().position(|entry| entry.key_text().as_deref() == Some(segment.as_str()))
        } else {
            segment.index().filter(|&index| index < self.entries.len())
        }
    }
}

impl Entry {
    pub fn key_text(&self) -> Option<String> {
        self.key.as_ref().map(|key| match &key.value {
            Value::Text(text) => text.clone(),
            _ => key.to_line(),
        })
    }
}

/// The name that `word` spells, if it is an identifier. A raw one, `r#a-b`, may hold more kinds of character.
pub(crate) fn identifier(word: &str) -> Option<&str> {
    if let Some(raw) = word.strip_prefix("r#") {
        let is_valid = !raw.is_empty() && raw.chars().all(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c));
        return is_valid.then_some(raw);
    }
    let is_valid =
        word.starts_with(|c: char| !c.is_ascii_digit()) && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_valid.then_some(word)
}

fn integer(word: &str) -> Option<i128> {
    ron::from_str::<u64>(word).map(i128::from).or_else(|_| ron::from_str::<i64>(word).map(i128::from)).ok()
}

fn float(word: &str) -> Option<f64> {
    ron::from_str(word).ok()
}

/// The start of `text`, with secrets masked and control characters made visible, to quote in a one-line message.
fn excerpt(text: &str) -> String {
    let text = crate::redact(text);
    let mut characters = text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() });
    let start: String = characters.by_ref().take(48).collect();
    if characters.next().is_some() { start + "..." } else { start }
}
