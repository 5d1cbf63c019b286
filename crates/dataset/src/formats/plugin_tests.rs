//! Formats that are written against the public API, as a plugin's are.

use std::io::{BufRead, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use tidepool_config::{Data, Schema, Source};
use tidepool_testing::{assert_mentions, folder, refusal};

use crate::{DataFile, DataFormat, DataFormats, Dataset, RowSink};

/// A `question => answer` on each line.
struct Arrows {
    extension: &'static str,
    lines_read: Arc<AtomicUsize>,
}

impl DataFormat for Arrows {
    fn accepts(&self, file: &DataFile<'_>) -> bool {
        file.extension() == self.extension
    }

    fn read_rows(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
        for (line, number) in file.text().lines().zip(1..) {
            self.lines_read.fetch_add(1, Ordering::Relaxed);
            let line = line.map_err(|error| file.error(error))?;
            let (prompt, answer) =
                line.split_once(" => ").ok_or_else(|| file.error(format!("line {number} has no arrow")))?;
            let row = json!({"prompt": prompt, "answer": answer});
            if rows.push(&format!("{}:{number}", file.name()), &row.to_string())?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

/// The signature of a zip file, and then the JSON of one row.
struct Archive;

impl DataFormat for Archive {
    fn accepts(&self, file: &DataFile<'_>) -> bool {
        file.signature().starts_with(b"PK\x03\x04")
    }

    fn read_rows(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
        let mut content = String::new();
        file.bytes()?.read_to_string(&mut content)?;
        rows.push(file.name(), &content[4..]).map(drop)
    }
}

fn with(format: impl DataFormat + 'static) -> DataFormats {
    let mut formats = DataFormats::default();
    formats.register(format);
    formats
}

fn arrows(extension: &'static str) -> DataFormats {
    with(Arrows { extension, lines_read: Arc::default() })
}

/// Each row's prompt and answers, as `prompt=answer`.
fn read(formats: &DataFormats, name: &str, content: &[u8], choose: impl FnOnce(&mut Source)) -> Result<Vec<String>> {
    let folder = folder(&[]);
    let path = folder.path().join(name);
    std::fs::write(&path, content).unwrap();
    let mut source = Source::from(path.to_str().unwrap());
    choose(&mut source);
    let dataset = Dataset::open(Schema::Rollouts, &mut [source], &Data::default(), "data.train", formats)?;
    dataset.iter().map(|row| row.map(|row| format!("{}={}", row.prompt.text(), row.answers.concat()))).collect()
}

#[test]
fn a_registered_format_gets_gzip_and_encodings_for_free() {
    let formats = arrows("qa");
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(b"caf\xe9 => 1\r\ntea => 2\r\n").unwrap();
    let rows =
        read(&formats, "rows.QA.gz", &gzip.finish().unwrap(), |source| source.encoding = Some("windows-1252".into()));
    assert_eq!(rows.unwrap(), ["café=1", "tea=2"]);
    assert_eq!(read(&formats, "rows.csv", b"prompt,answer\na,1\n", |_| {}).unwrap(), ["a=1"]);
}

#[test]
fn a_format_reads_no_further_than_the_rows_that_are_wanted() {
    let lines_read = Arc::new(AtomicUsize::new(0));
    let formats = with(Arrows { extension: "qa", lines_read: lines_read.clone() });
    let choose = |source: &mut Source| {
        source.skip = 1;
        source.take = Some(1);
    };
    assert_eq!(read(&formats, "rows.qa", b"a => 1\nb => 2\nc => 3\n", choose).unwrap(), ["b=2"]);
    assert_eq!(lines_read.load(Ordering::Relaxed), 2);
}

#[test]
fn a_registered_format_is_asked_before_the_built_in_ones() {
    assert_eq!(read(&arrows("csv"), "rows.csv", b"a => 1\n", |_| {}).unwrap(), ["a=1"]);
    let archive = b"PK\x03\x04{\"prompt\": \"a\"}";
    assert_eq!(read(&with(Archive), "rows.zip", archive, |_| {}).unwrap(), ["a="]);
    assert_mentions(&refusal(read(&DataFormats::default(), "rows.zip", archive, |_| {})), &["a zip file"]);
}

#[test]
fn the_rows_of_a_registered_format_are_checked_like_any_others() {
    let message = |formats: &DataFormats, name, content: &[u8]| refusal(read(formats, name, content, |_| {}));
    assert_mentions(&message(&arrows("qa"), "rows.qa", b"a => 1\nb\n"), &["rows.qa: line 2 has no arrow"]);
    assert_mentions(&message(&arrows("qa"), "rows.qa", b""), &["rows.qa has no rows"]);
    assert_mentions(&message(&with(Archive), "rows.zip", b"PK\x03\x04[1]"), &["rows.zip", "not a JSON object"]);
}
