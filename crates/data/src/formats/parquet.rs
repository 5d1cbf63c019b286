//! Reads Parquet.

use anyhow::Result;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::Value;
use tidepool_config::input_error;
use tidepool_unwind::quietly;

use super::Visit;
use crate::quote::shorten_message;

pub(super) fn read(name: &str, bytes: Vec<u8>, visit: Visit<'_>) -> Result<()> {
    let damaged = |place: &str, cause: &dyn ToString| {
        input_error!(
            "{place}: cannot read it as Parquet: {}; write the file again",
            shorten_message(&cause.to_string())
        )
    };
    let read_all = || {
        let reader = SerializedFileReader::new(bytes::Bytes::from(bytes)).map_err(|error| damaged(name, &error))?;
        let mut count = 0;
        for row in reader.get_row_iter(None).map_err(|error| damaged(name, &error))? {
            count += 1;
            let origin = format!("{name}, row {count}");
            let row = row.map_err(|error| damaged(&origin, &error))?;
            let [padded, unpadded] = [true, false].map(|keeps_padding| {
                let columns = row.get_column_iter().map(|(name, field)| (name, to_json(field, keeps_padding)));
                Value::from_iter(columns).to_string()
            });
            visit(origin, &padded, (unpadded != padded).then_some(&unpadded))?;
        }
        Ok(())
    };
    // The library panics on types that it does not know, and on some damage.
    quietly(read_all).unwrap_or_else(|panic| Err(damaged(name, &panic.message)))
}

/// As the library's, but that would turn a 32-bit 0.1 into 0.10000000149011612.
fn to_json(field: &Field, keeps_padding: bool) -> Value {
    match field {
        Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
        Field::Group(row) => row
            .get_column_iter()
            .filter(|(_, field)| keeps_padding || **field != Field::Null)
            .map(|(name, field)| (name, to_json(field, keeps_padding)))
            .collect(),
        Field::ListInternal(list) => list.elements().iter().map(|item| to_json(item, keeps_padding)).collect(),
        _ => field.to_json_value(),
    }
}
