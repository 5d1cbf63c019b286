//! The paged KV cache, continuous batching and sampling.
