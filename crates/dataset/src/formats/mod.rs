//! File formats. Whatever the format, each row comes out as the text of a JSON object, and no file is held whole.

mod arrow;
mod batches;
mod columns;
mod content;
mod delimited;
mod json;
mod limits;
mod parquet;
mod parquet_pages;
mod row_writer;
mod scalars;
mod tagged;
#[cfg(test)]
mod tests;
mod text;

use std::path::Path;

use anyhow::Result;
use tidepool_config::input_error;

pub(crate) use self::columns::{Columns, folded};
use self::content::Content;
pub(crate) use self::json::cause;
pub(crate) use self::tagged::{holds_bytes, untagged};
use self::text::TextFile;
pub(crate) use self::text::encoding_named;
pub use self::text::is_known_encoding;
use crate::storage::SharedFile;

/// What a reader has to be told.
pub(crate) struct Hints<'a> {
    pub encoding: Option<&'static encoding_rs::Encoding>,
    /// The columns that hold prompts or responses, in lower case.
    pub text_columns: &'a [String],
    /// Those that hold answers.
    pub answer_columns: &'a [String],
}

impl Hints<'_> {
    fn knows(&self, column: &str) -> bool {
        self.text_columns.iter().chain(self.answer_columns).any(|known| *known == folded(column))
    }
}

/// Whether the taker of rows wants another.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Next {
    Continue,
    Stop,
}

/// Takes a row's place, its JSON, and its JSON without padding. It is for the taker to parse them.
///
/// In a columnar file, every struct of a column has the fields of all the others, padded with nulls. The JSON without
/// padding leaves out the null fields of structs, and is `None` if there are none. It keeps null columns, null items
/// of lists and maps, and the nulls that JSON text states.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(String, &str, Option<&str>) -> Result<Next>;

/// Takes the place and the JSON of a row of a text file, which has no padding.
type VisitText<'a> = &'a mut dyn FnMut(String, &str) -> Result<Next>;

/// Visits each row of `file`, which messages call `name`, until `visit` has enough. There is at least one.
pub(crate) fn read(name: &str, file: SharedFile, hints: &Hints<'_>, visit: Visit<'_>) -> Result<()> {
    let content = Content::new(name, file)?;
    let signature = content.signature()?;
    let unread = [
        (&b"PK\x03\x04"[..], "a zip file or a workbook"),
        (b"\xd0\xcf\x11\xe0", "a workbook"),
        (b"FEA1", "in version 1 of Feather"),
        (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
        (b"version https://git-lfs", "only a Git LFS pointer"),
    ];
    if let Some((_, kind)) = unread.iter().find(|(start, _)| signature.starts_with(start)) {
        return Err(input_error!("{name} is {kind}; Tidepool reads JSON Lines, JSON, Parquet, Arrow, CSV and TSV"));
    }
    let mut is_empty = true;
    let checked = &mut |origin: String, row: &str, unpadded: Option<&str>| {
        is_empty = false;
        limits::check_row(&origin, row)?;
        visit(origin, row, unpadded)
    };
    let extension = Path::new(name.trim_end_matches(".gz")).extension().unwrap_or_default().to_ascii_lowercase();
    if signature.starts_with(b"PAR1") || (extension == "parquet" && !signature.is_empty()) {
        parquet::read(name, content.into_seekable()?, checked)?;
    } else if arrow::starts(&signature) || ((extension == "arrow" || extension == "feather") && !signature.is_empty()) {
        arrow::read(name, content.into_seekable()?, checked)?;
    } else {
        let text = TextFile::new(content.clone(), hints.encoding);
        let is_json = match extension.to_str().unwrap_or_default() {
            "json" | "jsonl" | "ndjson" => true,
            "csv" | "tsv" => text.head().starts_with("{\""),
            _ => text.head().starts_with(['{', '[']),
        };
        let read_text = if is_json { json::read } else { delimited::read };
        read_text(&text, hints, &mut |origin, row| checked(origin, row, None))
            .map_err(|error| content.damage().unwrap_or(error))?;
    }
    if is_empty {
        return Err(input_error!(r#"{name} has no rows; add some, such as {{"prompt": "..."}} on each line"#));
    }
    Ok(())
}
