//! Reads Arrow's two IPC formats: the stream that `datasets` saves, and the file, which is also called Feather.

use std::io::BufReader;

use anyhow::{Context, Result, anyhow, ensure};
use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader, read_footer_length};
use arrow_ipc::{Message, root_as_footer, root_as_message};

use super::batches::{self, ColumnarFile};
use super::format::{DataFile, DataFormat, RowSink};
use super::limits::check_expansion;
use crate::storage::SharedFile;

const FILE_START: &[u8] = b"ARROW1";
/// The length of the footer, and `ARROW1` again.
const FILE_TRAILER_BYTES: usize = 10;
/// What comes before the length of each message.
const CONTINUATION: [u8; 4] = [0xff; 4];
const STREAM_END: &[u8] = b"\xff\xff\xff\xff\0\0\0\0";
/// Rows that share a long text, such as a system prompt, compress by any factor. So a batch of Feather's default size
/// may have this much for each row, however small it is packed.
const USUAL_ROW_BYTES: u64 = 32 << 10;
const USUAL_BATCH_ROWS: i64 = 1 << 16;

/// Whether `bytes` start as either format does.
fn starts_as_arrow(bytes: &[u8]) -> bool {
    bytes.starts_with(FILE_START) || bytes.starts_with(&CONTINUATION)
}

/// The Arrow formats.
pub(super) struct Arrow;

impl DataFormat for Arrow {
    fn accepts(&self, file: &DataFile<'_>) -> bool {
        starts_as_arrow(file.signature()) || file.is_binary_named(&["arrow", "feather"])
    }

    fn read_rows(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
        let bytes = file.content.seekable()?;
        batches::read(file.name(), "Arrow", || open(bytes), rows)
    }
}

fn open(file: SharedFile) -> Result<ColumnarFile> {
    let start = file.read_up_to(0, FILE_START.len())?;
    ensure!(starts_as_arrow(&start), "it does not start as an Arrow file does");
    let batches: Box<dyn RecordBatchReader> = if start == FILE_START {
        check_file(&file)?;
        Box::new(FileReader::try_new(BufReader::new(file), None)?)
    } else {
        check_stream(&file)?;
        Box::new(StreamReader::try_new(BufReader::new(file), None)?)
    };
    Ok(ColumnarFile { columns: batches.schema().fields().clone(), batches })
}

/// Refuses a file whose footer gives lengths beyond the file's own. The library would first allocate that much.
fn check_file(file: &SharedFile) -> Result<()> {
    let footer_end = file.length().saturating_sub(FILE_TRAILER_BYTES as u64);
    let footer_length = read_footer_length(read_array(file, footer_end)?)?;
    let footer_start = footer_end.checked_sub(footer_length as u64).context("its footer is longer than the file")?;
    let footer = file.read_range(footer_start, footer_length)?;
    let footer = root_as_footer(&footer).map_err(|error| anyhow!("its footer is damaged: {error}"))?;
    let possible_lengths = 0..file.length() as i64;
    for block in footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten() {
        let lengths = [block.offset(), block.metaDataLength().into(), block.bodyLength()];
        ensure!(lengths.iter().all(|length| possible_lengths.contains(length)), "a batch is longer than the file");
        check_message(file, block.offset() as u64)?;
    }
    Ok(())
}

fn check_stream(file: &SharedFile) -> Result<()> {
    // The library takes a stream that was cut between two batches for a whole one.
    let end = file.read_up_to(file.length().saturating_sub(STREAM_END.len() as u64), STREAM_END.len())?;
    ensure!(end == STREAM_END, "the stream has no end marker, so it was cut short or never closed");
    let mut offset = 0;
    while let Some(next_offset) = check_message(file, offset)? {
        offset = next_offset;
    }
    Ok(())
}

/// Refuses the message at `offset` if it would expand too far. Gives the offset after it, or `None` for the end marker.
fn check_message(file: &SharedFile, mut offset: u64) -> Result<Option<u64>> {
    if read_array(file, offset)? == CONTINUATION {
        offset += CONTINUATION.len() as u64;
    }
    let metadata_length = u32::from_le_bytes(read_array(file, offset)?);
    if metadata_length == 0 {
        return Ok(None);
    }
    let metadata_start = offset + size_of::<u32>() as u64;
    let metadata = file.read_range(metadata_start, metadata_length as usize)?;
    let message = root_as_message(&metadata).map_err(|error| anyhow!("a message is damaged: {error}"))?;
    let body_start = metadata_start + u64::from(metadata_length);
    let body_length = u64::try_from(message.bodyLength())?;
    let num_rows = message.header_as_record_batch().map_or(0, |batch| batch.length().clamp(0, USUAL_BATCH_ROWS));
    let unusual_bytes = unpacked_bytes(file, message, body_start)?.saturating_sub(num_rows as u64 * USUAL_ROW_BYTES);
    check_expansion("a batch", body_length, unusual_bytes)
        .map_err(|error| anyhow!("{error}; without such a row, use smaller batches or no compression"))?;
    Ok(Some(body_start + body_length))
}

/// How many bytes the compressed buffers of `message` say that they hold. The library unpacks no more than that.
fn unpacked_bytes(file: &SharedFile, message: Message<'_>, body_start: u64) -> Result<u64> {
    let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
    let compressed_buffers = batch.filter(|batch| batch.compression().is_some()).and_then(|batch| batch.buffers());
    let mut total = 0_u64;
    for buffer in compressed_buffers.into_iter().flatten().filter(|buffer| buffer.length() > 0) {
        let stated = i64::from_le_bytes(read_array(file, body_start + u64::try_from(buffer.offset())?)?);
        // A buffer that is stored as it is says -1.
        total = total.saturating_add(stated.max(0) as u64);
    }
    Ok(total)
}

fn read_array<const N: usize>(file: &SharedFile, start: u64) -> Result<[u8; N]> {
    Ok(file.read_range(start, N)?[..].try_into()?)
}
