//! Keeps data on disk, so that memory does not grow with the size of a data file.

mod records;
mod scratch_file;
mod shared_file;

pub(crate) use self::records::{RecordWriter, Records};
pub(crate) use self::scratch_file::ScratchFile;
pub(crate) use self::shared_file::SharedFile;
