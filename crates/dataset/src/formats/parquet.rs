//! Reads Parquet.

use std::sync::Arc;

use anyhow::Result;
use arrow_schema::extension::EXTENSION_TYPE_NAME_KEY;
use arrow_schema::{DataType, Field, FieldRef};
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::parquet_to_arrow_schema;
use parquet::basic::ConvertedType;
use parquet::file::metadata::{FileMetaData, ParquetMetaData};

use super::batches::{self, ColumnarFile};
use super::format::{DataFile, DataFormat, RowSink};
use super::parquet_pages::{CheckedPages, PageSize};
use super::row_writer::{JSON_EXTENSION, is_json};
use crate::storage::SharedFile;

/// A column of this many of the largest rows still fits Arrow's 32-bit offsets.
const MOST_ROWS_PER_BATCH: i64 = 64;
/// Long rows are read in smaller batches, of about this size.
const BYTES_PER_BATCH: i64 = 16 << 20;
/// What a batch may take even if each of its rows holds a whole dictionary's worth.
const MOST_DECODED_BYTES: u64 = 256 << 20;

/// The Parquet format.
pub(super) struct Parquet;

impl DataFormat for Parquet {
    fn accepts(&self, file: &DataFile<'_>) -> bool {
        file.signature().starts_with(b"PAR1") || file.is_binary_named(&["parquet"])
    }

    fn read_rows(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
        let bytes = file.content.seekable()?;
        batches::read(file.name(), "Parquet", || open(bytes), rows)
    }
}

fn open(file: SharedFile) -> Result<ColumnarFile> {
    // Some tools change the columns and keep the Arrow schema that a file stores, which the library would refuse.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(CheckedPages(file.clone()), options)?;
    let mut json_leaves = json_leaves(builder.metadata().file_metadata()).into_iter();
    let columns = builder.schema().fields().iter().map(|column| mark_json(column, &mut json_leaves)).collect();
    let batch_size = rows_per_batch(builder.metadata(), &file);
    Ok(ColumnarFile { columns, batches: Box::new(builder.with_batch_size(batch_size).build()?) })
}

fn rows_per_batch(metadata: &ParquetMetaData, file: &SharedFile) -> usize {
    let mean_row_bytes = metadata.row_groups().iter().map(|group| group.total_byte_size() / group.num_rows().max(1));
    let by_mean = BYTES_PER_BATCH / mean_row_bytes.fold(1, i64::max);

    // Those sizes count a value of a dictionary once, however many rows have it.
    let columns = metadata.row_groups().iter().flat_map(|group| group.columns());
    let dictionaries = columns.filter_map(|column| PageSize::at(file, column.dictionary_page_offset()? as u64).ok()?);
    let by_dictionary = MOST_DECODED_BYTES / dictionaries.map(|page| page.unpacked_bytes).fold(1, u64::max);

    by_mean.min(by_dictionary as i64).clamp(1, MOST_ROWS_PER_BATCH) as usize
}

/// Whether each leaf of the schema holds JSON text. Writers say so in Parquet's schema, or in the stored Arrow one.
fn json_leaves(metadata: &FileMetaData) -> Vec<bool> {
    let schema = metadata.schema_descr();
    // A leaf with the JSON logical type has this older annotation too.
    let mut leaves = Vec::from_iter(schema.columns().iter().map(|leaf| leaf.converted_type() == ConvertedType::JSON));
    if let Ok(stored) = parquet_to_arrow_schema(schema, metadata.key_value_metadata()) {
        stored.fields().filter_leaves(|index, leaf| {
            leaves[index] |= is_json(leaf);
            false
        });
    }
    leaves
}

/// `field`, with the JSON extension type on the leaves for which `json_leaves` gives true, taken depth first.
fn mark_json(field: &Field, json_leaves: &mut impl Iterator<Item = bool>) -> FieldRef {
    let mut marked = field.clone();
    match field.data_type() {
        DataType::Struct(fields) => {
            marked.set_data_type(DataType::Struct(fields.iter().map(|field| mark_json(field, json_leaves)).collect()));
        }
        DataType::List(item) => marked.set_data_type(DataType::List(mark_json(item, json_leaves))),
        DataType::Map(entry, is_sorted) => {
            marked.set_data_type(DataType::Map(mark_json(entry, json_leaves), *is_sorted));
        }
        _ => {
            if json_leaves.next() == Some(true) {
                marked.metadata_mut().insert(EXTENSION_TYPE_NAME_KEY.to_owned(), JSON_EXTENSION.to_owned());
            }
        }
    }
    Arc::new(marked)
}
