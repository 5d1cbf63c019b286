//! The JSON of Arrow's truth values, numbers and times.

use anyhow::{Context, Result, anyhow};
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, downcast_integer_array, downcast_temporal_array};
use arrow_schema::{DataType, TimeUnit};
use tidepool_quote::shorten;

use super::tagged;

/// The JSON of `array[index]`, which is not null. An error's text follows the name of the column.
pub(super) fn scalar_as_json(array: &dyn Array, index: usize) -> Result<String> {
    let as_string = |text: String| format!("\"{text}\"");
    Ok(match array.data_type() {
        DataType::Boolean => array.as_boolean().value(index).to_string(),
        DataType::Float16 => tagged::float(array.as_primitive::<Float16Type>().value(index).into()),
        // By way of its digits, because a cast would turn 0.1 into 0.10000000149011612.
        DataType::Float32 => tagged::float(array.as_primitive::<Float32Type>().value(index).to_string().parse()?),
        DataType::Float64 => tagged::float(array.as_primitive::<Float64Type>().value(index)),
        DataType::Decimal32(..) => as_string(array.as_primitive::<Decimal32Type>().value_as_string(index)),
        DataType::Decimal64(..) => as_string(array.as_primitive::<Decimal64Type>().value_as_string(index)),
        DataType::Decimal128(..) => as_string(array.as_primitive::<Decimal128Type>().value_as_string(index)),
        DataType::Decimal256(..) => as_string(array.as_primitive::<Decimal256Type>().value_as_string(index)),
        // A count of its unit, which is how Parquet stores it.
        DataType::Duration(unit) => match unit {
            TimeUnit::Second => array.as_primitive::<DurationSecondType>().value(index).to_string(),
            TimeUnit::Millisecond => array.as_primitive::<DurationMillisecondType>().value(index).to_string(),
            TimeUnit::Microsecond => array.as_primitive::<DurationMicrosecondType>().value(index).to_string(),
            TimeUnit::Nanosecond => array.as_primitive::<DurationNanosecondType>().value(index).to_string(),
        },
        DataType::Date32 | DataType::Date64 | DataType::Time32(_) | DataType::Time64(_) | DataType::Timestamp(..) => {
            as_string(time_as_text(array, index).context("holds a date or time that is out of range; correct it")?)
        }
        _ => downcast_integer_array! {
            array => array.value(index).to_string(),
            other => return Err(unreadable(other)),
        },
    })
}

/// A date, a time of day, or an instant in UTC.
fn time_as_text(array: &dyn Array, index: usize) -> Option<String> {
    let fraction = |unit: &TimeUnit| match unit {
        // Parquet stores seconds as milliseconds.
        TimeUnit::Second | TimeUnit::Millisecond => "%.3f",
        TimeUnit::Microsecond => "%.6f",
        TimeUnit::Nanosecond => "%.9f",
    };
    downcast_temporal_array! {
        array => Some(match array.data_type() {
            DataType::Timestamp(unit, _) => {
                array.value_as_datetime(index)?.format(&format!("%F %T{} +00:00", fraction(unit))).to_string()
            }
            DataType::Time32(unit) | DataType::Time64(unit) => {
                array.value_as_time(index)?.format(&format!("%T{}", fraction(unit))).to_string()
            }
            _ => array.value_as_date(index)?.to_string(),
        }),
        _ => None,
    }
}

/// The error for a column of a type that has no JSON.
pub(super) fn unreadable(data_type: &DataType) -> anyhow::Error {
    anyhow!(
        "has the type {}, which Tidepool does not read; convert or remove the column",
        shorten(&data_type.to_string())
    )
}
