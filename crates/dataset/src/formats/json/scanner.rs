//! Steps through a JSON document of any size, holding one value of it at a time.

use std::io::BufRead;

use anyhow::Result;
use serde_json::value::RawValue;
use tidepool_config::input_error;

use crate::formats::columns::json_error_cause;
use crate::formats::limits::{MAX_ROW_BYTES, Nesting, row_too_long};
use crate::formats::text::{TextFile, TextReader, unreadable};

pub(super) struct Scanner<'a> {
    name: &'a str,
    text: TextReader<'a>,
    /// How many bytes have been read.
    offset: u64,
    /// The offset at which the current line starts.
    line_start: u64,
}

/// A list or an object that a [`Scanner`] has entered.
pub(super) struct Container {
    closing: u8,
    is_at_start: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(file: &TextFile<'a>) -> Self {
        Self { name: file.name(), text: file.open(), offset: 0, line_start: 0 }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn line(&self) -> u64 {
        self.text.line()
    }

    /// The file and the current line.
    pub fn origin(&self) -> String {
        format!("{}:{}", self.name, self.line())
    }

    /// Moves past any white space, and gives the byte after it.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let chunk = self.text.fill_buf().map_err(unreadable)?;
            let num_spaces = chunk.iter().take_while(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r')).count();
            if num_spaces == 0 {
                return Ok(chunk.first().copied());
            }
            self.advance(num_spaces)?;
        }
    }

    /// Moves on to an `offset` that another scanner of the same file has reached.
    pub fn skip_to(&mut self, offset: u64) -> Result<()> {
        while self.offset < offset {
            let available = self.text.fill_buf().map_err(unreadable)?.len() as u64;
            if available == 0 {
                return Err(self.expected("a value"));
            }
            self.advance(available.min(offset - self.offset) as usize)?;
        }
        Ok(())
    }

    /// Enters the list or object that comes next. Gives `None` if another kind of value does.
    pub fn enter(&mut self) -> Result<Option<Container>> {
        let closing = match self.peek()? {
            Some(b'[') => b']',
            Some(b'{') => b'}',
            _ => return Ok(None),
        };
        self.advance(1)?;
        Ok(Some(Container { closing, is_at_start: true }))
    }

    /// Moves to the next value of `container` and gives its key, which in a list is empty. At the end, leaves it.
    pub fn next_key(&mut self, container: &mut Container) -> Result<Option<String>> {
        if self.skip(container.closing)? {
            return Ok(None);
        }
        if !std::mem::take(&mut container.is_at_start) && !self.skip(b',')? {
            return Err(self.expected(&format!("`,` or `{}`", char::from(container.closing))));
        }
        let mut key = String::new();
        if container.closing == b'}' {
            key = serde_json::from_str(self.value()?.get()).map_err(|_| self.expected("a string as the key"))?;
            if !self.skip(b':')? {
                return Err(self.expected("`:`"));
            }
        }
        self.peek()?;
        Ok(Some(key))
    }

    /// The whole of the next value, which may be as long as a row.
    pub fn value(&mut self) -> Result<Box<RawValue>> {
        self.peek()?;
        let start_line = self.line();
        let columns_before = self.offset - self.line_start;
        let text = String::from_utf8_lossy(&self.bytes_of_value()?).into_owned();
        let is_too_long = text.len() > MAX_ROW_BYTES;
        match RawValue::from_string(text) {
            Ok(value) if !is_too_long => Ok(value),
            // A missing bracket makes a value run on, and is the better explanation.
            Err(error) if !(is_too_long && error.is_eof()) => {
                let line = start_line + error.line().saturating_sub(1) as u64;
                let column = error.column() as u64 + if line == start_line { columns_before } else { 0 };
                Err(self.invalid(line, column, &json_error_cause(&error)))
            }
            _ => Err(row_too_long(&format!("{}:{start_line}", self.name))),
        }
    }

    /// Moves past the next value. It may be of any length, so long as each of its items is no longer than a row.
    pub fn skip_value(&mut self) -> Result<()> {
        let Some(mut container) = self.enter()? else { return self.value().map(drop) };
        while self.next_key(&mut container)?.is_some() {
            self.value()?;
        }
        Ok(())
    }

    /// Reads to where the next value ends, or until it is longer than a row. The bytes may not be valid JSON.
    fn bytes_of_value(&mut self) -> Result<Vec<u8>> {
        let is_enclosed = matches!(self.peek()?, Some(b'"' | b'[' | b'{'));
        let mut nesting = Nesting::default();
        let mut bytes = Vec::new();
        while bytes.len() <= MAX_ROW_BYTES {
            let chunk = self.text.fill_buf().map_err(unreadable)?;
            let end = if is_enclosed {
                let closes_value = |&byte| {
                    nesting.follow(byte);
                    nesting.is_outside()
                };
                chunk.iter().position(closes_value).map(|last| last + 1)
            } else {
                // The first byte always counts, so that a stray comma or bracket is named as one.
                let first = usize::from(bytes.is_empty());
                chunk.iter().skip(first).position(|byte| b",]} \t\n\r".contains(byte)).map(|count| first + count)
            };
            let count = end.unwrap_or(chunk.len());
            bytes.extend_from_slice(&chunk[..count]);
            self.advance(count)?;
            if end.is_some() || count == 0 {
                break;
            }
        }
        Ok(bytes)
    }

    /// Moves past `byte` if it comes next. True if it did.
    fn skip(&mut self, byte: u8) -> Result<bool> {
        let is_next = self.peek()? == Some(byte);
        self.advance(usize::from(is_next))?;
        Ok(is_next)
    }

    /// Moves past `count` of the bytes that are in the text's buffer.
    fn advance(&mut self, count: usize) -> Result<()> {
        let chunk = self.text.fill_buf().map_err(unreadable)?;
        if let Some(line_end) = memchr::memrchr(b'\n', &chunk[..count]) {
            self.line_start = self.offset + line_end as u64 + 1;
        }
        self.text.consume(count);
        self.offset += count as u64;
        Ok(())
    }

    fn expected(&mut self, what: &str) -> anyhow::Error {
        let is_at_end = matches!(self.peek(), Ok(None));
        let cause = if is_at_end { format!("the file ends before {what}") } else { format!("expected {what}") };
        self.invalid(self.line(), self.offset - self.line_start + 1, &cause)
    }

    fn invalid(&self, line: u64, column: u64, cause: &str) -> anyhow::Error {
        input_error!("{}:{line}: not valid JSON at column {column}: {cause}; correct it", self.name)
    }
}
