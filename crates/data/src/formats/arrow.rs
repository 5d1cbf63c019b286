//! Reads Arrow's two IPC formats: the stream that `datasets` saves, and the file, which is also called Feather.

use std::io::Cursor;

use anyhow::{Context, Result, anyhow, ensure};
use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader, read_footer_length};
use arrow_ipc::root_as_footer;

use super::Visit;
use super::batches::{self, Table};

const FILE_START: &[u8] = b"ARROW1";
const STREAM_START: &[u8] = b"\xff\xff\xff\xff";
const STREAM_END: &[u8] = b"\xff\xff\xff\xff\0\0\0\0";

/// Whether `bytes` start as either format does.
pub(super) fn starts(bytes: &[u8]) -> bool {
    bytes.starts_with(FILE_START) || bytes.starts_with(STREAM_START)
}

pub(super) fn read(name: &str, bytes: &[u8], visit: Visit<'_>) -> Result<()> {
    batches::read(name, "Arrow", || open(bytes), visit)
}

fn open(bytes: &[u8]) -> Result<Table<'_>> {
    ensure!(starts(bytes), "it does not start as an Arrow file does");
    let batches: Box<dyn RecordBatchReader> = if bytes.starts_with(FILE_START) {
        check_footer(bytes)?;
        Box::new(FileReader::try_new(Cursor::new(bytes), None)?)
    } else {
        // The library takes a stream that was cut between two batches for a whole one.
        ensure!(bytes.ends_with(STREAM_END), "the stream has no end marker, so it was cut short or never closed");
        Box::new(StreamReader::try_new(bytes, None)?)
    };
    Ok(Table { columns: batches.schema().fields().clone(), batches })
}

/// Refuses a file whose footer gives lengths beyond the file's own. The library would first allocate that much.
fn check_footer(bytes: &[u8]) -> Result<()> {
    let (rest, trailer) = bytes.split_last_chunk().context("it is cut short")?;
    let start = rest.len().checked_sub(read_footer_length(*trailer)?).context("its footer is longer than the file")?;
    let footer = root_as_footer(&rest[start..]).map_err(|error| anyhow!("its footer is damaged: {error}"))?;
    let possible_lengths = 0..bytes.len() as i64;
    for block in footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten() {
        let lengths = [block.metaDataLength().into(), block.bodyLength()];
        ensure!(lengths.iter().all(|length| possible_lengths.contains(length)), "a batch is longer than the file");
    }
    Ok(())
}
