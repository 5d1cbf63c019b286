//! File formats. Whatever the format, each row comes out as the text of a JSON object, and no file is held whole.

mod arrow;
mod batches;
mod columns;
mod content;
mod delimited;
mod format;
mod hints;
mod json;
mod limits;
mod parquet;
mod parquet_pages;
#[cfg(test)]
mod plugin_tests;
mod registry;
mod row_writer;
mod scalars;
mod tagged;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use self::columns::{Columns, folded, json_error_cause};
pub use self::format::{DataFile, DataFormat, RowSink};
pub(crate) use self::hints::Hints;
pub use self::registry::DataFormats;
pub(crate) use self::tagged::{holds_bytes, tagged_bytes, untagged};
pub(crate) use self::text::encoding_named;
pub use self::text::is_known_encoding;
