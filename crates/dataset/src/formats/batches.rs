//! Reads the rows of Arrow record batches, which is what both Parquet and Arrow files are read into.

use anyhow::{Result, anyhow};
use arrow_array::RecordBatchReader;
use arrow_schema::Fields;
use tidepool_config::input_error;
use tidepool_quote::shorten_message;
use tidepool_unwind::quietly;

use super::format::RowSink;
use super::row_writer::row_as_json;

/// An open columnar file.
pub(super) struct ColumnarFile {
    /// The columns of the batches, in which each field of JSON text has Arrow's JSON extension type.
    pub columns: Fields,
    pub batches: Box<dyn RecordBatchReader>,
}

/// Gives `rows` each row of the file called `name`. Messages call its kind `format`.
pub(super) fn read(
    name: &str,
    format: &str,
    open: impl FnOnce() -> Result<ColumnarFile>,
    rows: &mut RowSink<'_>,
) -> Result<()> {
    let damaged = |error: anyhow::Error| {
        let cause = shorten_message(&error.to_string());
        input_error!("{name}: cannot read it as {format}: {cause}; write the file again")
    };
    let mut table = without_panic(open).map_err(damaged)?;
    let mut num_rows = 0_u64;
    while let Some(batch) = without_panic(|| Ok(table.batches.next().transpose()?)).map_err(damaged)? {
        for index in 0..batch.num_rows() {
            num_rows += 1;
            let origin = format!("{name}, row {num_rows}");
            let row = without_panic(|| row_as_json(&table.columns, &batch, index))
                .map_err(|error| input_error!("{origin}: {error:#}"))?;
            if rows.push_padded(&origin, &row.padded, row.unpadded.as_deref())?.is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// The libraries panic on some kinds of damage.
fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    quietly(body).unwrap_or_else(|panic| Err(anyhow!(panic.message)))
}
