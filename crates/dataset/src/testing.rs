//! Fixtures that the tests of several modules share.

use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, ListArray, RecordBatch, StringArray, StructArray};
use arrow_buffer::OffsetBuffer;
use arrow_schema::Field;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidepool_config::{Data, Schema, Source};
use tidepool_hub::ModelSource;
use tidepool_testing::{model_folder, special_token, word_tokenizer};
use tidepool_tokenizer::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::{DataFormats, Dataset};

/// Opens `content` as the data file `rows.jsonl`.
pub(crate) fn dataset(content: impl AsRef<[u8]>) -> Result<Dataset> {
    dataset_as("rows.jsonl", content, |_| {})
}

/// Opens it as the file `name`, with any options that `choose` sets.
pub(crate) fn dataset_as(name: &str, content: impl AsRef<[u8]>, choose: impl FnOnce(&mut Source)) -> Result<Dataset> {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join(name);
    std::fs::write(&file, content).unwrap();
    let mut source = file.to_str().unwrap().into();
    choose(&mut source);
    Dataset::open(Schema::Rollouts, &mut [source], &Data::default(), "data.train", &DataFormats::default())
}

/// Loads the tokenizer of a [`model_folder`] with `files`.
pub(crate) fn tokenizer(files: &[(&str, &str)], data: &Data) -> Result<Tokenizer> {
    let folder = model_folder(files);
    Tokenizer::load(&ModelSource::open(folder.path().to_str().unwrap(), None)?, data)
}

/// Loads a tokenizer with a token for each byte and a few special ones, from a model folder to which `files` are added.
///
/// It puts `<s>` before plain text, and `</s>` is its only end-of-sequence token.
pub(crate) fn byte_tokenizer(files: &[(&str, &str)], data: &Data) -> Result<Tokenizer> {
    let specials = ["<s>", "</s>", "<|start|>", "<|end|>", "<tool_call>", "</tool_call>"];
    let mut bytes = Vec::from_iter(ByteLevel::alphabet().into_iter().map(String::from));
    bytes.sort();
    let vocabulary = Value::from_iter(specials.map(String::from).into_iter().chain(bytes).zip(0..));
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});

    let mut backend = word_tokenizer();
    backend["added_tokens"] = specials.into_iter().zip(0..).map(|(content, id)| special_token(id, content)).collect();
    backend["pre_tokenizer"] = byte_level.clone();
    backend["decoder"] = byte_level;
    backend["model"] = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    let backend = backend.to_string();
    let config = r#"{"bos_token": "<s>", "eos_token": "</s>"}"#;
    tokenizer(&[&[("tokenizer.json", &*backend), ("tokenizer_config.json", config)], files].concat(), data)
}

/// A file that holds `row` in each format, with its name.
pub(crate) fn in_every_format(row: &Value) -> Vec<(&'static str, Vec<u8>)> {
    let columns = row.as_object().unwrap();
    let line = row.to_string().into_bytes();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&line).unwrap();
    let by_columns = Value::from_iter(columns.iter().map(|(name, value)| (name, json!({"0": value}))));
    let utf16 = format!("\u{feff}{row}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();

    let delimited = |delimiter| {
        let mut table = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        table.write_record(columns.keys()).unwrap();
        table.write_record(columns.values().map(|value| value.as_str().map_or(value.to_string(), Into::into))).unwrap();
        table.into_inner().unwrap()
    };

    let arrays = columns.iter().map(|(name, value)| (name, arrow_array(&[value])));
    let batch = RecordBatch::try_from_iter(arrays).unwrap();
    let mut parquet = parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    parquet.write(&batch).unwrap();
    let mut arrow = arrow_ipc::writer::StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    arrow.write(&batch).unwrap();
    vec![
        ("rows.jsonl", line),
        ("rows.jsonl.gz", gzip.finish().unwrap()),
        ("utf16.jsonl", utf16),
        ("rows.json", format!("{:#}", json!([row])).into()),
        ("columns.json", by_columns.to_string().into()),
        ("rows.csv", delimited(b',')),
        ("rows.tsv", delimited(b'\t')),
        ("rows.parquet", parquet.into_inner().unwrap()),
        ("rows.arrow", arrow.into_inner().unwrap()),
    ]
}

/// A column of `values`, which are all strings, all lists, or all objects with the same keys.
fn arrow_array(values: &[&Value]) -> ArrayRef {
    match values[0] {
        Value::Array(_) => {
            let lists = || values.iter().map(|list| list.as_array().unwrap());
            let items = arrow_array(&Vec::from_iter(lists().flatten()));
            let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
            Arc::new(ListArray::new(field, OffsetBuffer::from_lengths(lists().map(Vec::len)), items, None))
        }
        Value::Object(first) => {
            let field = |name| arrow_array(&Vec::from_iter(values.iter().map(|object| &object[name])));
            let fields = Vec::from_iter(first.keys().map(|name| (name.as_str(), field(name))));
            Arc::new(StructArray::try_from(fields).unwrap())
        }
        _ => Arc::new(StringArray::from_iter(values.iter().map(|value| value.as_str()))),
    }
}
