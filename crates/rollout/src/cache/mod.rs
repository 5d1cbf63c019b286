//! The KV cache: how it is divided, and which page holds which token. There are no tensors here.

mod page_table;
mod pools;
mod tables;
mod window_table;

pub(crate) use pools::{CachePool, kv_bytes_per_layer, window_caches};
pub use tables::WindowCache;
pub(crate) use tables::{CacheTables, SequencePages};
