//! The parts of the cache. Layers whose attention has the same shape share one, and so do all recurrent layers.

use tidepool_model::{AttentionShape, Network, RecurrentShape};

use super::tables::WindowCache;

/// The keys and values of all the layers with one shape of attention.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CachePool {
    pub shape: AttentionShape,
    pub layers: usize,
    /// How many tokens it holds.
    pub tokens: usize,
    /// If it has a window, its place among the pools that do.
    pub window_index: Option<usize>,
}

impl CachePool {
    pub fn bytes(&self, network: &Network) -> u64 {
        (self.layers * (self.tokens + spare_pages(network))) as u64 * kv_bytes_per_layer(network, self.shape)
    }

    /// That of its tensor: layers, then keys and values, then pages, heads and a head's size.
    pub fn tensor_shape(&self, network: &Network) -> [i64; 5] {
        let pages = self.tokens + spare_pages(network);
        [self.layers as i64, self.shape.cached_parts(), pages as i64, self.shape.kv_heads, self.shape.head_dim]
    }

    /// The page that a row writes to if it only pads a CUDA graph, or if its own page is filled already.
    pub fn spare_page(&self) -> u32 {
        self.tokens as u32
    }
}

/// The states of all the recurrent layers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct StatePool {
    pub shape: RecurrentShape,
    pub layers: usize,
    /// How many sequences' states it holds.
    pub slots: usize,
}

impl StatePool {
    pub fn bytes(&self, network: &Network) -> u64 {
        self.slots as u64 * self.slot_bytes(network)
    }

    /// The size of one sequence's states and histories.
    pub fn slot_bytes(&self, network: &Network) -> u64 {
        let history_bytes = self.shape.histories(1).iter().product::<i64>() as u64 * network.element_bytes();
        self.layers as u64 * (self.shape.state_bytes() + history_bytes)
    }
}

/// The size of one token's keys and values in one layer whose attention has `shape`.
pub(crate) fn kv_bytes_per_layer(network: &Network, shape: AttentionShape) -> u64 {
    (shape.cached_parts() * shape.kv_heads * shape.head_dim) as u64 * network.element_bytes()
}

/// The pages of a pool beyond its tokens.
fn spare_pages(network: &Network) -> usize {
    usize::from(network.is_on_gpu || network.recurrent_shape().is_some())
}

/// What the scheduler must know of `pools`.
pub(crate) fn window_caches(pools: &[CachePool]) -> Vec<WindowCache> {
    pools.iter().filter_map(|pool| Some(WindowCache { window: pool.shape.window?, pages: pool.tokens })).collect()
}
