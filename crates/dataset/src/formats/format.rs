//! What it takes to write a data format.

use std::fmt::Display;
use std::io::{BufRead, Read, Seek};
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use tidepool_config::input_error;

use super::content::FileContent;
use super::hints::Hints;
use super::limits::check_row;
use super::text::TextFile;
use crate::storage::SharedFile;

/// The signatures of files that are often given by mistake, and what a message calls each.
const FOREIGN_SIGNATURES: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "a zip file or a workbook"),
    (b"\xd0\xcf\x11\xe0", "a workbook"),
    (b"FEA1", "in version 1 of Feather"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"version https://git-lfs", "only a Git LFS pointer"),
];

/// A kind of file that holds rows. Register it in [`DataFormats`](super::DataFormats).
pub trait DataFormat: Send + Sync {
    /// Whether `file` is in this format, going by its extension or its first bytes.
    fn accepts(&self, file: &DataFile<'_>) -> bool;

    /// Gives `rows` each row of `file`, in order, until [`RowSink::push`] says to stop.
    fn read_rows(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()>;
}

/// An open data file. If it is gzipped, every method gives what it holds once unpacked.
pub struct DataFile<'a> {
    pub(super) content: FileContent<'a>,
    pub(super) hints: &'a Hints<'a>,
    signature: Vec<u8>,
    extension: String,
}

impl<'a> DataFile<'a> {
    pub(crate) fn open(name: &'a str, file: SharedFile, hints: &'a Hints<'a>) -> Result<Self> {
        let content = FileContent::new(name, file)?;
        let signature = content.signature()?;
        let extension = Path::new(name.trim_end_matches(".gz")).extension().unwrap_or_default();
        Ok(Self { content, hints, signature, extension: extension.to_string_lossy().to_ascii_lowercase() })
    }

    /// What messages call the file.
    pub fn name(&self) -> &str {
        self.content.name
    }

    /// Its extension in lower case, not counting `.gz`. It is empty if there is none.
    pub fn extension(&self) -> &str {
        &self.extension
    }

    /// Its first 32 bytes, or all of a shorter file.
    pub fn signature(&self) -> &[u8] {
        &self.signature
    }

    /// A new reader of its text, as UTF-8 with `\n` line endings. The source's `encoding` applies.
    pub fn text(&self) -> impl BufRead {
        self.text_file().open()
    }

    /// A new reader of its bytes. A gzipped file is first unpacked to a temporary file, so that the reader can seek.
    pub fn bytes(&self) -> Result<impl Read + Seek + Send + 'static> {
        self.content.seekable()
    }

    /// An error that names the file, and that the command reports as the user's to mend.
    pub fn error(&self, problem: impl Display) -> anyhow::Error {
        input_error!("{}: {problem}", self.name())
    }

    /// What the file is, if its signature shows that no built-in format can read it, whatever its extension.
    pub(super) fn foreign_kind(&self) -> Option<&'static str> {
        FOREIGN_SIGNATURES.iter().find(|(start, _)| self.signature.starts_with(start)).map(|&(_, kind)| kind)
    }

    /// Whether it has one of `extensions`, and content that does not rule out a binary format of that name.
    pub(super) fn is_binary_named(&self, extensions: &[&str]) -> bool {
        extensions.contains(&self.extension()) && !self.signature.is_empty() && self.foreign_kind().is_none()
    }

    pub(super) fn text_file(&self) -> TextFile<'a> {
        TextFile::new(self.content.clone(), self.hints.encoding)
    }
}

/// Takes a row's origin, its JSON, and any JSON without padding. See [`RowSink::push_padded`].
type TakeRow<'a> = &'a mut dyn FnMut(&str, &str, Option<&str>) -> Result<ControlFlow<()>>;

/// Takes the rows of one file. Each is checked and written to disk as it comes, so a file need not fit in memory.
pub struct RowSink<'a> {
    take_row: TakeRow<'a>,
    has_rows: bool,
}

impl<'a> RowSink<'a> {
    pub(crate) fn new(take_row: TakeRow<'a>) -> Self {
        Self { take_row, has_rows: false }
    }

    /// Adds a row, which is the text of a JSON object. `origin` is its place in messages, such as `train.txt:3`.
    ///
    /// It gives `Break` once no more rows are wanted, and an error if the row cannot be used.
    pub fn push(&mut self, origin: &str, json: &str) -> Result<ControlFlow<()>> {
        self.push_padded(origin, json, None)
    }

    /// Adds a row of a columnar file, where every struct of a column has the fields of all the others, as nulls.
    ///
    /// `unpadded` is the row without the null fields of structs, or `None` if there are none. It keeps null columns,
    /// null items of lists and maps, and the nulls that JSON text states.
    pub(super) fn push_padded(&mut self, origin: &str, json: &str, unpadded: Option<&str>) -> Result<ControlFlow<()>> {
        self.has_rows = true;
        check_row(origin, json)?;
        (self.take_row)(origin, json, unpadded)
    }

    pub(super) fn has_rows(&self) -> bool {
        self.has_rows
    }
}
