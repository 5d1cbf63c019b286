//! The cache: how it is divided, which page holds which token, and which slot which state. There are no tensors here.

mod keys;
mod page_table;
mod pools;
mod state_table;
mod tables;
mod window_table;

pub(crate) use keys::CacheKeys;
pub(crate) use pools::{CachePool, StatePool, kv_bytes_per_layer, window_caches};
pub use state_table::StateCopy;
pub use tables::WindowCache;
pub(crate) use tables::{CacheTables, Reuse, SequencePages};
