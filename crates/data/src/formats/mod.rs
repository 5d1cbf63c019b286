//! File formats. Whatever the format, each row comes out as the text of a JSON object.

mod arrow;
mod batches;
mod delimited;
mod json;
mod parquet;
mod row_writer;
mod scalars;
mod tagged;
#[cfg(test)]
mod tests;
mod text;

use std::io::Read;
use std::path::Path;

use anyhow::Result;
use tidepool_config::input_error;

pub(crate) use self::json::cause;
pub(crate) use self::tagged::{holds_bytes, untagged};
pub(crate) use self::text::encoding_named;
pub use self::text::is_known_encoding;

const MAX_ROW_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;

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

/// Takes a row's place, its JSON, and its JSON without padding. It is for the taker to parse them.
///
/// In a columnar file, every struct of a column has the fields of all the others, padded with nulls. The JSON without
/// padding leaves out the null fields of structs, and is `None` if there are none. It keeps null columns, null items
/// of lists and maps, and the nulls that JSON text states.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(String, &str, Option<&str>) -> Result<()>;

/// Takes the place and the JSON of a row of a text file, which has no padding.
type VisitText<'a> = &'a mut dyn FnMut(String, &str) -> Result<()>;

/// Visits each row of the file called `name`. There is at least one.
pub(crate) fn read(name: &str, mut bytes: Vec<u8>, hints: &Hints<'_>, visit: Visit<'_>) -> Result<()> {
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let packed = std::mem::take(&mut bytes);
        flate2::read::MultiGzDecoder::new(&packed[..])
            .read_to_end(&mut bytes)
            .map_err(|error| input_error!("{name} is a damaged gzip file: {error}; copy it again"))?;
    }
    let unread = [
        (&b"PK\x03\x04"[..], "a zip file or a workbook"),
        (b"\xd0\xcf\x11\xe0", "a workbook"),
        (b"FEA1", "in version 1 of Feather"),
        (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
        (b"version https://git-lfs", "only a Git LFS pointer"),
    ];
    if let Some((_, kind)) = unread.iter().find(|(start, _)| bytes.starts_with(start)) {
        return Err(input_error!("{name} is {kind}; Tidepool reads JSON Lines, JSON, Parquet, Arrow, CSV and TSV"));
    }
    let mut is_empty = true;
    let checked = &mut |origin: String, row: &str, unpadded: Option<&str>| {
        is_empty = false;
        check_limits(&origin, row)?;
        visit(origin, row, unpadded)
    };
    let extension = Path::new(name.trim_end_matches(".gz")).extension().unwrap_or_default().to_ascii_lowercase();
    if bytes.starts_with(b"PAR1") || (extension == "parquet" && !bytes.is_empty()) {
        parquet::read(name, bytes, checked)?;
    } else if arrow::starts(&bytes) || ((extension == "arrow" || extension == "feather") && !bytes.is_empty()) {
        arrow::read(name, &bytes, checked)?;
    } else {
        let text = text::read(name, &bytes, hints.encoding)?;
        let is_json = match extension.to_str().unwrap_or_default() {
            "json" | "jsonl" | "ndjson" => true,
            "csv" | "tsv" => text.trim_start().starts_with("{\""),
            _ => text.trim_start().starts_with(['{', '[']),
        };
        let read_text = if is_json { json::read } else { delimited::read };
        read_text(name, &text, hints, &mut |origin, row| checked(origin, row, None))?;
    }
    if is_empty {
        return Err(input_error!(r#"{name} has no rows; add some, such as {{"prompt": "..."}} on each line"#));
    }
    Ok(())
}

/// A column's name as it is compared.
pub(crate) fn folded(column: &str) -> String {
    column.trim().to_lowercase()
}

fn check_limits(origin: &str, row: &str) -> Result<()> {
    if row.len() > MAX_ROW_BYTES {
        return Err(input_error!("{origin}: the row is over the limit of {} MiB; remove it", MAX_ROW_BYTES >> 20));
    }
    let (mut depth, mut is_in_string, mut bytes) = (0_usize, false, row.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_string = !is_in_string,
            b'[' | b'{' if !is_in_string && depth == MAX_DEPTH => {
                return Err(input_error!(
                    "{origin}: the row is nested over the limit of {MAX_DEPTH} levels; flatten it"
                ));
            }
            b'[' | b'{' if !is_in_string => depth += 1,
            b']' | b'}' if !is_in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}
