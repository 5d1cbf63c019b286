//! Reads RON text into a tree, and explains the slips that people make in it.

use std::collections::HashSet;
use std::fmt;

use super::{Brackets, Entry, Group, MAX_DEPTH, Node, Origin, Value, excerpt, float, identifier, integer};
use crate::secrets::recognize::{MASK, mentions_secret};

#[derive(Debug)]
pub(crate) struct SyntaxError {
    pub offset: usize,
    pub message: String,
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for SyntaxError {}

type Result<T> = std::result::Result<T, SyntaxError>;

fn fail<T>(offset: usize, message: impl Into<String>) -> Result<T> {
    Err(SyntaxError { offset, message: message.into() })
}

impl Node {
    /// Parses one value that will sit `depth` levels below a root. With [`Origin::File`], each node gets its offset.
    pub fn parse(text: &str, origin: Origin, depth: usize) -> Result<Self> {
        let mut parser = Parser { text, offset: 0, origin };
        parser.skip_attributes()?;
        let node = parser.node(depth)?;
        parser.skip_blanks()?;
        match parser.rest().chars().next() {
            None => Ok(node),
            Some(':') => fail(parser.offset, "settings go inside brackets: write `Run(...)` around them all"),
            Some(_) => parser.unexpected("nothing after the closing bracket"),
        }
    }
}

struct Parser<'a> {
    text: &'a str,
    offset: usize,
    origin: Origin,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.offset..]
    }

    fn take(&mut self, length: usize) -> &'a str {
        let taken = &self.rest()[..length];
        self.offset += length;
        taken
    }

    /// Takes `symbol` if it comes next, after any blanks.
    fn eat(&mut self, symbol: char) -> Result<bool> {
        self.skip_blanks()?;
        let is_next = self.rest().starts_with(symbol);
        if is_next {
            self.take(symbol.len_utf8());
        }
        Ok(is_next)
    }

    fn skip_blanks(&mut self) -> Result<()> {
        loop {
            self.offset = self.text.len() - self.rest().trim_start().len();
            if self.rest().starts_with("//") {
                self.take(self.rest().find('\n').unwrap_or(self.rest().len()));
            } else if self.rest().starts_with("/*") {
                self.skip_block_comment()?;
            } else {
                return Ok(());
            }
        }
    }

    fn skip_block_comment(&mut self) -> Result<()> {
        let bytes = self.rest().as_bytes();
        let mut length = 2;
        let mut depth = 1;
        while depth > 0 {
            (length, depth) = match bytes.get(length..length + 2) {
                Some(b"/*") => (length + 2, depth + 1),
                Some(b"*/") => (length + 2, depth - 1),
                Some(_) => (length + 1, depth),
                None => return fail(self.offset, "this comment never ends; add `*/`"),
            };
        }
        self.take(length);
        Ok(())
    }

    /// Skips `#![enable(implicit_some)]` and the like, which editors need and this reader does not.
    fn skip_attributes(&mut self) -> Result<()> {
        self.skip_blanks()?;
        while let Some(end) = self.rest().strip_prefix("#![").and_then(|_| self.rest().find(']')) {
            self.take(end + 1);
            self.skip_blanks()?;
        }
        Ok(())
    }

    fn node(&mut self, depth: usize) -> Result<Node> {
        self.skip_blanks()?;
        if depth > MAX_DEPTH {
            return fail(self.offset, format!("values are nested more than {MAX_DEPTH} deep"));
        }
        let origin = match self.origin {
            Origin::File(_) => Origin::File(self.offset),
            other => other,
        };
        let value = match self.rest().chars().next() {
            Some('(') => self.group(None, Brackets::Round, depth)?,
            Some('[') => self.group(None, Brackets::Square, depth)?,
            Some('{') => self.group(None, Brackets::Curly, depth)?,
            Some('"') => self.string()?,
            Some('\'') => self.character()?,
            Some('r') if self.rest()[1..].trim_start_matches('#').starts_with('"') => self.raw_string()?,
            _ => self.word_or_named_group(depth)?,
        };
        Ok(Node::new(value, origin))
    }

    /// Takes everything up to and including the next `quote` that is not escaped.
    fn quoted(&mut self, quote: char) -> Result<&'a str> {
        let mut characters = self.rest().char_indices().skip(1);
        while let Some((index, character)) = characters.next() {
            if character == quote {
                return Ok(self.take(index + 1));
            } else if character == '\\' {
                characters.next();
            }
        }
        fail(self.offset, format!("this string never ends; add the closing {quote}"))
    }

    fn string(&mut self) -> Result<Value> {
        let start = self.offset;
        let quoted = self.quoted('"')?;
        // A missing quote pairs up the wrong ones, and the error would otherwise surface lines later.
        if quoted.contains('\n') && self.rest().starts_with(|c: char| !c.is_whitespace() && !",:)]}/".contains(c)) {
            return fail(start, "this string does not end on its line; add the closing \"");
        }
        // A config may be JSON, which writes the escape `\u{e9}` as `\u00e9`.
        ron::from_str(quoted).or_else(|_| serde_json::from_str(quoted)).map(Value::Text).or_else(|_| {
            fail(start, r#"this string has an invalid escape; write a backslash as `\\`, or use a raw string: r"\d+""#)
        })
    }

    fn raw_string(&mut self) -> Result<Value> {
        let hashes = self.rest()[1..].bytes().take_while(|&byte| byte == b'#').count();
        let closer = format!("\"{}", "#".repeat(hashes));
        let Some((text, _)) = self.rest()[hashes + 2..].split_once(&closer) else {
            return fail(self.offset, format!("this string never ends; add the closing {}", excerpt(&closer)));
        };
        self.take(hashes + 2 + text.len() + closer.len());
        Ok(Value::Text(text.into()))
    }

    fn character(&mut self) -> Result<Value> {
        let start = self.offset;
        match ron::from_str::<char>(self.quoted('\'')?) {
            Ok(character) => Ok(Value::Text(character.into())),
            Err(_) => fail(start, "strings go in double quotes, not single ones"),
        }
    }

    fn word_or_named_group(&mut self, depth: usize) -> Result<Value> {
        let start = self.offset;
        let rest = self.rest();
        let ends_word = |&(index, c): &(usize, char)| {
            c.is_whitespace() || ",:;=()[]{}\"".contains(c) || ["//", "/*"].iter().any(|s| rest[index..].starts_with(s))
        };
        let length = rest.char_indices().find(ends_word).map_or(rest.len(), |(index, _)| index);
        if length == 0 || rest.starts_with('#') {
            return self.unexpected("a value");
        }
        let word = self.take(length);
        if identifier(word).is_none() && integer(word).is_none() && float(word).is_none() {
            let word = self.quote(start, word);
            return fail(
                start,
                format!("`{word}` is neither a number nor a name; text goes in plain \"double quotes\""),
            );
        }
        self.skip_blanks()?;
        if word == "null" && matches!(self.origin, Origin::File(_)) {
            return Ok(Value::Word("None".into()));
        } else if identifier(word).is_none() || !self.rest().starts_with('(') {
            return Ok(Value::Word(word.into()));
        }
        match self.group(Some(word.into()), Brackets::Round, depth)? {
            // `Some` is implicit, so an explicit one leaves no trace.
            Value::Group(mut group) if word == "Some" && group.has_items() && group.entries.len() == 1 => {
                Ok(group.entries.remove(0).node.value)
            }
            value => Ok(value),
        }
    }

    fn group(&mut self, name: Option<String>, brackets: Brackets, depth: usize) -> Result<Value> {
        let start = self.offset;
        let (open, close) = brackets.pair();
        self.take(1);
        let mut entries: Vec<Entry> = Vec::new();
        let mut keys = HashSet::new();
        while !self.eat(close)? {
            if self.rest().is_empty() {
                return fail(start, format!("this `{open}` is never closed; add a `{close}`"));
            }
            let entry_start = self.offset;
            let entry = self.entry(brackets, depth + 1)?;
            if !self.eat(',')? && !self.rest().is_empty() && !self.rest().starts_with(close) {
                return self.unexpected(&format!("`,` or `{close}`"));
            }
            let wants_key = match brackets {
                Brackets::Round => entries.first().unwrap_or(&entry).key.is_some(),
                Brackets::Square => false,
                Brackets::Curly => true,
            };
            match entry.key_text() {
                None if wants_key => return fail(entry_start, "expected `name: value`, but this has no `:`"),
                Some(key) if !wants_key => {
                    return fail(entry_start, format!("`{key}: ...` is among plain values; settings go in `(...)`"));
                }
                Some(key) if !keys.insert(key.clone()) => {
                    return fail(entry_start, format!("`{key}` is given twice; remove one"));
                }
                _ => entries.push(entry),
            }
        }
        Ok(Value::Group(Group { name, brackets, entries }))
    }

    fn entry(&mut self, brackets: Brackets, depth: usize) -> Result<Entry> {
        let start = self.offset;
        let mut first = self.node(depth)?;
        if !self.eat(':')? {
            return Ok(Entry { key: None, node: first });
        }
        let name = if let Value::Word(word) = &first.value { identifier(word) } else { None };
        match name {
            Some(name) => first.value = Value::Text(name.into()),
            None if brackets == Brackets::Round => {
                return fail(start, "a name in `(...)` takes no quotes; only the keys of a `{...}` map do");
            }
            None => {}
        }
        let node = Node { origin: first.origin, ..self.node(depth)? };
        Ok(Entry { key: Some(first), node })
    }

    fn unexpected<T>(&self, expected: &str) -> Result<T> {
        let Some(found) = self.rest().split_whitespace().next() else {
            return fail(self.offset, format!("expected {expected}, found the end of the text"));
        };
        let hint = match found.chars().next() {
            Some('#') => "; a comment starts with `//`",
            Some('=') => "; a setting is written `name: value`",
            _ => "",
        };
        fail(self.offset, format!("expected {expected}, found `{}`{hint}", self.quote(self.offset, found)))
    }

    /// `found`, which is at `offset`, for a message. It is masked if it or the start of its entry points to a secret.
    fn quote(&self, offset: usize, found: &str) -> String {
        let entry = self.text[..offset].rsplit([',', '\n']).next().unwrap_or_default();
        if mentions_secret(entry) || mentions_secret(found) { MASK.into() } else { excerpt(found) }
    }
}
