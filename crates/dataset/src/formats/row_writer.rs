//! Writes one row of an Arrow record batch as JSON.

use std::fmt::Display;
use std::io::Write;

use anyhow::{Context, Result, anyhow, bail, ensure};
use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch, downcast_dictionary_array};
use arrow_schema::{DataType, Field, Fields};
use serde_json::value::RawValue;
use tidepool_quote::quote;

use super::columns::json_error_cause;
use super::limits::MAX_ROW_BYTES;
use super::scalars::{scalar_as_json, unreadable};
use super::tagged;

/// The name of Arrow's extension type for JSON text.
pub(super) const JSON_EXTENSION: &str = "arrow.json";

pub(super) fn is_json(field: &Field) -> bool {
    field.extension_type_name() == Some(JSON_EXTENSION)
}

/// A row as JSON.
pub(super) struct RowJson {
    pub padded: String,
    /// The row without the null fields of its structs, if it has any.
    pub unpadded: Option<String>,
}

pub(super) fn row_as_json(columns: &Fields, batch: &RecordBatch, index: usize) -> Result<RowJson> {
    let mut writer = RowWriter { json: Vec::new(), keeps_padding: true, has_padding: false };
    let padded = writer.row(columns, batch, index)?;
    writer.keeps_padding = false;
    let unpadded = writer.has_padding.then(|| writer.row(columns, batch, index)).transpose()?;
    Ok(RowJson { padded, unpadded })
}

struct RowWriter {
    json: Vec<u8>,
    /// Whether the null fields of structs are written.
    keeps_padding: bool,
    /// Whether a null field of a struct has been met.
    has_padding: bool,
}

impl RowWriter {
    fn row(&mut self, columns: &Fields, batch: &RecordBatch, index: usize) -> Result<String> {
        self.json.push(b'{');
        for (column, array) in columns.iter().zip(batch.columns()) {
            self.key(column.name())?;
            self.value(column, array, index)
                .map_err(|problem| anyhow!("the column {} {problem}", quote(column.name())))?;
        }
        self.json.push(b'}');
        Ok(String::from_utf8(std::mem::take(&mut self.json))?)
    }

    /// Writes `array[index]`. An error's text follows the name of the column.
    fn value(&mut self, field: &Field, array: &dyn Array, index: usize) -> Result<()> {
        // A few bytes of a file can stand for a list of billions of nulls.
        self.check_room_for(0)?;
        if is_null(array, index) {
            return self.plain("null");
        }
        let data_type = match field.data_type() {
            // The values of a dictionary have no field of their own.
            DataType::Dictionary(..) => array.data_type(),
            own => own,
        };
        match data_type {
            DataType::Struct(fields) => self.fields(fields, array, index),
            DataType::List(item) => self.list(item, &array.as_list::<i32>().value(index)),
            DataType::LargeList(item) => self.list(item, &array.as_list::<i64>().value(index)),
            DataType::FixedSizeList(item, _) => self.list(item, &array.as_fixed_size_list().value(index)),
            DataType::Map(entry, _) => self.map(entry, array, index),
            DataType::Dictionary(..) => downcast_dictionary_array! {
                array => self.value(field, array.values(), array.key(index).context("has a null key")?),
                other => Err(unreadable(other)),
            },
            DataType::Utf8 => self.text(field, array.as_string::<i32>().value(index)),
            DataType::LargeUtf8 => self.text(field, array.as_string::<i64>().value(index)),
            DataType::Utf8View => self.text(field, array.as_string_view().value(index)),
            DataType::Binary => self.bytes(array.as_binary::<i32>().value(index)),
            DataType::LargeBinary => self.bytes(array.as_binary::<i64>().value(index)),
            DataType::BinaryView => self.bytes(array.as_binary_view().value(index)),
            DataType::FixedSizeBinary(_) => self.bytes(array.as_fixed_size_binary().value(index)),
            _ => self.plain(scalar_as_json(array, index)?),
        }
    }

    fn fields(&mut self, fields: &Fields, structs: &dyn Array, index: usize) -> Result<()> {
        self.json.push(b'{');
        for (field, array) in fields.iter().zip(structs.as_struct().columns()) {
            let is_padding = is_null(array, index);
            self.has_padding |= is_padding;
            if self.keeps_padding || !is_padding {
                self.key(field.name())?;
                self.value(field, array, index)?;
            }
        }
        self.plain('}')
    }

    fn list(&mut self, item: &Field, items: &dyn Array) -> Result<()> {
        self.json.push(b'[');
        for index in 0..items.len() {
            self.separate();
            self.value(item, items, index)?;
        }
        self.plain(']')
    }

    /// Writes a map as an object, with each key as text.
    fn map(&mut self, entry: &Field, maps: &dyn Array, index: usize) -> Result<()> {
        let DataType::Struct(fields) = entry.data_type() else { return Err(unreadable(maps.data_type())) };
        let entries = maps.as_map().value(index);
        self.json.push(b'{');
        for index in 0..entries.len() {
            let start = self.json.len();
            self.value(&fields[0], entries.column(0), index)?;
            let key = String::from_utf8(self.json.split_off(start))?;
            let key = tagged::untagged(&key);
            self.key(&serde_json::from_str(&key).unwrap_or_else(|_| key.to_string()))?;
            self.value(&fields[1], entries.column(1), index)?;
        }
        self.plain('}')
    }

    fn check_room_for(&self, num_bytes: usize) -> Result<()> {
        ensure!(
            self.json.len() + num_bytes <= MAX_ROW_BYTES,
            "takes the row over the limit of {} MiB; remove the row",
            MAX_ROW_BYTES >> 20
        );
        Ok(())
    }

    fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.check_room_for(bytes.len())?;
        self.plain(tagged::bytes(bytes))
    }

    fn text(&mut self, field: &Field, text: &str) -> Result<()> {
        self.check_room_for(text.len())?;
        if !is_json(field) {
            return Ok(serde_json::to_writer(&mut self.json, text)?);
        }
        match serde_json::from_str::<&RawValue>(&tagged::tag_non_finite(text)) {
            Ok(value) => self.plain(value),
            Err(error) => {
                bail!(
                    "has the JSON type, but {} is not valid JSON: {}; correct it",
                    quote(text),
                    json_error_cause(&error)
                )
            }
        }
    }

    fn key(&mut self, name: &str) -> Result<()> {
        self.separate();
        serde_json::to_writer(&mut self.json, name)?;
        self.plain(':')
    }

    /// Writes a comma, unless what comes next is the first in its list or object.
    fn separate(&mut self) {
        if !matches!(self.json.last(), Some(b'[' | b'{')) {
            self.json.push(b',');
        }
    }

    /// Writes what is already JSON.
    fn plain(&mut self, json: impl Display) -> Result<()> {
        Ok(write!(self.json, "{json}")?)
    }
}

/// An array of the null type keeps no record of its nulls, so `Array::is_null` is false for it.
fn is_null(array: &dyn Array, index: usize) -> bool {
    array.is_null(index) || array.data_type().is_null()
}
