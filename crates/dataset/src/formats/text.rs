//! Gives the readers of text formats a stream of UTF-8 with one kind of line ending.

use std::fmt::Display;
use std::io::{self, BufRead, Read};

use anyhow::Result;
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use tidepool_config::input_error;

use super::content::FileContent;
use super::limits::{MAX_ROW_BYTES, row_too_long};

/// How much of a text is looked at to tell its line ending and its layout.
const HEAD_BYTES: usize = 1 << 20;
const DECODED_BYTES: usize = 64 << 10;

/// Whether a source's `encoding` may be `label`.
pub fn is_known_encoding(label: &str) -> bool {
    encoding_named(label).is_some()
}

/// The encoding that has this label in the WHATWG Encoding Standard.
pub(crate) fn encoding_named(label: &str) -> Option<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes())
}

/// The error for a failed read of a [`TextReader`], whose own errors already name the file and the remedy.
pub(super) fn unreadable(error: impl Display) -> anyhow::Error {
    input_error!("{error}")
}

/// A text file, which can be read any number of times.
pub(super) struct TextFile<'a> {
    content: FileContent<'a>,
    /// The encoding if there is no byte-order mark.
    encoding: &'static Encoding,
    /// Whether `\r` alone ends a line, as in files from old Macs.
    ends_lines_with_return: bool,
    head: String,
}

impl<'a> TextFile<'a> {
    pub fn new(content: FileContent<'a>, stated: Option<&'static Encoding>) -> Self {
        let encoding = stated.unwrap_or(UTF_8);
        let mut file = Self { content, encoding, ends_lines_with_return: false, head: String::new() };
        let mut head = Vec::new();
        // The reader of the rows meets any error again, and by then it has the right line.
        let _ = file.open().take(HEAD_BYTES as u64).read_to_end(&mut head);
        file.head = String::from_utf8_lossy(&head).into();
        if !file.head.contains('\n') {
            file.ends_lines_with_return = true;
            file.head = file.head.replace('\r', "\n");
        }
        file
    }

    pub fn name(&self) -> &'a str {
        self.content.name
    }

    /// The first MiB of the text, less the white space around it.
    pub fn head(&self) -> &str {
        self.head.trim()
    }

    /// Whether the first line is longer than the head.
    pub fn starts_with_long_line(&self) -> bool {
        self.head.len() >= HEAD_BYTES && !self.head.trim_start().contains('\n')
    }

    /// A new reader from the start.
    pub fn open(&self) -> TextReader<'a> {
        TextReader {
            content: self.content.clone(),
            bytes: self.content.reader(),
            decoder: self.encoding.new_decoder(),
            ends_lines_with_return: self.ends_lines_with_return,
            decoded: String::new(),
            consumed: 0,
            holds_back_return: false,
            decoding: Decoding::Unfinished,
            line: 1,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Decoding {
    Unfinished,
    Finished,
    /// What follows the decoded text is not in the file's encoding.
    Malformed,
}

/// A reader of a [`TextFile`], in which every line ends in `\n`.
pub(super) struct TextReader<'a> {
    content: FileContent<'a>,
    bytes: Box<dyn BufRead>,
    decoder: Decoder,
    ends_lines_with_return: bool,
    decoded: String,
    /// How many bytes of `decoded` have been read.
    consumed: usize,
    /// Whether a `\r` came after `decoded`. It waits for the next chunk, which may start with its `\n`.
    holds_back_return: bool,
    decoding: Decoding,
    line: u64,
}

impl TextReader<'_> {
    /// The number of the line that the next byte is on.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The next line's number and its text, with no line ending. A line that is too long for a row is an error.
    pub fn next_line(&mut self) -> Result<Option<(u64, String)>> {
        let number = self.line;
        let mut line = Vec::new();
        if self.take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line).map_err(unreadable)? == 0 {
            return Ok(None);
        }
        line.pop_if(|last| *last == b'\n');
        if line.len() > MAX_ROW_BYTES {
            return Err(row_too_long(&format!("{}:{number}", self.content.name)));
        }
        Ok(Some((number, String::from_utf8(line)?)))
    }

    /// Replaces `decoded` with the text that follows it.
    fn decode_more(&mut self) -> io::Result<()> {
        if self.decoding == Decoding::Malformed {
            return Err(io::Error::other(format!(
                r#"{}:{}: the text is not {}; save the file as UTF-8, or name its encoding, as in `(path: "...", encoding: "windows-1252")`"#,
                self.content.name,
                self.line,
                self.decoder.encoding().name()
            )));
        }
        let bytes = self.bytes.fill_buf().map_err(|error| io::Error::other(self.content.describe(&error)))?;
        let is_last = bytes.is_empty();
        self.consumed = 0;
        self.decoded.clear();
        self.decoded.reserve(DECODED_BYTES);
        self.decoded.extend(self.holds_back_return.then_some('\r'));
        let (result, count) = self.decoder.decode_to_string_without_replacement(bytes, &mut self.decoded, is_last);
        self.bytes.consume(count);
        self.decoding = match result {
            DecoderResult::Malformed(..) => Decoding::Malformed,
            DecoderResult::InputEmpty if is_last => Decoding::Finished,
            _ => Decoding::Unfinished,
        };

        self.holds_back_return = self.decoding == Decoding::Unfinished && self.decoded.ends_with('\r');
        if self.holds_back_return {
            self.decoded.pop();
        }
        if self.decoded.contains('\r') {
            self.decoded = self.decoded.replace("\r\n", "\n");
            if self.ends_lines_with_return {
                self.decoded = self.decoded.replace('\r', "\n");
            }
        }
        Ok(())
    }
}

impl BufRead for TextReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.decoded.len() && self.decoding != Decoding::Finished {
            self.decode_more()?;
        }
        Ok(&self.decoded.as_bytes()[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        let bytes = &self.decoded.as_bytes()[self.consumed..][..count];
        self.line += memchr::memchr_iter(b'\n', bytes).count() as u64;
        self.consumed += count;
    }
}

impl Read for TextReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
