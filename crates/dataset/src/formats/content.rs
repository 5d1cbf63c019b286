//! The bytes of a data file, unpacked as they are read if the file is gzipped.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::Result;
use flate2::read::MultiGzDecoder;
use tidepool_config::input_error;

use super::limits::{check_expansion, most_unpacked_bytes};
use crate::storage::{ScratchFile, SharedFile};

const GZIP_START: &[u8] = b"\x1f\x8b";
const BUFFER_BYTES: usize = 64 << 10;
/// Text seldom compresses by more than this, so reading this far reaches the checksum of all but a file made to expand.
const USUAL_EXPANSION: u64 = 20;
/// How many of a file's first bytes a format is shown, to tell whether the file is its own.
const SIGNATURE_BYTES: u64 = 32;

#[derive(Clone)]
pub(super) struct FileContent<'a> {
    /// What messages call the file.
    pub name: &'a str,
    file: SharedFile,
    is_gzipped: bool,
}

impl<'a> FileContent<'a> {
    pub fn new(name: &'a str, file: SharedFile) -> Result<Self> {
        let start =
            file.read_up_to(0, GZIP_START.len()).map_err(|error| input_error!("cannot read {name}: {error}"))?;
        Ok(Self { name, file, is_gzipped: start == GZIP_START })
    }

    /// A new reader from the start. [`Self::describe`] words its errors.
    pub fn reader(&self) -> Box<dyn BufRead> {
        let file = self.file.reader_at(0);
        if self.is_gzipped {
            Box::new(BufReader::with_capacity(BUFFER_BYTES, MultiGzDecoder::new(file)))
        } else {
            Box::new(BufReader::with_capacity(BUFFER_BYTES, file))
        }
    }

    pub fn describe(&self, error: &io::Error) -> String {
        if self.is_gzipped {
            format!("{} is a damaged gzip file: {error}; copy it again", self.name)
        } else {
            format!("cannot read {}: {error}", self.name)
        }
    }

    /// The damage that reading on finds in a gzipped file. Damage often shows first as a row that makes no sense.
    pub fn damage(&self) -> Option<anyhow::Error> {
        if !self.is_gzipped {
            return None;
        }
        let mut unpacked = self.reader().take(self.file.length().saturating_mul(USUAL_EXPANSION));
        io::copy(&mut unpacked, &mut io::sink()).err().map(|error| input_error!("{}", self.describe(&error)))
    }

    /// The first few bytes.
    pub fn signature(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut start = self.reader().take(SIGNATURE_BYTES);
        start.read_to_end(&mut bytes).map_err(|error| input_error!("{}", self.describe(&error)))?;
        Ok(bytes)
    }

    /// The content as a file in which a reader can seek. For a gzipped file, that is an unpacked copy.
    pub fn seekable(&self) -> Result<SharedFile> {
        if !self.is_gzipped {
            return Ok(self.file.reader_at(0));
        }
        let packed_bytes = self.file.length();
        // One byte over the limit is enough to refuse the file.
        let unpacked = self.reader().take(most_unpacked_bytes(packed_bytes).saturating_add(1));
        let copy = ScratchFile::copy_of(unpacked, |error| input_error!("{}", self.describe(&error)))?;
        check_expansion("the gzip file", packed_bytes, copy.length())
            .map_err(|error| input_error!("{}: {error}; remove such rows, or unpack the file", self.name))?;
        Ok(copy)
    }
}
