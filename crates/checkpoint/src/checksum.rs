//! XXH3-128, which finds accidental change at the speed of memory. It is no defence against a forger.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use twox_hash::XxHash3_128;

/// A checksum in the making.
#[derive(Default)]
pub struct Checksum(XxHash3_128);

impl Checksum {
    /// The checksum of `bytes`.
    pub fn of(bytes: &[u8]) -> String {
        Self::default().add(bytes).text()
    }

    /// Takes in `bytes`.
    pub fn add(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.write(bytes);
        self
    }

    /// Takes in the contents of a file.
    pub fn add_file(&mut self, path: &Path) -> io::Result<&mut Self> {
        let (mut file, mut chunk) = (File::open(path)?, vec![0; 1 << 20]);
        loop {
            match file.read(&mut chunk) {
                Ok(0) => return Ok(self),
                Ok(count) => self.0.write(&chunk[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// As `xxh128sum` prints it.
    pub fn text(&self) -> String {
        format!("{:032x}", self.0.finish_128())
    }
}
