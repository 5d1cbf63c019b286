//! Reads JSON Lines, and the layouts in which a table is saved as one JSON document.

mod scanner;
mod survey;

use std::ops::ControlFlow;

use anyhow::Result;
use serde_json::value::RawValue;

use self::scanner::Scanner;
use self::survey::{Shape, survey};
use super::columns::Columns;
use super::format::{DataFile, DataFormat, RowSink};
use super::hints::Hints;
use super::limits::{MAX_ROW_BYTES, row_too_long};
use super::text::TextFile;
use crate::storage::RecordWriter;

/// JSON Lines and JSON.
pub(super) struct Json;

impl DataFormat for Json {
    fn accepts(&self, file: &DataFile<'_>) -> bool {
        match file.extension() {
            _ if file.foreign_kind().is_some() => false,
            "json" | "jsonl" | "ndjson" => true,
            "csv" | "tsv" => file.text_file().head().starts_with("{\""),
            _ => file.text_file().head().starts_with(['{', '[']),
        }
    }

    fn read_rows(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
        read(&file.text_file(), file.hints, rows)
    }
}

fn read(file: &TextFile<'_>, hints: &Hints<'_>, rows: &mut RowSink<'_>) -> Result<()> {
    let spans_lines = file.head().starts_with('[') || file.head().lines().next().map(str::trim_end) == Some("{");
    let mut documents = Documents::new(file, rows);
    match shape_of_only_object(file, hints) {
        Ok(Some(shape)) => documents.read_object(shape).map(drop),
        _ if spans_lines => documents.read_all(hints),
        // Read as a line, a broken document would only be called too long.
        Err(error) if file.starts_with_long_line() => Err(error),
        _ => read_lines(file, documents.rows),
    }
}

/// The shape of the object that is the whole file, if there is one.
fn shape_of_only_object(file: &TextFile<'_>, hints: &Hints<'_>) -> Result<Option<Shape>> {
    if !file.head().starts_with('{') {
        return Ok(None);
    }
    let mut scanner = Scanner::new(file);
    let shape = survey(&mut scanner, file, hints)?;
    if shape == Shape::Row {
        scanner = Scanner::new(file);
        scanner.value()?;
    }
    Ok(scanner.peek()?.is_none().then_some(shape))
}

fn read_lines(file: &TextFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
    let mut text = file.open();
    while let Some((number, line)) = text.next_line()? {
        // Any line can start with a byte-order mark, since files get concatenated.
        let row = line.trim_start_matches('\u{feff}').trim_end();
        if !row.is_empty() && rows.push(&format!("{}:{number}", file.name()), row)?.is_break() {
            break;
        }
    }
    Ok(())
}

/// Reads the rows of the JSON documents in a file.
struct Documents<'a, 'sink> {
    file: &'a TextFile<'a>,
    scanner: Scanner<'a>,
    rows: &'a mut RowSink<'sink>,
    num_rows: u64,
}

impl<'a, 'sink> Documents<'a, 'sink> {
    fn new(file: &'a TextFile<'a>, rows: &'a mut RowSink<'sink>) -> Self {
        Self { file, scanner: Scanner::new(file), rows, num_rows: 0 }
    }

    /// Reads documents that follow each other, as when files were concatenated.
    fn read_all(&mut self, hints: &Hints<'_>) -> Result<()> {
        let mut lookahead = Scanner::new(self.file);
        while let Some(first_byte) = self.scanner.peek()? {
            let next = if first_byte == b'[' {
                self.read_list()?
            } else {
                lookahead.skip_to(self.scanner.offset())?;
                match survey(&mut lookahead, self.file, hints)? {
                    // Only a whole file is a table by columns. One of several such objects is a row of lists.
                    Shape::ByColumns => self.read_object(Shape::Row)?,
                    shape => self.read_object(shape)?,
                }
            };
            if next.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn read_object(&mut self, shape: Shape) -> Result<ControlFlow<()>> {
        match shape {
            Shape::Row => {
                self.scanner.peek()?;
                self.read_row(self.scanner.origin())
            }
            Shape::Wrapper { field_index } => self.read_wrapper(field_index),
            Shape::ByColumns => self.read_by_columns(),
        }
    }

    fn read_row(&mut self, origin: String) -> Result<ControlFlow<()>> {
        self.num_rows += 1;
        self.rows.push(&origin, self.scanner.value()?.get())
    }

    fn read_list(&mut self) -> Result<ControlFlow<()>> {
        let is_one_line = !self.file.head().contains('\n');
        let Some(mut list) = self.scanner.enter()? else { return Ok(ControlFlow::Continue(())) };
        while self.scanner.next_key(&mut list)?.is_some() {
            let origin = if is_one_line { self.origin_by_number() } else { self.scanner.origin() };
            if self.read_row(origin)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn read_wrapper(&mut self, field_with_rows: usize) -> Result<ControlFlow<()>> {
        let Some(mut wrapper) = self.scanner.enter()? else { return Ok(ControlFlow::Continue(())) };
        let mut field_index = 0;
        while self.scanner.next_key(&mut wrapper)?.is_some() {
            if field_index != field_with_rows {
                self.scanner.skip_value()?;
            } else if self.read_list()?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            field_index += 1;
        }
        Ok(ControlFlow::Continue(()))
    }

    /// A row's cells lie far apart in the file, so all cells are first put where they can be read in any order.
    fn read_by_columns(&mut self) -> Result<ControlFlow<()>> {
        let Some(mut table) = self.scanner.enter()? else { return Ok(ControlFlow::Continue(())) };
        let mut names = Vec::new();
        let mut cells = RecordWriter::new();
        while let Some(name) = self.scanner.next_key(&mut table)?
            && let Some(mut column) = self.scanner.enter()?
        {
            names.push(name);
            while self.scanner.next_key(&mut column)?.is_some() {
                cells.push(self.scanner.value()?.get().as_bytes())?;
            }
        }
        let cells = cells.finish()?;

        let column_length = cells.len() / names.len().max(1);
        for row_index in 0..column_length {
            let origin = self.origin_by_number();
            let mut values: Vec<Box<RawValue>> = Vec::new();
            let mut row_bytes = 0;
            for cell_index in (row_index..cells.len()).step_by(column_length) {
                let cell = cells.get(cell_index)?;
                row_bytes += cell.len();
                if row_bytes > MAX_ROW_BYTES {
                    return Err(row_too_long(&origin));
                }
                values.push(serde_json::from_slice(&cell)?);
            }
            let row = Columns(names.iter().cloned().zip(values.iter().map(Box::as_ref)).collect());
            self.num_rows += 1;
            if self.rows.push(&origin, &row.to_json())?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The place of the next row, where its line would not tell it from the others.
    fn origin_by_number(&self) -> String {
        format!("{}, row {}", self.file.name(), self.num_rows + 1)
    }
}
