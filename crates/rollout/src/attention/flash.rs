//! The attention of long runs of prompt tokens on a GPU.
//!
//! They are bound by arithmetic and not by memory. So it pays to copy their contexts out of the cache, end to end, for
//! flash attention and its matrix units.

use tch::{Device, Tensor};
use tidepool_kernels::{FlashSegments, Heads, Visibility, flash_takes};
use tidepool_model::Network;
use tidepool_torch::{indices, with_sinks};

use crate::cache::CachePool;
use crate::scheduler::Chunk;

/// A shorter chunk would spend more on the copy than the matrix units save.
const FEWEST_TOKENS: usize = 16;

/// The calls of one pass.
pub(crate) struct FlashPrefill(Vec<Call>);

struct Call {
    first_row: i64,
    num_rows: i64,
    /// The contexts of its chunks.
    pages: Tensor,
    segments: FlashSegments,
}

impl FlashPrefill {
    /// Whether every layer of `network` can attend this way.
    pub fn suits(network: &Network) -> bool {
        network.cached_shapes().iter().all(|(shape, _)| flash_takes(network.kernels, network.kind, shape.head_dim))
    }

    /// Whether `chunk` is long enough to come this way.
    pub fn takes(chunk: &Chunk<'_>) -> bool {
        chunk.tokens.len() >= FEWEST_TOKENS
    }

    /// The most tokens that one call copies, in a pass of `num_rows` of sequences with at most `longest` tokens.
    pub fn most_copied(num_rows: usize, longest: usize) -> usize {
        num_rows + longest
    }

    /// For the layers of `pool`, and for `chunks`, whose rows start at `first_row`.
    pub fn new(chunks: &[&Chunk<'_>], pool: &CachePool, mut first_row: usize, longest: usize, device: Device) -> Self {
        let most_copied = Self::most_copied(chunks.iter().map(|chunk| chunk.tokens.len()).sum(), longest);
        let mut calls = Vec::new();
        let mut rest = chunks;
        while !rest.is_empty() {
            let copied = rest.iter().scan(0, |total, chunk| {
                *total += chunk.context_in(pool).len();
                Some(*total)
            });
            let (own, later) = rest.split_at(copied.take_while(|&total| total <= most_copied).count().max(1));
            let lengths = Vec::from_iter(own.iter().map(|chunk| (chunk.tokens.len(), chunk.context_in(pool).len())));
            let num_rows: usize = lengths.iter().map(|&(rows, _)| rows).sum();
            calls.push(Call {
                first_row: first_row as i64,
                num_rows: num_rows as i64,
                pages: indices(own.iter().flat_map(|chunk| chunk.context_in(pool)).copied(), device),
                segments: FlashSegments::new(&lengths, Visibility::causal_within(pool.shape.window), device),
            });
            first_row += num_rows;
            rest = later;
        }
        Self(calls)
    }

    /// The outputs of its rows of `queries`, call by call. `keys` and `values` are a layer's cache.
    pub fn attend(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        sinks: Option<&Tensor>,
    ) -> impl Iterator<Item = Tensor> {
        self.0.iter().map(move |call| {
            let heads = Heads {
                queries: queries.narrow(0, call.first_row, call.num_rows),
                keys: keys.index_select(0, &call.pages),
                values: values.index_select(0, &call.pages),
            };
            let (output, log_totals) = call.segments.forward(&heads);
            with_sinks(output, &log_totals.tr(), sinks)
        })
    }
}
