//! Gives the Parquet library a file's bytes, and refuses a page that would expand too far.
//! The library has no such limit.

use std::io::BufReader;

use bytes::Bytes;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};

use super::limits::check_expansion;
use crate::storage::SharedFile;

/// In Thrift's compact protocol, the byte before a 32-bit integer that is the next field of its struct.
const NEXT_INTEGER_FIELD: u8 = 0x15;
/// The most bytes that such an integer takes, at seven bits in each.
const MAX_INTEGER_BYTES: usize = 5;

pub(super) struct CheckedPages(pub SharedFile);

impl Length for CheckedPages {
    fn len(&self) -> u64 {
        self.0.length()
    }
}

impl ChunkReader for CheckedPages {
    type T = BufReader<SharedFile>;

    /// The library calls this for the header of each page, before it reads the page itself.
    fn get_read(&self, start: u64) -> Result<Self::T> {
        if let Some(PageSize { packed_bytes, unpacked_bytes }) = PageSize::at(&self.0, start)? {
            check_expansion("a page", packed_bytes, unpacked_bytes)
                .map_err(|error| ParquetError::General(error.to_string()))?;
        }
        Ok(BufReader::new(self.0.reader_at(start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        Ok(self.0.read_range(start, length)?.into())
    }
}

/// What the header of a page says of its size.
pub(super) struct PageSize {
    pub packed_bytes: u64,
    pub unpacked_bytes: u64,
}

impl PageSize {
    /// The size of the page at `start` in `file`, or `None` if no page header is there.
    pub fn at(file: &SharedFile, start: u64) -> std::io::Result<Option<Self>> {
        let header = file.read_up_to(start, 3 * (1 + MAX_INTEGER_BYTES))?;
        Ok(Self::parse(&header))
    }

    fn parse(mut header: &[u8]) -> Option<Self> {
        let _page_type = take_integer(&mut header)?;
        let unpacked_bytes = take_integer(&mut header)?;
        let packed_bytes = take_integer(&mut header)?;
        Some(Self { packed_bytes, unpacked_bytes })
    }
}

/// Takes an integer field, which is not negative in a valid header, off the start of `fields`.
fn take_integer(fields: &mut &[u8]) -> Option<u64> {
    let bytes = fields.strip_prefix(&[NEXT_INTEGER_FIELD])?;
    let length = 1 + bytes.iter().take(MAX_INTEGER_BYTES).position(|byte| byte & 0x80 == 0)?;
    *fields = &bytes[length..];
    let zigzag = bytes[..length].iter().rev().fold(0, |high_bits, byte| (high_bits << 7) | u64::from(byte & 0x7f));
    Some(zigzag >> 1)
}
