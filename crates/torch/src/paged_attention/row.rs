//! Attention of one row to pages of its own. It has too few queries to fill a vector, so it works along each head.

use std::ops::Range;

use super::cached::{CachedHead, Float, PREFETCH_PAGES};
use crate::simd::{MOST_LANES, Vector, highest, starts};

/// How many keys, or vectors of a value, have sums in flight together.
const SUMS: usize = 4;
/// The query heads that take their keys and values together. More would not fit in AVX2's registers.
const MOST_HEADS: usize = 3;

/// Attends one row's query heads that share `head`. A head with no sink has one of minus infinity.
///
/// Each of `sinks` is replaced by the share of attention that it has drawn.
#[inline(always)]
pub(super) fn attend_row<V: Vector, T: Float>(
    head: &CachedHead<'_, T>,
    queries: &[f32],
    sinks: &mut [f32],
    pages: &[u32],
    scores: &mut Vec<f32>,
    output: &mut [f32],
) {
    let dim = head.head_dim;
    let padded_len = (pages.len() + 1).next_multiple_of(MOST_LANES);
    scores.resize(queries.len() / dim * padded_len, 0.0);
    pages.iter().take(PREFETCH_PAGES).for_each(|&page| head.prefetch(head.keys, page));
    for (queries, scores) in queries.chunks(MOST_HEADS * dim).zip(scores.chunks_mut(MOST_HEADS * padded_len)) {
        match queries.len() / dim {
            1 => score_keys::<V, T, 1>(head, pages, queries, scores),
            2 => score_keys::<V, T, 2>(head, pages, queries, scores),
            _ => score_keys::<V, T, MOST_HEADS>(head, pages, queries, scores),
        }
    }
    for (scores, sink) in scores.chunks_exact_mut(padded_len).zip(&*sinks) {
        scores[pages.len()..].fill(f32::NEG_INFINITY);
        // The keys' scores are not scaled yet, and the sink's is scaled with them.
        scores[pages.len()] = sink * (dim as f32).sqrt();
    }
    for (output, scores) in output.chunks_mut(MOST_HEADS * dim).zip(scores.chunks_mut(MOST_HEADS * padded_len)) {
        match output.len() / dim {
            1 => mix_values::<V, T, 1>(head, pages, scores, output),
            2 => mix_values::<V, T, 2>(head, pages, scores, output),
            _ => mix_values::<V, T, MOST_HEADS>(head, pages, scores, output),
        }
    }
    for (scores, sink) in scores.chunks_exact(padded_len).zip(sinks) {
        *sink = scores[pages.len()];
    }
}

/// Fills the padded `scores` of H query heads with the products of their `queries` and the keys.
#[inline(always)]
fn score_keys<V: Vector, T: Float, const H: usize>(
    head: &CachedHead<'_, T>,
    pages: &[u32],
    queries: &[f32],
    scores: &mut [f32],
) {
    let dim = head.head_dim;
    let whole = dim / V::LANES * V::LANES;
    let padded_len = scores.len() / H;
    let mut query_rows = [&[][..]; H];
    for (query, row) in query_rows.iter_mut().enumerate() {
        *row = &queries[query * dim..][..dim];
    }
    for first in (0..pages.len()).step_by(SUMS) {
        let mut keys = [&head.keys[..0]; SUMS];
        for (index, key) in keys.iter_mut().enumerate() {
            *key = head.of_page(head.keys, pages[(first + index).min(pages.len() - 1)]);
            let ahead = first + index + PREFETCH_PAGES;
            if let Some(&page) = pages.get(ahead) {
                head.prefetch(head.keys, page);
            } else if let Some(&page) = pages.get(ahead - pages.len().max(PREFETCH_PAGES)) {
                // The last keys ask for the first values.
                head.prefetch(head.values, page);
            }
        }
        let mut sums = [[V::zero(); SUMS]; H];
        for at in starts::<V>(whole) {
            add_products::<V, T, H>(&mut sums, &query_rows, &keys, at..at + V::LANES);
        }
        if whole < dim {
            add_products::<V, T, H>(&mut sums, &query_rows, &keys, whole..dim);
        }
        for (query, sums) in sums.into_iter().enumerate() {
            scores[query * padded_len + first..][..SUMS].copy_from_slice(&V::sums(sums));
        }
    }
}

