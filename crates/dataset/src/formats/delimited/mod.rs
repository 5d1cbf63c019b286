//! Reads CSV and TSV, as spreadsheets and data frames write them.

mod column;
mod table;

use anyhow::Result;

use self::column::Column;
use self::table::{Header, Table};
use super::columns::Columns;
use super::format::{DataFile, DataFormat, RowSink};
use super::hints::Hints;
use super::text::TextFile;

/// CSV and TSV.
pub(super) struct Delimited;

impl DataFormat for Delimited {
    fn accepts(&self, file: &DataFile<'_>) -> bool {
        file.foreign_kind().is_none()
    }

    fn read_rows(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
        read(&file.text_file(), file.hints, rows)
    }
}

fn read(file: &TextFile<'_>, hints: &Hints<'_>, rows: &mut RowSink<'_>) -> Result<()> {
    let Some(header) = Header::find(file, hints)? else { return Ok(()) };
    let columns = learn_columns(Table::open(file, header)?, hints)?;
    let mut table = Table::open(file, header)?;
    while let Some((line, cells)) = table.next_row()? {
        let mut values = Vec::new();
        for column in &columns {
            values
                .push(column.value(&cells[column.index]).map_err(|problem| table.fault(line, column.index, &problem))?);
        }
        let names = columns.iter().map(|column| table.names[column.index].clone());
        let row = Columns(names.zip(values.iter().map(Box::as_ref)).collect());
        if rows.push(&format!("{}:{line}", file.name()), &row.to_json())?.is_break() {
            break;
        }
    }
    Ok(())
}

/// Any cell of a column can decide how all of it is read, so this reads on until no later row could change that.
fn learn_columns(mut table: Table<'_>, hints: &Hints<'_>) -> Result<Vec<Column>> {
    // Data frames write their index as a column with no name.
    let named = table.names.iter().enumerate().filter(|(_, name)| !name.is_empty());
    let mut columns = Vec::from_iter(named.map(|(index, name)| Column::new(index, name, table.delimiter, hints)));
    while !columns.iter().all(Column::is_settled)
        && let Some((_, cells)) = table.next_row()?
    {
        for column in &mut columns {
            column.learn_from(&cells[column.index]);
        }
    }
    Ok(columns)
}
