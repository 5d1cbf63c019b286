//! One block's share of attention's gradients. Its weights are computed again from the log totals.

use super::block::{Block, CHUNK_KEYS, carve};
use crate::matmul::{MOST_TILE_VECTORS, Mode, multiply_block};
use crate::matrix::Matrix;
use crate::simd::{MOST_LANES, Vector, dot, starts};

/// Writes its part of `d_queries`, and adds to `d_keys` and `d_values`.
///
/// # Safety
/// The matrices have the shapes of the block's tree and heads. Nothing else uses its queries in `d_queries`, or its
/// head in the other two.
#[inline(always)]
pub(super) unsafe fn attend_backward<V: Vector>(
    block: &Block<'_>,
    [queries, keys, values, output, log_totals, d_output, d_queries]: [Matrix; 7],
    [d_keys, d_values]: [Matrix; 2],
    mut workspace: &mut [f32],
) {
    let width = V::TILE_VECTORS * V::LANES;
    let count = block.queries.len();
    let dim = block.head_dim;
    let padded_dim = dim.next_multiple_of(V::LANES);
    let workspace = &mut workspace;
    let [query_rows, d_output_rows] = [(); 2].map(|()| carve(workspace, count, padded_dim));
    let [query_lanes, d_output_lanes, d_query_lanes] = [(); 3].map(|()| carve(workspace, dim, width));
    let [chunk_keys, chunk_values, chunk_sums] = [(); 3].map(|()| carve(workspace, CHUNK_KEYS, padded_dim));
    let [all_weights, all_d_scores] = [(); 2].map(|()| carve(workspace, CHUNK_KEYS, width));
    let [mut lane_totals, mut along_output] = [[0.0; MOST_TILE_VECTORS * MOST_LANES]; 2];
    // SAFETY: the caller's promise, and the other matrices are separate parts of the workspace.
    unsafe {
        block.gather::<V>(query_rows, queries, block.lanes(), block.scale());
        block.gather::<V>(d_output_rows, d_output, block.lanes(), 1.0);
        query_lanes.fill_from::<V>(query_rows.part(0..count, 0..dim).transposed());
        d_output_lanes.fill_from::<V>(d_output_rows.part(0..count, 0..dim).transposed());
        d_query_lanes.clear();
        for (lane, (node, head)) in block.lanes().enumerate() {
            lane_totals[lane] = *log_totals.at(node, head);
            along_output[lane] = dot::<V>(block.head(output, (node, head)).row(0), d_output_rows.row(lane));
        }
        for chunk in block.keys().chunks(CHUNK_KEYS) {
            block.gather::<V>(chunk_keys, keys, block.places(chunk), 1.0);
            block.gather::<V>(chunk_values, values, block.places(chunk), 1.0);
            let [keys, values] = [chunk_keys, chunk_values].map(|heads| heads.part(0..chunk.len(), 0..dim));
            let [weights, d_scores] = [all_weights, all_d_scores].map(|all| all.part(0..chunk.len(), 0..width));
            for (result, heads, lanes) in [(weights, keys, query_lanes), (d_scores, values, d_output_lanes)] {
                multiply_block::<V>(result, heads, lanes, Mode::Replace);
            }
            block.mask(weights, chunk);
            for key in 0..chunk.len() {
                let weights = weights.row_mut(key);
                let d_scores = d_scores.row_mut(key);
                for at in starts::<V>(width) {
                    let weight = (V::load(&weights[at..]) - V::load(&lane_totals[at..])).exp();
                    weight.store(&mut weights[at..]);
                    (weight * (V::load(&d_scores[at..]) - V::load(&along_output[at..]))).store(&mut d_scores[at..]);
                }
            }
            multiply_block::<V>(d_query_lanes, keys.transposed(), d_scores, Mode::Add);
            let sums = chunk_sums.part(0..chunk.len(), 0..padded_dim);
            for (total, by_lane, rows) in [(d_keys, d_scores, query_rows), (d_values, weights, d_output_rows)] {
                multiply_block::<V>(sums, by_lane.part(0..chunk.len(), 0..count), rows, Mode::Replace);
                for (key, place) in block.places(chunk).enumerate() {
                    let total = block.head(total, place).row_mut(0);
                    let sum = sums.row(key);
                    for at in starts::<V>(dim) {
                        (V::load(&total[at..]) + V::load(&sum[at..])).store(&mut total[at..]);
                    }
                }
            }
        }
        query_rows.fill_from::<V>(d_query_lanes.part(0..dim, 0..count).transposed());
        for (lane, place) in block.lanes().enumerate() {
            let target = block.head(d_queries, place).row_mut(0);
            let unscaled = query_rows.row(lane);
            for at in starts::<V>(dim) {
                (V::load(&unscaled[at..]) * V::splat(block.scale())).store(&mut target[at..]);
            }
        }
    }
}
