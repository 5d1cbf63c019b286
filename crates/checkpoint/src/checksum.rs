//! XXH3-128, which finds accidental change at the speed of memory. It is no defence against a forger.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use twox_hash::XxHash3_128;

const BUFFER_BYTES: usize = 1 << 20;

/// The checksum of the bytes that have been added so far.
#[derive(Default)]
pub struct Checksum(XxHash3_128);

impl Checksum {
    /// The checksum of `bytes`.
    pub fn of(bytes: &[u8]) -> String {
        Self::default().add(bytes).text()
    }

    /// Adds `bytes` to what is summed.
    pub fn add(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.write(bytes);
        self
    }

    /// Takes in the contents of a file.
    pub fn add_file(&mut self, path: &Path) -> io::Result<&mut Self> {
        self.add_reader(File::open(path)?)
    }

    /// Takes in all that `reader` gives.
    pub fn add_reader(&mut self, reader: impl Read) -> io::Result<&mut Self> {
        io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, reader), self)?;
        Ok(self)
    }

    /// The checksum in hexadecimal, as `xxh128sum` prints it.
    pub fn text(&self) -> String {
        format!("{:032x}", self.0.finish_128())
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
