//! Attention of several rows to the prefix that they share, which reads each of its pages once.
//!
//! Together the rows have enough queries to fill vectors, so scores and outputs are ordinary matrix products. The
//! softmax is online, over one block of pages after another.
//!
//! Shapes: Q queries, B pages of a block, D head size. Q and D are padded to whole vectors where they lie along lanes.

use super::cached::{CachedHead, Float, PREFETCH_PAGES};
use crate::matmul::{Mode, multiply_block};
use crate::matrix::Matrix;
use crate::simd::{Vector, starts};

/// With heads of 128, a block of this many pages and its scores stay in a core's first-level cache.
const BLOCK_PAGES: usize = 48;

/// What some queries have found in a prefix, and the memory that it takes to find that.
#[derive(Default)]
pub(super) struct SharedPrefix {
    /// The scaled queries, [D, Q].
    queries: Vec<f32>,
    /// A block's keys or values, [B, D].
    block: Vec<f32>,
    /// A block's scores and then its weights, [B, Q].
    scores: Vec<f32>,
    /// Each query's highest score so far.
    highest: Vec<f32>,
    /// Each query's sum of weights, relative to its highest score.
    totals: Vec<f32>,
    /// The weighted values, [Q, D], relative to the same.
    outputs: Vec<f32>,
    padded_dim: usize,
}

impl SharedPrefix {
    /// Attends `queries` to `pages`. The queries take `sinks` in turn, and each sink counts as part of the prefix.
    #[inline(always)]
    pub fn attend<V: Vector, T: Float>(
        &mut self,
        head: &CachedHead<'_, T>,
        queries: &[&[f32]],
        sinks: &[f32],
        pages: &[u32],
    ) {
        let dim = head.head_dim;
        let padded_dim = dim.next_multiple_of(V::LANES);
        let lanes = queries.len().next_multiple_of(V::LANES);
        pages.iter().take(PREFETCH_PAGES).for_each(|&page| head.prefetch(head.keys, page));
        self.start(queries, sinks, lanes, padded_dim);

        for (index, block_pages) in pages.chunks(BLOCK_PAGES).enumerate() {
            let num_pages = block_pages.len();
            self.gather::<V, T>(head, head.keys, block_pages, (head.values, block_pages));
            let keys = Matrix::within(&mut self.block, num_pages, padded_dim).part(0..num_pages, 0..dim);
            let scores = Matrix::within(&mut self.scores, num_pages, lanes);
            // SAFETY: the three matrices lie in different buffers of this value.
            unsafe { multiply_block::<V>(scores, keys, Matrix::within(&mut self.queries, dim, lanes), Mode::Replace) };

            self.weigh::<V>(num_pages);
            let next_pages = &pages[index * BLOCK_PAGES + num_pages..];
            self.gather::<V, T>(head, head.values, block_pages, (head.keys, next_pages));
            let weights = Matrix::within(&mut self.scores, num_pages, lanes).transposed();
            let values = Matrix::within(&mut self.block, num_pages, padded_dim);
            let outputs = Matrix::within(&mut self.outputs, queries.len(), padded_dim);
            // SAFETY: the three matrices lie in different buffers of this value.
            unsafe { multiply_block::<V>(outputs, weights.part(0..queries.len(), 0..num_pages), values, Mode::Add) };
        }
    }

    /// The logarithm of the sum of the exponentials of a query's scores.
    pub fn log_sum_exp(&self, query: usize) -> f32 {
        self.highest[query] + self.totals[query].ln()
    }

    /// Adds `weight` times a query's output to `total`.
    #[inline(always)]
    pub fn add_output(&self, query: usize, weight: f32, total: &mut [f32]) {
        let factor = weight / self.totals[query];
        for (total, value) in total.iter_mut().zip(&self.outputs[query * self.padded_dim..]) {
            *total += factor * value;
        }
    }

    #[inline(always)]
    fn start(&mut self, queries: &[&[f32]], sinks: &[f32], lanes: usize, padded_dim: usize) {
        let dim = queries[0].len();
        let scale = (dim as f32).sqrt().recip();
        self.padded_dim = padded_dim;
        self.queries.clear();
        self.queries.resize(dim * lanes, 0.0);
        for (lane, query) in queries.iter().enumerate() {
            for (row, element) in self.queries.chunks_exact_mut(lanes).zip(*query) {
                row[lane] = scale * element;
            }
        }
        self.highest.clear();
        self.highest.extend(sinks.iter().cycle().take(lanes));
        self.totals.clear();
        self.totals.resize(lanes, 1.0);
        self.outputs.clear();
        self.outputs.resize(queries.len() * padded_dim, 0.0);
        self.block.resize(BLOCK_PAGES * padded_dim, 0.0);
        self.scores.resize(BLOCK_PAGES * lanes, 0.0);
    }

    /// Copies `pages` of `cache` to the block as f32, and prefetches as many of the pages that are needed `next`.
    #[inline(always)]
    fn gather<V: Vector, T: Float>(
        &mut self,
        head: &CachedHead<'_, T>,
        cache: &[T],
        pages: &[u32],
        next: (&[T], &[u32]),
    ) {
        let (next_cache, next_pages) = next;
        for (index, (row, &page)) in self.block.chunks_exact_mut(self.padded_dim).zip(pages).enumerate() {
            if let Some(&next_page) = next_pages.get(index) {
                head.prefetch(next_cache, next_page);
            }
            let source = head.of_page(cache, page);
            for at in starts::<V>(source.len()) {
                T::load::<V>(&source[at..]).store(&mut row[at..]);
            }
        }
    }

    /// Turns a block's scores into weights, and rescales the earlier blocks' results where the highest score has risen.
    #[inline(always)]
    fn weigh<V: Vector>(&mut self, num_pages: usize) {
        let lanes = self.highest.len();
        for at in starts::<V>(lanes) {
            let scores = &mut self.scores[..num_pages * lanes];
            let earlier_highest = V::load(&self.highest[at..]);
            let mut highest = earlier_highest;
            for row in scores.chunks_exact(lanes) {
                highest = highest.max(V::load(&row[at..]));
            }
            let decay = (earlier_highest - highest).exp();
            let mut total = V::load(&self.totals[at..]) * decay;
            for row in scores.chunks_exact_mut(lanes) {
                let weight = (V::load(&row[at..]) - highest).exp();
                total = total + weight;
                weight.store(&mut row[at..]);
            }
            highest.store(&mut self.highest[at..]);
            total.store(&mut self.totals[at..]);

            let outputs = self.outputs.chunks_exact_mut(self.padded_dim).skip(at).take(V::LANES);
            for (output, decay) in outputs.zip(decay.to_array()).filter(|&(_, decay)| decay != 1.0) {
                for element in output {
                    *element *= decay;
                }
            }
        }
    }
}
