//! Attention on a GPU that reads the cache where it lies, and a group's shared prompt once.

use tch::{Device, Tensor};
use tidepool_kernels::{DevicePageTable, Kernel, PagedAttention, PagedSequence, TileCapacity, TilePlan, TileShape};
use tidepool_model::{AttentionShape, Network};

use crate::cache::CachePool;
use crate::scheduler::Chunk;

/// That of the layers of one pool. It lasts from pass to pass, and keeps the running sequences' pages on the device.
pub(crate) struct InPlaceAttention {
    pool: CachePool,
    shape: TileShape,
    table: DevicePageTable,
    longest: usize,
}

impl InPlaceAttention {
    /// Whether every layer of `network` can attend this way.
    pub fn suits(network: &Network) -> bool {
        let has_tiles = |&(shape, _): &(AttentionShape, usize)| Self::tile_shape(shape).is_some();
        network.kernels.has(Kernel::AttendPages) && network.cached_shapes().iter().all(has_tiles)
    }

    /// How the kernel would divide these heads. None if it does not take them.
    pub fn tile_shape(shape: AttentionShape) -> Option<TileShape> {
        TileShape::new(shape.heads, shape.kv_heads, shape.head_dim)
    }

    /// For `slots` sequences at once, of up to `longest` tokens. None if the kernel does not take the pool's heads.
    pub fn new(pool: CachePool, slots: usize, longest: usize, device: Device) -> Option<Self> {
        let shape = Self::tile_shape(pool.shape)?;
        Some(Self { pool, shape, table: DevicePageTable::new(slots, longest, device), longest })
    }

    /// How many numbers the [`plan`](Self::plan) of `num_rows` has.
    pub fn num_words(&self, num_rows: usize) -> usize {
        2 * num_rows + TileCapacity::new(num_rows, self.longest).words()
    }

    /// The numbers that describe a pass of `chunks`, padded to `num_rows`: each row's entry in the table, then each
    /// row's page, and then the tiles.
    pub fn plan(&mut self, chunks: &[&Chunk<'_>], num_rows: usize) -> Vec<i64> {
        let running =
            Vec::from_iter(chunks.iter().map(|chunk| (chunk.sequence, chunk.pages_in(&self.pool), chunk.tokens.len())));
        let slots = self.table.admit(&running);

        let mut words = Vec::with_capacity(self.num_words(num_rows));
        let mut sequences = Vec::new();
        for (chunk, slot) in chunks.iter().zip(slots) {
            words.extend(chunk.positions().map(|position| self.table.place(slot, position) as i64));
            sequences.push(PagedSequence { slot, pages: chunk.pages, new_tokens: chunk.tokens.len() });
        }
        words.resize(num_rows, self.table.spare_place() as i64);
        let pages = chunks.iter().flat_map(|chunk| &chunk.pages_in(&self.pool)[chunk.positions()]);
        words.extend(pages.map(|&page| i64::from(page)));
        words.resize(2 * num_rows, self.pool.spare_page().into());
        let tiles = TilePlan::new(&sequences, self.shape.most_rows(), self.pool.shape.window);
        tiles.write(TileCapacity::new(num_rows, self.longest), &mut words);
        words
    }

    /// Enters each row's page in the table, and gives the attention of the pass of `num_rows` whose plan is `words`.
    pub fn start(&self, words: &Tensor, num_rows: usize) -> PagedAttention {
        let capacity = TileCapacity::new(num_rows, self.longest);
        let parts = words.split_with_sizes([num_rows as i64, num_rows as i64, capacity.words() as i64], 0);
        self.table.write(&parts[0], &parts[1]);
        PagedAttention::view(self.shape, capacity, &self.table, &parts[2]).with_window(self.pool.shape.window)
    }
}