/// Adds the products of each query and each key over `lanes`, which are at most a vector.
#[inline(always)]
fn add_products<V: Vector, T: Float, const H: usize>(
    sums: &mut [[V; SUMS]; H],
    queries: &[&[f32]; H],
    keys: &[&[T]; SUMS],
    lanes: Range<usize>,
) {
    let mut factors = [V::zero(); H];
    for query in 0..H {
        factors[query] = V::load(&queries[query][lanes.clone()]);
    }
    for index in 0..SUMS {
        let key = T::load::<V>(&keys[index][lanes.clone()]);
        for query in 0..H {
            sums[query][index] = factors[query].mul_add(key, sums[query][index]);
        }
    }
}

/// Weights the values by the softmax of the padded `scores` of H query heads.
///
/// The score after the keys' is a sink's, and becomes the sink's weight.
#[inline(always)]
fn mix_values<V: Vector, T: Float, const H: usize>(
    head: &CachedHead<'_, T>,
    pages: &[u32],
    scores: &mut [f32],
    output: &mut [f32],
) {
    let dim = head.head_dim;
    let padded_len = scores.len() / H;
    let mut shares = [V::zero(); H];
    let mut weights = [&[][..]; H];
    for (query, scores) in scores.chunks_exact_mut(padded_len).enumerate() {
        let share = exponentiate::<V>(scores, (dim as f32).sqrt().recip()).recip();
        shares[query] = V::splat(share);
        scores[pages.len()] *= share;
        weights[query] = &scores[..pages.len()];
    }
    let whole = dim / (SUMS * V::LANES) * (SUMS * V::LANES);
    if whole == 0 {
        pages.iter().skip(PREFETCH_PAGES).for_each(|&page| head.prefetch(head.values, page));
    }
    for first in (0..whole).step_by(SUMS * V::LANES) {
        let mut sums = [[V::zero(); SUMS]; H];
        for at in 0..pages.len() {
            if first == 0
                && let Some(&ahead) = pages.get(at + PREFETCH_PAGES)
            {
                head.prefetch(head.values, ahead);
            }
            let value = &head.of_page(head.values, pages[at])[first..][..SUMS * V::LANES];
            for index in 0..SUMS {
                let part = T::load(&value[index * V::LANES..]);
                for query in 0..H {
                    sums[query][index] = V::splat(weights[query][at]).mul_add(part, sums[query][index]);
                }
            }
        }
        for query in 0..H {
            for index in 0..SUMS {
                (sums[query][index] * shares[query]).store(&mut output[query * dim + first + index * V::LANES..]);
            }
        }
    }
    for (query, output) in output.chunks_exact_mut(dim).enumerate() {
        for first in (whole..dim).step_by(V::LANES) {
            let mut sum = V::zero();
            for (&page, &weight) in pages.iter().zip(weights[query]) {
                sum = V::splat(weight).mul_add(T::load(&head.of_page(head.values, page)[first..]), sum);
            }
            (sum * shares[query]).store(&mut output[first..]);
        }
    }
}

/// Turns `scores` into the unnormalised softmax of `scale` times them, and gives its total.
#[inline(always)]
fn exponentiate<V: Vector>(scores: &mut [f32], scale: f32) -> f32 {
    let highest = V::splat(highest::<V>(scores));
    let mut total = V::zero();
    for part in scores.chunks_exact_mut(V::LANES) {
        let share = ((V::load(part) - highest) * V::splat(scale)).exp();
        total = total + share;
        share.store(part);
    }
    total.sum()
}
