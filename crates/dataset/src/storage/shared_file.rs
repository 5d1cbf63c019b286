//! An open file that several readers use at once.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

trait ReadAndSeek: Read + Seek + Send {}

impl<T: Read + Seek + Send> ReadAndSeek for T {}

/// A reader of a file, or of bytes in memory. Each clone has its own position.
#[derive(Clone)]
pub(crate) struct SharedFile {
    file: Arc<Mutex<dyn ReadAndSeek>>,
    length: u64,
    position: u64,
}

impl SharedFile {
    /// A reader at the start of `file`.
    pub fn new(mut file: impl Read + Seek + Send + 'static) -> io::Result<Self> {
        let length = file.seek(SeekFrom::End(0))?;
        Ok(Self { file: Arc::new(Mutex::new(file)), length, position: 0 })
    }

    /// The number of bytes that the file had when it was opened.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Another reader, which starts at `position`.
    pub fn reader_at(&self, position: u64) -> Self {
        Self { position, ..self.clone() }
    }

    /// The `count` bytes from `start` on.
    /// A damaged file may ask for any range, so it is checked before it is allocated.
    pub fn read_range(&self, start: u64, count: usize) -> io::Result<Vec<u8>> {
        if start.checked_add(count as u64).is_none_or(|end| end > self.length) {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "it is cut short"));
        }
        let mut bytes = vec![0; count];
        self.reader_at(start).read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// The `count` bytes from `start` on, or as many as there are.
    pub fn read_up_to(&self, start: u64, count: usize) -> io::Result<Vec<u8>> {
        self.read_range(start, self.length.saturating_sub(start).min(count as u64) as usize)
    }
}

impl Read for SharedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(self.position))?;
        let count = file.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for SharedFile {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
