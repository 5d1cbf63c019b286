//! Checkpoints as files. This crate sees bytes, and never a tensor or the world.
//!
//! A [`Draft`] becomes a checkpoint in one rename. A [`Checkpoint`] has been verified against its manifest. A [`Store`]
//! is the folder that holds a run's checkpoints.

mod checksum;
mod draft;
mod durable;
mod file_system;
mod format;
mod full_disk;
mod portion;
mod retention;
mod shared_file;
mod store;
mod tensor_file;

pub use checksum::Checksum;
pub use draft::Draft;
pub use durable::{replace_file, sync, sync_and_rename, write_file};
pub use file_system::is_in_memory;
pub use format::{CONFIG, Checkpoint, Fingerprints, INPUTS, Record, UnusableCheckpoint};
pub use full_disk::{append_to_log, wait_for_room};
pub use portion::{Portion, Runs};
pub use retention::Retention;
pub use shared_file::SharedFile;
pub use store::{CheckpointSearch, Store};
pub use tensor_file::{Dtype, TensorFile, tensor_header};
