//! Data sets: from files in any format to a stream of tokenised prompts.
//!
//! This crate never sees a tensor. A [`Dataset`] checks every row at the start and keeps it on disk. Each row becomes
//! an [`Example`], which a [`PromptStream`] tokenises when a run reaches it. A [`DataFormat`] reads the rows of one
//! kind of file.

mod dataset;
mod example;
mod files;
mod formats;
mod hold_out;
mod images;
mod layout;
mod load;
mod order;
mod row;
#[cfg(test)]
mod row_tests;
mod storage;
mod store;
mod stream;
mod sync;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod variables;

pub use dataset::Dataset;
pub use example::Example;
pub use files::BUILTIN_FILES;
pub use formats::{DataFile, DataFormat, DataFormats, RowSink, is_known_encoding};
pub use order::RowOrder;
pub use stream::{EncodedPrompt, LengthCheck, PromptBatch, PromptStream};
