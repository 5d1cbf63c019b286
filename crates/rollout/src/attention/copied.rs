//! The attention of a CPU, and of a GPU that has no kernel for reading the cache in place.
//!
//! A long chunk copies its context out of the cache. On a GPU, so does every other.
//!
//! Shapes: C a sequence's context.

use std::ops::Range;

use tch::{Device, Tensor};
use tidepool_kernels::first_visible;
use tidepool_torch::{MaskedAttention, PagedRows, indices};

use crate::cache::CachePool;
use crate::scheduler::Chunk;

/// How the tokens of one pass read the cache: those of short chunks one by one, and long chunks each as a block.
pub(crate) struct CopiedAttention<'a> {
    single_rows: Tensor,
    singles: PagedRows<'a>,
    blocks: Vec<Block>,
}

struct Block {
    first_row: i64,
    num_rows: i64,
    /// \[C\] The pages that any of its tokens sees.
    pages: Tensor,
    attention: MaskedAttention,
}

impl<'a> CopiedAttention<'a> {
    /// For the layers of `pool`.
    pub fn new(chunks: &[&Chunk<'a>], pool: &CachePool, device: Device) -> Self {
        let window = pool.shape.window;
        let mut single_rows = Vec::new();
        let mut contexts = Vec::new();
        let mut blocks = Vec::new();
        let mut first_row = 0;
        for chunk in chunks {
            if chunk.tokens.len() <= PagedRows::most_rows_per_sequence(device) {
                single_rows.extend(first_row..first_row + chunk.tokens.len());
                contexts.extend(chunk.positions().map(|at| &chunk.pages_in(pool)[first_visible(at, window)..=at]));
            } else {
                blocks.push(Block {
                    first_row: first_row as i64,
                    num_rows: chunk.tokens.len() as i64,
                    pages: indices(chunk.context_in(pool).iter().copied(), device),
                    attention: MaskedAttention::new(visible_keys(chunk.positions(), window, device)),
                });
            }
            first_row += chunk.tokens.len();
        }
        Self { single_rows: indices(single_rows, device), singles: PagedRows::new(contexts), blocks }
    }

    pub fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor, sinks: Option<&Tensor>) -> Tensor {
        if self.blocks.is_empty() {
            return self.singles.attend(queries, keys, values, sinks);
        }
        let mut output = queries.empty_like();
        if self.single_rows.numel() > 0 {
            let attended = self.singles.attend(&queries.index_select(0, &self.single_rows), keys, values, sinks);
            let _ = output.index_copy_(0, &self.single_rows, &attended);
        }
        let sinks_by_head = sinks.map(|sinks| sinks.unsqueeze(1));
        for Block { first_row, num_rows, pages, attention } in &self.blocks {
            let by_head = |tokens: Tensor| tokens.transpose(0, 1).unsqueeze(0);
            let own = |rows: &Tensor| by_head(rows.narrow(0, *first_row, *num_rows));
            let [keys, values] = [keys, values].map(|cache| by_head(cache.index_select(0, pages)));
            own(&output).copy_(&attention.attend(&own(queries), &keys, &values, sinks_by_head.as_ref()));
        }
        output
    }
}

/// Which keys each of the tokens at `positions` sees, of those from the first one's window on.
fn visible_keys(positions: Range<usize>, window: Option<usize>, device: Device) -> Tensor {
    let keys = indices(first_visible(positions.start, window)..positions.end, device);
    let queries = indices(positions, device).unsqueeze(1);
    let mut visible = keys.le_tensor(&queries);
    if let Some(window) = window {
        let _ = visible.logical_and_(&keys.gt_tensor(&(queries - window as i64)));
    }
    visible
}
