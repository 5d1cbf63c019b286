//! Parquet and Arrow files. `tests/reference/columnar.py` writes the fixtures.

use std::io::{Cursor, Write};
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, IntervalYearMonthArray, NullArray, RecordBatch, StringArray, TimestampSecondArray};
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use arrow_schema::{DataType, Field, Schema};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::json;
use tidepool_config::InputError;
use tidepool_testing::{assert_mentions, refusal};

use super::hints::Hints;
use super::{DataFile, DataFormats, RowSink};
use crate::storage::SharedFile;
use crate::testing::dataset_as;

const CALLS: [&str; 5] =
    ["calls.parquet", "calls_no_arrow_schema.parquet", "calls.arrow", "calls_lz4.feather", "calls_zstd.feather"];

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../tests/fixtures/data/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Each row's JSON, with and without padding.
fn rows(name: &str, bytes: Vec<u8>) -> Result<Vec<(String, Option<String>)>> {
    let mut rows = Vec::new();
    let hints = Hints { encoding: None, text_columns: &[], answer_columns: &[] };
    let file = DataFile::open(name, SharedFile::new(Cursor::new(bytes))?, &hints)?;
    let mut take_row = |_: &str, row: &str, unpadded: Option<&str>| {
        rows.push((row.to_owned(), unpadded.map(str::to_owned)));
        Ok(ControlFlow::Continue(()))
    };
    DataFormats::default().read(&file, &mut RowSink::new(&mut take_row))?;
    Ok(rows)
}

/// A table with one column, `a`, which has any `extension` type.
fn table(array: ArrayRef, extension: Option<&str>) -> RecordBatch {
    let mut field = Field::new("a", array.data_type().clone(), true);
    if let Some(name) = extension {
        field.metadata_mut().insert("ARROW:extension:name".to_owned(), name.to_owned());
    }
    RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![array]).unwrap()
}

