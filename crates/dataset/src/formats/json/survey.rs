//! Tells whether a JSON object is one row or a whole table, without holding it.

use anyhow::Result;
use serde_json::value::RawValue;
use tidepool_checkpoint::Checksum;

use super::scanner::Scanner;
use crate::formats::columns::Columns;
use crate::formats::hints::Hints;
use crate::formats::limits::{MAX_ROW_BYTES, row_too_long};
use crate::formats::text::TextFile;

/// What a top-level object holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    /// The object is one row.
    Row,
    /// One of its fields is the list of rows, as in `{"data": [...]}`.
    Wrapper { field_index: usize },
    /// Each field is a column: a list, or an object by row number as pandas writes by default.
    ByColumns,
}

/// What one field of the object holds.
#[derive(Default)]
struct Field {
    /// A checksum of the keys of its cells, which the columns of a table share. `None` if it cannot be a column.
    cell_keys: Option<String>,
    /// Whether it is a list of nothing but objects. Those are one row's messages, or the rows themselves.
    holds_objects: bool,
    mentions_role: bool,
    /// Whether it is a list whose first item has a column that is looked for.
    holds_rows: bool,
}

impl Field {
    fn holds_messages(&self) -> bool {
        self.holds_objects && self.mentions_role
    }
}

/// What is known of an object before one of its fields is read.
#[derive(Clone, Copy)]
struct Evidence {
    /// Whether the file's name says that each line is a row.
    is_json_lines: bool,
    has_known_column: bool,
    may_be_table: bool,
}

impl Evidence {
    /// Whether the list that `field` has been so far shows that the object is one row.
    fn shows_one_row(self, field: &Field) -> bool {
        let is_no_column = !self.may_be_table || field.holds_messages() || (self.is_json_lines && field.holds_objects);
        let is_no_wrapper = self.has_known_column || (self.is_json_lines && !field.holds_rows);
        is_no_column && is_no_wrapper
    }
}

/// Reads the object that comes next in `file`. The scanner ends up after it, unless it is a [`Shape::Row`].
pub(super) fn survey(scanner: &mut Scanner<'_>, file: &TextFile<'_>, hints: &Hints<'_>) -> Result<Shape> {
    let name = file.name().to_ascii_lowercase();
    let is_json_lines = [".jsonl", ".ndjson"].iter().any(|ending| name.trim_end_matches(".gz").ends_with(ending));
    let origin = scanner.origin();
    let Some(mut object) = scanner.enter()? else { return Ok(Shape::Row) };
    let mut has_known_column = false;
    let mut may_be_table = true;
    let mut all_hold_objects = true;
    let mut first_cell_keys = None;
    let mut fields_with_rows = Vec::new();
    let mut num_fields = 0;
    let mut bytes_of_names = 0;
    while let Some(name) = scanner.next_key(&mut object)? {
        // Every row of a table has all the names, each with its quotes, a colon and a comma.
        bytes_of_names += name.len() + 4;
        if bytes_of_names > MAX_ROW_BYTES {
            return Err(row_too_long(&origin));
        }
        has_known_column |= hints.knows(&name);
        let evidence = Evidence { is_json_lines, has_known_column, may_be_table };
        let Some(field) = survey_field(scanner, hints, evidence)? else { return Ok(Shape::Row) };
        if num_fields == 0 {
            first_cell_keys.clone_from(&field.cell_keys);
        }
        may_be_table &= field.cell_keys.is_some() && field.cell_keys == first_cell_keys && !field.holds_messages();
        all_hold_objects &= field.holds_objects;
        fields_with_rows.extend(field.holds_rows.then_some(num_fields));
        num_fields += 1;
        if has_known_column && !may_be_table {
            return Ok(Shape::Row);
        }
    }
    Ok(match fields_with_rows[..] {
        _ if may_be_table && !all_hold_objects => Shape::ByColumns,
        [field_index] if !has_known_column => Shape::Wrapper { field_index },
        _ => Shape::Row,
    })
}

/// Reads the value that comes next. Gives up, with `None`, on a field of one row that is longer than a row may be.
fn survey_field(scanner: &mut Scanner<'_>, hints: &Hints<'_>, evidence: Evidence) -> Result<Option<Field>> {
    let is_list = scanner.peek()? == Some(b'[');
    let start = scanner.offset();
    let Some(mut cells) = scanner.enter()? else { return scanner.value().map(|_| Some(Field::default())) };
    let mut field = Field { holds_objects: true, ..Field::default() };
    let mut keys = Checksum::default();
    let mut has_row_numbers = true;
    let mut is_first = true;
    while let Some(key) = scanner.next_key(&mut cells)? {
        let cell = scanner.value()?;
        keys.add(key.as_bytes()).add(b"\0");
        has_row_numbers &= key.parse::<u64>().is_ok();
        field.holds_objects &= is_list && cell.get().starts_with('{');
        field.mentions_role = field.mentions_role || cell.get().contains("\"role\"");
        if std::mem::take(&mut is_first) {
            field.holds_rows = is_list && is_row(&cell, hints);
        }
        if evidence.shows_one_row(&field) && scanner.offset() - start > MAX_ROW_BYTES as u64 {
            return Ok(None);
        }
    }
    field.cell_keys = (is_list || has_row_numbers).then(|| keys.text());
    Ok(Some(field))
}

fn is_row(value: &RawValue, hints: &Hints<'_>) -> bool {
    serde_json::from_str(value.get()).is_ok_and(|Columns(columns)| columns.iter().any(|(name, _)| hints.knows(name)))
}
