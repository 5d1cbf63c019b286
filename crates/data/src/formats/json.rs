//! Reads JSON Lines, and the layouts in which a table is saved as one JSON document.

use anyhow::Result;
use serde_json::value::RawValue;
use tidepool_config::input_error;

use super::{Hints, VisitText};
use crate::dataset::Columns;
use crate::quote::shorten_message;

pub(super) fn read(name: &str, text: &str, hints: &Hints<'_>, visit: VisitText<'_>) -> Result<()> {
    let spans_lines =
        text.trim_start().starts_with('[') || text.trim_start().lines().next().map(str::trim_end) == Some("{");
    let values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let rows = match serde_json::from_str::<&RawValue>(text) {
        Ok(document) => {
            if let Some(rows) = transposed(document) {
                return rows.iter().zip(1..).try_for_each(|(row, number)| visit(format!("{name}, row {number}"), row));
            }
            listed_rows(document, hints)
        }
        Err(_) if spans_lines => {
            let values = values.collect::<Result<Vec<_>, _>>().map_err(|error| {
                let (line, column) = (error.line(), error.column());
                input_error!("{name}:{line}: not valid JSON at column {column}: {}; correct it", cause(&error))
            })?;
            values.into_iter().flat_map(|value| listed_rows(value, hints)).collect()
        }
        Err(_) => {
            // Any line can start with a byte-order mark, since files get concatenated.
            let lines = text.split('\n').map(|line| line.trim_start_matches('\u{feff}').trim_end());
            let mut lines = lines.zip(1_u64..).filter(|(line, _)| !line.is_empty());
            return lines.try_for_each(|(line, number)| visit(format!("{name}:{number}"), line));
        }
    };
    let (mut counted, mut line, is_one_line) = (0, 1, rows.len() > 1 && !text.trim().contains('\n'));
    for (row, number) in rows.into_iter().map(RawValue::get).zip(1..) {
        let offset = row.as_ptr().addr() - text.as_ptr().addr();
        line += text[counted..offset].matches('\n').count();
        counted = offset;
        visit(if is_one_line { format!("{name}, row {number}") } else { format!("{name}:{line}") }, row)?;
    }
    Ok(())
}

fn items(value: &RawValue) -> Option<Vec<&RawValue>> {
    serde_json::from_str(value.get()).ok()
}

/// The items of a list, or of the one list of objects in a wrapper such as `{"data": [...]}`. Otherwise it is one row.
fn listed_rows<'a>(document: &'a RawValue, hints: &Hints<'_>) -> Vec<&'a RawValue> {
    let wrapped = || {
        let Columns(fields) = serde_json::from_str(document.get()).ok()?;
        let has_known_column = |columns: &Columns<'_>| columns.0.iter().any(|(column, _)| hints.knows(column));
        let holds_rows = |list: &Vec<&RawValue>| {
            list.first().is_some_and(|row| serde_json::from_str(row.get()).is_ok_and(|row| has_known_column(&row)))
        };
        let mut lists = fields.iter().filter_map(|(_, value)| items(value)).filter(holds_rows);
        lists.next().filter(|_| lists.next().is_none() && !has_known_column(&Columns(fields.clone())))
    };
    items(document).or_else(wrapped).unwrap_or_else(|| vec![document])
}

/// The rows of a table that is stored column by column: as lists, or by row number as pandas does by default.
fn transposed(document: &RawValue) -> Option<Vec<String>> {
    let Columns(columns) = serde_json::from_str(document.get()).ok()?;
    let cells = columns.iter().map(|(_, column)| match serde_json::from_str(column.get()) {
        Ok(Columns(cells)) => {
            cells.into_iter().map(|(key, cell)| key.parse::<u64>().ok().map(|_| (key, cell))).collect()
        }
        Err(_) => Some(items(column)?.into_iter().map(|cell| (String::new(), cell)).collect()),
    });
    let cells: Vec<Vec<_>> = cells.collect::<Option<_>>()?;
    let first = cells.first()?;
    let is_table = cells.iter().all(|column| column.iter().map(|cell| &cell.0).eq(first.iter().map(|cell| &cell.0)));
    // A list of objects is one row's messages, or the rows themselves.
    let holds_objects = |column: &Vec<(String, &RawValue)>| {
        column.iter().all(|(key, cell)| key.is_empty() && cell.get().starts_with('{'))
    };
    let has_messages = cells
        .iter()
        .any(|column| holds_objects(column) && column.iter().any(|(_, cell)| cell.get().contains("\"role\"")));
    let row = |row: usize| {
        Columns(columns.iter().zip(&cells).map(|((name, _), column)| (name.clone(), column[row].1)).collect()).to_json()
    };
    (is_table && !has_messages && !cells.iter().all(holds_objects)).then(|| (0..first.len()).map(row).collect())
}

/// The message of `error` without its position, whose line may not be the file's.
pub(crate) fn cause(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    shorten_message(error.to_string().trim_end_matches(&position))
}
