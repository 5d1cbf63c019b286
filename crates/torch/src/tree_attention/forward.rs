//! One block's attention, with a running softmax over chunks of its keys.

use super::block::{Block, CHUNK_KEYS, carve};
use crate::matmul::{MOST_TILE_VECTORS, Mode, multiply_block};
use crate::matrix::Matrix;
use crate::simd::Vector;

/// # Safety
/// The matrices have the shapes of the block's tree and heads. Nothing else uses its parts of the last two.
#[inline(always)]
pub(super) unsafe fn attend<V: Vector>(
    block: &Block<'_>,
    [queries, keys, values, output, log_totals]: [Matrix; 5],
    mut workspace: &mut [f32],
) {
    let width = V::TILE_VECTORS * V::LANES;
    let count = block.queries.len();
    let dim = block.head_dim;
    let padded_dim = dim.next_multiple_of(V::LANES);
    let workspace = &mut workspace;
    let by_query = carve(workspace, count, padded_dim);
    let query_lanes = carve(workspace, dim, width);
    let output_lanes = carve(workspace, dim, width);
    let all_scores = carve(workspace, CHUNK_KEYS, width);
    let chunk_heads = carve(workspace, CHUNK_KEYS, padded_dim);
    // The start is finite, so that a lane which sees nothing of a chunk gets no NaN from it.
    let mut highest = [V::splat(f32::MIN); MOST_TILE_VECTORS];
    let mut totals = [V::zero(); MOST_TILE_VECTORS];
    // SAFETY: the caller's promise, and the other matrices are separate parts of the workspace.
    unsafe {
        block.gather::<V>(by_query, queries, block.lanes(), block.scale());
        query_lanes.fill_from::<V>(by_query.part(0..count, 0..dim).transposed());
        output_lanes.clear();
        for chunk in block.keys().chunks(CHUNK_KEYS) {
            let scores = all_scores.part(0..chunk.len(), 0..width);
            let heads = chunk_heads.part(0..chunk.len(), 0..dim);
            block.gather::<V>(chunk_heads, keys, block.places(chunk), 1.0);
            multiply_block::<V>(scores, heads, query_lanes, Mode::Replace);
            block.mask(scores, chunk);
            let mut raised = highest;
            for key in 0..chunk.len() {
                for (raised, scores) in raised.iter_mut().zip(scores.row(key).chunks_exact(V::LANES)) {
                    *raised = raised.max(V::load(scores));
                }
            }
            let mut decay = [V::zero(); MOST_TILE_VECTORS];
            for vector in 0..V::TILE_VECTORS {
                decay[vector] = (highest[vector] - raised[vector]).exp();
                totals[vector] = totals[vector] * decay[vector];
            }
            highest = raised;
            for key in 0..chunk.len() {
                for (vector, scores) in scores.row_mut(key).chunks_exact_mut(V::LANES).enumerate() {
                    let share = (V::load(scores) - highest[vector]).exp();
                    totals[vector] = totals[vector] + share;
                    share.store(scores);
                }
            }
            scale_lanes(output_lanes, decay);
            block.gather::<V>(chunk_heads, values, block.places(chunk), 1.0);
            multiply_block::<V>(output_lanes, heads.transposed(), scores, Mode::Add);
        }
        let one = V::splat(1.0);
        scale_lanes(output_lanes, [one / totals[0], one / totals[1], one / totals[2]]);
        by_query.fill_from::<V>(output_lanes.part(0..dim, 0..count).transposed());
        for (lane, (node, head)) in block.lanes().enumerate() {
            block.head(output, (node, head)).fill_from::<V>(by_query.part(lane..lane + 1, 0..dim));
            let vector = lane / V::LANES;
            let within = lane % V::LANES;
            *log_totals.at(node, head) = highest[vector].to_array()[within] + totals[vector].to_array()[within].ln();
        }
    }
}

/// # Safety
/// `lanes` can be read and written.
#[inline(always)]
unsafe fn scale_lanes<V: Vector>(lanes: Matrix, factors: [V; MOST_TILE_VECTORS]) {
    for row in 0..lanes.rows {
        // SAFETY: the caller's promise.
        for (part, factor) in unsafe { lanes.row_mut(row) }.chunks_exact_mut(V::LANES).zip(factors) {
            (V::load(part) * factor).store(part);
        }
    }
}
