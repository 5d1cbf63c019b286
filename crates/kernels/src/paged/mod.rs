//! Attention to a KV cache where it lies, whose pages each hold one token.
//!
//! The host cuts a pass into tiles ([`TilePlan`]), and keeps each sequence's pages on the device ([`DevicePageTable`]).
//! [`PagedAttention`] then serves every layer. Its twin is [`tidepool_torch::PagedRows`], which copies each context.
//!
//! Shapes: R rows, P pages, Q query heads, K key-value heads, D head size.

mod page_table;
mod tiles;

use tch::{Kind, Tensor};

pub use page_table::DevicePageTable;
pub use tiles::{PagedSequence, TileCapacity, TilePlan, first_visible};

use crate::cuda::{Launch, PACK, Program, WARP, num_runs, threads_for};

const THREADS: i64 = 128;
/// The sums of more query heads than this would not fit in a thread's registers.
const MOST_HEADS_PER_BLOCK: i64 = 8;

/// How the kernel divides a model's heads among threads.
#[derive(Debug, Clone, Copy)]
pub struct TileShape {
    query_heads: i64,
    kv_heads: i64,
    head_dim: i64,
}

impl TileShape {
    /// None if there is no kernel for heads of this size.
    pub fn new(query_heads: i64, kv_heads: i64, head_dim: i64) -> Option<Self> {
        (head_dim % PACK == 0 && head_dim <= PACK * WARP).then_some(Self { query_heads, kv_heads, head_dim })
    }

    /// The most rows that can share the keys of one tile.
    pub fn most_rows(&self) -> usize {
        (THREADS / self.lanes()).min(16) as usize
    }

    /// What attention holds on the device for a pass of `capacity`, beside its inputs and its output.
    pub fn scratch_bytes(&self, capacity: TileCapacity) -> u64 {
        let parts = capacity.parts * (self.query_heads * (self.head_dim + 1)) as usize * size_of::<f32>();
        (parts + capacity.words() * size_of::<i64>()) as u64
    }

    pub(crate) fn program(&self, kind: Kind) -> Program {
        Program::new("attend_pages", kind, PACK)
            .with("HEAD_DIM", self.head_dim)
            .with("HEADS", self.heads_per_block())
            .with("LANES", self.lanes())
            .with("THREADS", THREADS)
    }

    /// The threads that hold one head between them.
    fn lanes(&self) -> i64 {
        ((self.head_dim / PACK) as u64).next_power_of_two() as i64
    }

    fn heads_per_block(&self) -> i64 {
        let group = self.query_heads / self.kv_heads;
        (1..=MOST_HEADS_PER_BLOCK).rev().find(|heads| group % heads == 0).expect("1 divides it")
    }
}

/// The tiles of one pass, on the device.
#[derive(Debug)]
pub struct PagedAttention {
    shape: TileShape,
    capacity: TileCapacity,
    window: Option<usize>,
    page_table: Tensor,
    tiles: Tensor,
    lengths: Tensor,
    part_starts: Tensor,
}

impl PagedAttention {
    /// Views `words`, which hold what [`TilePlan::write`] gave for this `capacity`, or will when the kernel runs.
    pub fn view(shape: TileShape, capacity: TileCapacity, page_table: &DevicePageTable, words: &Tensor) -> Self {
        let [tiles, lengths, part_starts] = capacity.split(words);
        let page_table = page_table.tensor().shallow_clone();
        Self { shape, capacity, window: None, page_table, tiles, lengths, part_starts }
    }

    /// Lets each row see only its last `window` keys, if there is one. The tiles must have been planned for it.
    #[must_use]
    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// Attends `queries` [R, Q, D] to `keys` and `values` [P, K, D], giving [R, Q, D]. Any `sinks` \[Q\] are f32.
    pub fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor, sinks: Option<&Tensor>) -> Tensor {
        let TileShape { query_heads, kv_heads, head_dim } = self.shape;
        let num_rows = self.capacity.rows as i64;
        let num_parts = self.capacity.parts as i64;
        let kind = queries.kind();
        assert_eq!(queries.size(), [num_rows, query_heads, head_dim]);
        assert!(keys.size()[1..] == [kv_heads, head_dim] && values.size() == keys.size());
        assert!(sinks.is_none_or(|sinks| sinks.size() == [query_heads]));

        let options = (Kind::Float, queries.device());
        let part_outputs = Tensor::empty([num_parts, query_heads, head_dim], options);
        let part_log_totals = Tensor::empty([num_parts, query_heads], options);
        Launch::new(self.shape.program(kind), [num_parts, query_heads / self.shape.heads_per_block()], THREADS)
            .tensor(kind, queries)
            .tensor(kind, keys)
            .tensor(kind, values)
            .tensor(Kind::Int, &self.page_table)
            .tensor(Kind::Int64, &self.tiles)
            .tensor(Kind::Int64, &self.lengths)
            .tensor(Kind::Int64, &self.part_starts)
            .tensor(Kind::Float, &part_outputs)
            .tensor(Kind::Float, &part_log_totals)
            .integers([self.page_table.size()[1], query_heads, kv_heads])
            .integers([self.window.map_or(i64::MAX, |window| window as i64)])
            .run();

        let output = queries.empty_like();
        let packs = query_heads * head_dim / PACK;
        let threads = threads_for(packs);
        Launch::new(Program::new("merge_parts", kind, PACK), [num_rows, num_runs(packs, threads)], threads)
            .tensor(Kind::Float, &part_outputs)
            .tensor(Kind::Float, &part_log_totals)
            .tensor(Kind::Int64, &self.part_starts)
            .tensor(kind, &output)
            .tensor(Kind::Float, sinks)
            .integers([query_heads, head_dim])
            .run();
        output
    }
}
