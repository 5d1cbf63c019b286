//! Reads CSV and TSV, as spreadsheets and data frames write them.

use std::cmp::Reverse;

use anyhow::Result;
use csv::{ReaderBuilder, StringRecord};
use serde_json::value::{RawValue, to_raw_value};
use tidepool_config::input_error;

use super::{Hints, VisitText, folded};
use crate::dataset::Columns;
use crate::quote::quote;

const DELIMITERS: [u8; 4] = *b",\t;|";
/// How far down the header may be.
const MOST_TITLE_LINES: usize = 32;

struct Table<'a> {
    name: &'a str,
    delimiter: u8,
    header: Vec<String>,
    /// Each with its line, and as many cells as the header.
    rows: Vec<(usize, Vec<String>)>,
}

pub(super) fn read(name: &str, text: &str, hints: &Hints<'_>, visit: VisitText<'_>) -> Result<()> {
    let Some((start, delimiter)) = find_header(text, hints) else { return Ok(()) };
    let table = Table::parse(name, text, start, delimiter)?;
    // Data frames write their index as a column with no name.
    let named = Vec::from_iter((0..table.header.len()).filter(|&column| !table.header[column].is_empty()));
    let values = named.iter().map(|&column| table.values(column, hints)).collect::<Result<Vec<_>>>()?;
    for (row, (line, _)) in table.rows.iter().enumerate() {
        let cells = named.iter().zip(&values).map(|(&column, values)| (table.header[column].clone(), &*values[row]));
        visit(format!("{name}:{line}"), &Columns(cells.collect()).to_json())?;
    }
    Ok(())
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes())
}

/// The offset and delimiter of the first line that has the most of the columns that are looked for.
fn find_header(text: &str, hints: &Hints<'_>) -> Option<(usize, u8)> {
    let lines = text.split('\n').filter(|line| !line.trim().is_empty()).take(MOST_TITLE_LINES);
    let candidates = lines.flat_map(|line| DELIMITERS.map(|delimiter| (line, delimiter))).map(|(line, delimiter)| {
        let cells = reader(line, delimiter).into_records().next().and_then(Result::ok).unwrap_or_default();
        let known = cells.iter().filter(|cell| hints.knows(cell.trim().trim_matches('"'))).count();
        let (filled, offset) =
            (cells.iter().filter(|cell| !cell.trim().is_empty()).count(), line.as_ptr().addr() - text.as_ptr().addr());
        (Reverse(known), known == 0 && filled < 2, offset, Reverse(cells.len()), delimiter != b',', delimiter)
    });
    candidates.min().map(|(_, _, offset, _, _, delimiter)| (offset, delimiter))
}

impl<'a> Table<'a> {
    fn parse(name: &'a str, text: &str, start: usize, delimiter: u8) -> Result<Self> {
        let (mut table, body) = (Self { name, delimiter, header: Vec::new(), rows: Vec::new() }, &text[start..]);
        let (mut reader, mut record) = (reader(body, delimiter), StringRecord::new());
        let (mut offset, mut next_line, mut is_padded) = (0, 1 + text[..start].matches('\n').count(), false);
        while reader.read_record(&mut record)? {
            let raw = &body[std::mem::replace(&mut offset, reader.position().byte() as usize)..offset];
            let written = raw.trim_start_matches('\n');
            let line = next_line + raw.len() - written.len();
            next_line += raw.matches('\n').count();
            if let Some(column) = misquoted(written, &record) {
                return Err(table.fault(
                    line,
                    column,
                    "a quote is not closed, or text follows it; write a quote inside a quoted cell twice",
                ));
            }
            is_padded |= table.header.is_empty() && record.iter().skip(1).any(|cell| cell.starts_with(' '));
            let unpadded = |cell: &str| match cell.trim() {
                cell if cell.len() > 1 && cell.starts_with('"') && cell.ends_with('"') => {
                    cell[1..cell.len() - 1].replace("\"\"", "\"")
                }
                cell => cell.into(),
            };
            let cells = record.iter().map(|cell| cell.trim_start_matches('\u{feff}'));
            table.add(line, cells.map(|cell| if is_padded { unpadded(cell) } else { cell.into() }).collect())?;
        }
        Ok(table)
    }