fn as_stream(table: &RecordBatch) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), &table.schema()).unwrap();
    writer.write(table).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn the_json_type_is_decoded_and_only_the_nulls_of_structs_are_padding() {
    let row = |calls, stated, answer| {
        let prompt = r#"[{"role":"user","content":"Caf\u00e9?"}]"#;
        format!(
            r#"{{"prompt":{prompt},"calls":[{{"arguments":{calls}}}],"stated":[{{"arguments":{stated}}}],"answer":{answer}}}"#
        )
    };
    let first = |calls| row(calls, r#"{"city":"Oslo"}"#, r#"[49,"a\/b"]"#);
    let second = |calls| row(calls, r#"{"time":"6:00","limit":null}"#, "null");
    let expected = [
        (first(r#"{"city":"Oslo","time":null,"limit":null}"#), Some(first(r#"{"city":"Oslo"}"#))),
        (second(r#"{"city":null,"time":"6:00","limit":null}"#), Some(second(r#"{"time":"6:00"}"#))),
    ];
    for name in CALLS {
        assert_eq!(rows(name, fixture(name)).unwrap(), expected, "{name}");
        assert_eq!(rows("no extension", fixture(name)).unwrap(), expected, "{name}");
        let examples = dataset_as(name, fixture(name), |_| {}).unwrap();
        assert_eq!(examples.get(0).unwrap().prompt.text(), "Café?");
        assert_eq!(examples.get(0).unwrap().answers, ["49", "a/b"]);
    }
    assert_eq!(rows("a.jsonl", br#"{"a": {"b": null}}"#.into()).unwrap()[0].1, None);
}

#[test]
fn the_json_type_may_be_noted_only_in_the_stored_arrow_schema() {
    let table = table(Arc::new(StringArray::from(vec!["[1]"])), Some("arrow.json"));
    let mut writer = ArrowWriter::try_new(Vec::new(), table.schema(), None).unwrap();
    writer.write(&table).unwrap();
    assert_eq!(rows("a.parquet", writer.into_inner().unwrap()).unwrap()[0].0, r#"{"a":[1]}"#);
}

#[test]
fn each_type_has_the_same_json_in_parquet_and_in_arrow() {
    let expected = json!({
        "truth": true,
        "large": u64::MAX,
        "half": 0.5,
        "single": 0.1,
        "decimal": "-0.50",
        "date": "2024-02-29",
        "time": "01:02:03.000000",
        "seconds": "2024-02-29 01:02:03.000 +00:00",
        "nanoseconds": "2024-02-29 01:02:03.000000000 +00:00",
        "duration": 2000,
        "category": "a",
        "views": ["a", null],
        "pair": [1, 2],
        "map": {"1": "a", "2": null},
        "id": {"tidepool:bytes": "AP8="},
        "nothing": null,
    });
    for name in ["types.parquet", "types.feather"] {
        assert_eq!(rows(name, fixture(name)).unwrap(), [(expected.to_string(), None)], "{name}");
    }
}

#[test]
fn prompts_and_answers_take_bytes_and_infinity_as_text() {
    let open = |take, template: Option<&str>| {
        dataset_as("a.parquet", fixture("beyond_json.parquet"), |source| {
            source.take = Some(take);
            source.prompt_template = template.map(Into::into);
        })
    };
    let examples = open(2, None).unwrap();
    assert_eq!(examples.get(0).unwrap().prompt.text(), "Café?");
    assert_eq!(examples.get(0).unwrap().answers, ["-inf"]);
    assert!(examples.get(1).unwrap().answers.is_empty(), "NaN is a gap");
    let templated = open(1, Some("{{ prompt }} {{ extra_info.bounds[1] }}")).unwrap();
    assert_eq!(templated.get(0).unwrap().prompt.text(), "Café? inf");
    assert_mentions(&refusal(open(3, None)), &["a.parquet, row 3", "`prompt`", "bytes that are not UTF-8"]);
}

#[test]
fn a_value_that_has_no_json_is_refused_with_its_row_and_column() {
    let many_nulls = arrow_array::FixedSizeListArray::new(
        Arc::new(Field::new_list_field(DataType::Null, true)),
        i32::MAX,
        Arc::new(NullArray::new(i32::MAX as usize)),
        None,
    );
    let cases: [(ArrayRef, _, _); 4] = [
        (Arc::new(StringArray::from(vec![r#"1, "b": 2"#])), Some("arrow.json"), "is not valid JSON"),
        (Arc::new(IntervalYearMonthArray::from(vec![1])), None, "has the type Interval"),
        (Arc::new(TimestampSecondArray::from(vec![i64::MAX])), None, "out of range"),
        (Arc::new(many_nulls), None, "16 MiB"),
    ];
    for (array, extension, problem) in cases {
        let error = refusal(rows("a.arrow", as_stream(&table(array, extension))));
        assert_mentions(&error, &["a.arrow, row 1: the column `a`", problem]);
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    for name in CALLS {
        let whole = fixture(name);
        // Arrow's messages end at multiples of 8.
        for length in (0..whole.len()).step_by(8) {
            assert_mentions(&refusal(rows(name, whole[..length].into())), &[name]);
        }
    }
}

#[test]
fn a_footer_that_claims_gigabytes_is_refused_before_they_are_allocated() {
    let mut bytes = fixture("types.feather");
    let (rest, trailer) = bytes.split_last_chunk().unwrap();
    let footer = &rest[rest.len() - arrow_ipc::reader::read_footer_length(*trailer).unwrap()..];
    let mut block = *arrow_ipc::root_as_footer(footer).unwrap().recordBatches().unwrap().get(0);
    let position = bytes.windows(block.0.len()).rposition(|window| window == block.0).unwrap();
    block.set_bodyLength(1 << 32);
    bytes[position..][..block.0.len()].copy_from_slice(&block.0);
    assert_mentions(&refusal(rows("a.feather", bytes)), &["a.feather", "longer than the file"]);
}

#[test]
fn a_page_or_a_batch_that_would_expand_to_gigabytes_is_refused_before_it_is_unpacked() {
    let table = table(Arc::new(StringArray::from(vec!["a".repeat(4096)])), None);

    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), table.schema(), Some(properties)).unwrap();
    writer.write(&table).unwrap();
    let mut parquet = writer.into_inner().unwrap();
    // The first page follows `PAR1`. Its header starts with its type, its unpacked size and its packed size.
    parquet[4..15].copy_from_slice(b"\x15\x04\x15\xfe\xff\xff\xff\x0f\x15\x80\x01");
    assert_mentions(&refusal(rows("a.parquet", parquet)), &["a.parquet", "a page expands", "256 MiB"]);

    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD)).unwrap();
    let mut stream = StreamWriter::try_new_with_options(Vec::new(), &table.schema(), options.clone()).unwrap();
    let mut file = FileWriter::try_new_with_options(Vec::new(), &table.schema(), options).unwrap();
    stream.write(&table).and(file.write(&table)).unwrap();
    for mut arrow in [stream.into_inner().unwrap(), file.into_inner().unwrap()] {
        assert_eq!(rows("a.arrow", arrow.clone()).unwrap().len(), 1);
        // A compressed buffer starts with its unpacked size, which zstd's signature follows.
        let buffer_start = [&4096_i64.to_le_bytes()[..], b"\x28\xb5\x2f\xfd"].concat();
        let stated_size = arrow.windows(buffer_start.len()).position(|bytes| bytes == buffer_start).unwrap();
        arrow[stated_size..][..8].copy_from_slice(&(6_i64 << 30).to_le_bytes());
        assert_mentions(&refusal(rows("a.arrow", arrow)), &["a.arrow", "a batch expands", "256 MiB"]);
    }
}

#[test]
fn gzipped_columnar_files_are_read() {
    for name in CALLS {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&fixture(name)).unwrap();
        assert_eq!(rows("a.gz", gzip.finish().unwrap()).unwrap(), rows(name, fixture(name)).unwrap());
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_as_input() {
    for name in CALLS {
        let whole = fixture(name);
        for position in (0..whole.len()).step_by(13) {
            let mut damaged = whole.clone();
            damaged[position] ^= 0x7f;
            if let Err(error) = rows(name, damaged) {
                assert!(InputError::caused(&error) && error.to_string().contains(name), "{error}");
            }
        }
    }
}
