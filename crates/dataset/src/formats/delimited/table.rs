//! Finds the header of a delimited file, and splits its rows into cells.

use std::cmp::Reverse;
use std::io::{self, Read};

use anyhow::Result;
use csv::{ReaderBuilder, StringRecord};
use tidepool_config::input_error;
use tidepool_quote::quote;

use crate::formats::hints::Hints;
use crate::formats::limits::{MAX_ROW_BYTES, row_too_long};
use crate::formats::text::{TextFile, TextReader, unreadable};

const DELIMITERS: [u8; 4] = *b",\t;|";
/// How far down the header may be.
const MOST_TITLE_LINES: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Header {
    line: u64,
    delimiter: u8,
}

impl Header {
    /// The first line that has the most of the columns that are looked for.
    pub fn find(file: &TextFile<'_>, hints: &Hints<'_>) -> Result<Option<Self>> {
        let mut text = file.open();
        let mut candidates = Vec::new();
        while candidates.len() < MOST_TITLE_LINES * DELIMITERS.len()
            && let Some((line, written)) = text.next_line()?
        {
            if written.trim().is_empty() {
                continue;
            }
            for delimiter in DELIMITERS {
                let cells = parser(written.as_bytes(), delimiter).into_records().next();
                let cells = cells.and_then(Result::ok).unwrap_or_default();
                let num_known = cells.iter().filter(|cell| hints.knows(cell.trim().trim_matches('"'))).count();
                let num_filled = cells.iter().filter(|cell| !cell.trim().is_empty()).count();
                let is_title = num_known == 0 && num_filled < 2;
                let rank = (Reverse(num_known), is_title, line, Reverse(cells.len()), delimiter != b',', delimiter);
                candidates.push((rank, Self { line, delimiter }));
            }
        }
        Ok(candidates.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, header)| header))
    }
}

/// A reader of the rows below a header.
pub(super) struct Table<'a> {
    /// The cells of the header.
    pub names: Vec<String>,
    pub delimiter: u8,
    file_name: &'a str,
    parser: csv::Reader<Recorder<'a>>,
    next_line: u64,
    /// Whether a space follows each delimiter.
    is_padded: bool,
}

impl<'a> Table<'a> {
    pub fn open(file: &TextFile<'a>, header: Header) -> Result<Self> {
        let mut text = file.open();
        while text.line() < header.line && text.next_line()?.is_some() {}
        let mut table = Self {
            names: Vec::new(),
            delimiter: header.delimiter,
            file_name: file.name(),
            parser: parser(Recorder { text, unclaimed: Vec::new() }, header.delimiter),
            next_line: header.line,
            is_padded: false,
        };
        if let Some((_, record)) = table.next_record()? {
            table.is_padded = record.iter().skip(1).any(|cell| cell.starts_with(' '));
            table.names = table.cells(&record).iter().map(|name| name.trim().into()).collect();
        }
        Ok(table)
    }

    /// The next row's line, and as many cells as the header has.
    pub fn next_row(&mut self) -> Result<Option<(u64, Vec<String>)>> {
        while let Some((line, record)) = self.next_record()? {
            let mut cells = self.cells(&record);
            let trimmed = || cells.iter().map(|cell| cell.trim());
            // The header comes again where files were concatenated.
            if trimmed().all(str::is_empty) || trimmed().eq(&self.names) {
                continue;
            }
            let num_named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
            let num_cells = cells.len();
            if num_cells < num_named || trimmed().skip(num_named).any(|cell| !cell.is_empty()) {
                let delimiter = quote(&char::from(self.delimiter).to_string());
                let problem = format!(
                    "the row has {num_cells} cells and the header {num_named}; put a cell that holds {delimiter} in double quotes"
                );
                return Err(self.fault(line, num_cells.min(num_named), &problem));
            }
            cells.resize(self.names.len(), String::new());
            return Ok(Some((line, cells)));
        }
        Ok(None)
    }

    /// The error for a `problem` with one cell.
    pub fn fault(&self, line: u64, column: usize, problem: &str) -> anyhow::Error {
        let name = self.names.get(column).filter(|name| !name.is_empty());
        let column = name.map_or((column + 1).to_string(), |name| quote(name));
        input_error!("{}:{line}, column {column}: {problem}", self.file_name)
    }

    /// The next record, with the line on which it starts.
    fn next_record(&mut self) -> Result<Option<(u64, StringRecord)>> {
        let start = self.parser.position().byte();
        let mut record = StringRecord::new();
        let outcome = self.parser.read_record(&mut record);
        let length = (self.parser.position().byte() - start) as usize;
        let recorder = self.parser.get_mut();
        let num_blank_lines = recorder.unclaimed.iter().take_while(|&&byte| byte == b'\n').count();
        let line = self.next_line + num_blank_lines as u64;
        match outcome {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(_) if recorder.is_over_limit() => {
                let too_long = row_too_long(&format!("{}:{line}", self.file_name));
                return Err(input_error!("{too_long}, or close any quote that it leaves open"));
            }
            Err(error) => return Err(unreadable(error)),
        }
        let written = String::from_utf8_lossy(&recorder.unclaimed[..length]);
        self.next_line += written.matches('\n').count() as u64;
        let misquoted = misquoted(written.trim_start_matches('\n'), &record);
        recorder.unclaimed.drain(..length);
        if let Some(column) = misquoted {
            let problem = "a quote is not closed, or text follows it; write a quote inside a quoted cell twice";
            return Err(self.fault(line, column, problem));
        }
        Ok(Some((line, record)))
    }

    fn cells(&self, record: &StringRecord) -> Vec<String> {
        let cells = record.iter().map(|cell| cell.trim_start_matches('\u{feff}'));
        cells.map(|cell| if self.is_padded { unpadded(cell) } else { cell.into() }).collect()
    }
}

/// Passes text to the parser and keeps a copy, so that a record can be compared with how it was written.
struct Recorder<'a> {
    text: TextReader<'a>,
    /// What the parser has read since the end of the last record.
    unclaimed: Vec<u8>,
}

impl Recorder<'_> {
    fn is_over_limit(&self) -> bool {
        self.unclaimed.len() > MAX_ROW_BYTES
    }
}

impl Read for Recorder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The parser asks for more only when all that it has read belongs to one unfinished record.
        if self.is_over_limit() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let count = self.text.read(buffer)?;
        self.unclaimed.extend_from_slice(&buffer[..count]);
        Ok(count)
    }
}

fn parser<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text)
}

/// The parser leaves the quotes on a cell that starts with a space.
fn unpadded(cell: &str) -> String {
    let cell = cell.trim();
    let inside_quotes = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inside_quotes.map_or_else(|| cell.into(), |inside| inside.replace("\"\"", "\""))
}

/// The first cell whose quotes are wrong. The parser accepts anything, and would let one swallow the rows after it.
fn misquoted(mut written: &str, record: &StringRecord) -> Option<usize> {
    record.iter().position(|cell| {
        let expected =
            if written.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.into() };
        written.strip_prefix(&expected).map(|rest| written = rest.get(1..).unwrap_or_default()).is_none()
    })
}
