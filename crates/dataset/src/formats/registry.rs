//! The formats that a run can read, and which of them reads a file.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use tidepool_config::input_error;

use super::arrow::Arrow;
use super::delimited::Delimited;
use super::format::{DataFile, DataFormat, RowSink};
use super::json::Json;
use super::parquet::Parquet;

/// The data formats of a program. The default has JSON, Parquet, Arrow, CSV and TSV.
#[derive(Clone)]
pub struct DataFormats {
    /// In the order in which they were registered.
    formats: Vec<Arc<dyn DataFormat>>,
}

impl Default for DataFormats {
    fn default() -> Self {
        let mut formats = Self { formats: Vec::new() };
        // CSV has no signature, so it is asked last and takes any text that is left.
        formats.register(Delimited).register(Json).register(Arrow).register(Parquet);
        formats
    }
}

impl DataFormats {
    /// Adds `format`. The newest format is asked about a file first, so yours can take files from a built-in one.
    pub fn register(&mut self, format: impl DataFormat + 'static) -> &mut Self {
        self.formats.push(Arc::new(format));
        self
    }

    /// Gives `rows` the rows of `file`. It is an error if no format accepts the file, or if it has no rows.
    pub(crate) fn read(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
        let name = file.name();
        let Some(format) = self.formats.iter().rev().find(|format| format.accepts(file)) else {
            let kind = file.foreign_kind().unwrap_or("in an unknown format");
            return Err(input_error!("{name} is {kind}; Tidepool reads JSON Lines, JSON, Parquet, Arrow, CSV and TSV"));
        };
        format.read_rows(file, rows).map_err(|error| file.content.damage().unwrap_or(error))?;
        if !rows.has_rows() {
            return Err(input_error!(r#"{name} has no rows; add some, such as {{"prompt": "..."}} on each line"#));
        }
        Ok(())
    }
}

impl fmt::Debug for DataFormats {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("DataFormats").field("formats", &self.formats.len()).finish()
    }
}
