//! Attention of one row to pages of its own. It has too few queries to fill a vector, so it works along each head.

use super::cached::{CachedHead, Float, PREFETCH_PAGES};
use crate::simd::{MOST_LANES, Vector, highest, starts};

/// How many keys, or vectors of a value, have sums in flight together.
const SUMS: usize = 4;
/// The query heads that take their values together. More would not fit in AVX2's registers.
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
    for first in (0..pages.len()).step_by(SUMS) {
        let mut keys = [&head.keys[..0]; SUMS];
        for (index, key) in keys.iter_mut().enumerate() {
            let page = pages[(first + index).min(pages.len() - 1)];
            *key = head.of_page(head.keys, page);
            // The last keys ask for the first values.
            let ahead = first + index + PREFETCH_PAGES;
            match pages.get(ahead) {
                Some(&page) => head.prefetch(head.keys, page),
                None => head.prefetch(head.values, pages[ahead % pages.len()]),
            }
        }
        for (query, scores) in queries.chunks_exact(dim).zip(scores.chunks_exact_mut(padded_len)) {
            scores[first..first + SUMS].copy_from_slice(&dots::<V, T>(query, keys));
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

#[inline(always)]
fn dots<V: Vector, T: Float>(query: &[f32], keys: [&[T]; SUMS]) -> [f32; SUMS] {
    let mut sums = [V::zero(); SUMS];
    let whole = query.len() / V::LANES * V::LANES;
    for at in starts::<V>(whole) {
        let part = V::load(&query[at..][..V::LANES]);
        for (sum, key) in sums.iter_mut().zip(keys) {
            *sum = part.mul_add(T::load(&key[at..][..V::LANES]), *sum);
        }
    }
    if whole < query.len() {
        for (sum, key) in sums.iter_mut().zip(keys) {
            *sum = V::load(&query[whole..]).mul_add(T::load(&key[whole..]), *sum);
        }
    }
    V::sums(sums)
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