    fn add(&mut self, line: usize, mut cells: Vec<String>) -> Result<()> {
        let (width, trimmed) = (self.header.len(), || cells.iter().map(|cell| cell.trim()));
        if width == 0 {
            self.header = trimmed().map(Into::into).collect();
            return Ok(());
        }
        // The header comes again where files were concatenated.
        if trimmed().all(str::is_empty) || trimmed().eq(&self.header) {
            return Ok(());
        }
        let named = self.header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if cells.len() < named || trimmed().skip(named).any(|cell| !cell.is_empty()) {
            let (count, delimiter) = (cells.len(), quote(&char::from(self.delimiter).to_string()));
            let problem = format!(
                "the row has {count} cells and the header {named}; put a cell that holds {delimiter} in double quotes"
            );
            return Err(self.fault(line, count.min(named), &problem));
        }
        cells.resize(width, String::new());
        self.rows.push((line, cells));
        Ok(())
    }

    /// One column as JSON. It is numbers, or lists and objects, only if all of it is.
    fn values(&self, column: usize, hints: &Hints<'_>) -> Result<Vec<Box<RawValue>>> {
        let name = folded(&self.header[column]);
        let (is_text, is_answer) = (hints.text_columns.contains(&name), hints.answer_columns.contains(&name));
        let filled = || self.rows.iter().map(|(_, cells)| cells[column].trim()).filter(|cell| !cell.is_empty());
        let is_json = |cell: &str| !cell.starts_with('"') && serde_json::from_str::<&RawValue>(cell).is_ok();
        let is_typed = !is_text && !is_answer && filled().all(is_json);
        // Spreadsheets use semicolons where the decimal sign is a comma.
        let decimals = |cell: &str| decimal_places(cell).filter(|_| is_answer && self.delimiter == b';');
        let has_decimal_commas =
            filled().any(|cell| decimals(cell).is_some_and(|places| places != 3 || cell.starts_with("0,")));
        let value = |(line, cells): &(usize, Vec<String>)| {
            let (cell, trimmed) = (&cells[column], cells[column].trim());
            let is_messages = is_text && trimmed.starts_with('[') && trimmed[1..].trim_start().starts_with('{');
            Ok(match trimmed {
                "" => RawValue::NULL.to_owned(),
                _ if is_typed || (is_messages && is_json(trimmed)) => RawValue::from_string(trimmed.into())?,
                _ if is_messages && trimmed.contains("'role'") => {
                    return Err(self.fault(
                        *line,
                        column,
                        "these messages are written as Python; write them as JSON, or save the file as Parquet",
                    ));
                }
                _ if decimals(trimmed).is_some() && has_decimal_commas => to_raw_value(&trimmed.replace(',', "."))?,
                _ if decimals(trimmed).is_some() => {
                    let problem = format!(
                        "the comma in {} may mark thousands or decimals; write no comma, or a point",
                        quote(trimmed)
                    );
                    return Err(self.fault(*line, column, &problem));
                }
                _ if has_decimal_commas && decimals(&trimmed.replace('.', ",")) == Some(3) => {
                    return Err(self.fault(
                        *line,
                        column,
                        "other rows have decimal commas, so this point may mark thousands; remove it, or write a comma",
                    ));
                }
                _ => to_raw_value(if is_answer { trimmed } else { cell })?,
            })
        };
        self.rows.iter().map(value).collect()
    }

    fn fault(&self, line: usize, column: usize, problem: &str) -> anyhow::Error {
        let column = self
            .header
            .get(column)
            .filter(|name| !name.is_empty())
            .map_or((column + 1).to_string(), |name| quote(name));
        input_error!("{}:{line}, column {column}: {problem}", self.name)
    }
}

/// The first cell whose quotes are wrong. The parser accepts anything, and would let one swallow the rows after it.
fn misquoted(mut written: &str, record: &StringRecord) -> Option<usize> {
    record.iter().position(|cell| {
        let expected =
            if written.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.into() };
        written.strip_prefix(&expected).map(|rest| written = rest.get(1..).unwrap_or_default()).is_none()
    })
}

/// How many digits follow the comma, in a number such as `-12,5`.
fn decimal_places(cell: &str) -> Option<usize> {
    let (whole, fraction) = cell.strip_prefix('-').unwrap_or(cell).split_once(',')?;
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_digits(whole) && is_digits(fraction)).then_some(fraction.len())
}
