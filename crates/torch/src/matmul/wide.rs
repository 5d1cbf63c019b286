//! The product of matrices of any shape. Each thread packs a block of the right operand that fits in its cache, and
//! runs down the left with it.

use std::ops::Range;

use super::operands::Floats;
use super::tile::{MOST_TILE_VECTORS, MOST_WHOLE_ROWS, Mode, multiply_tile, whole_rows};
use super::upcoming::Lines;
use crate::host::{CACHE_LINE, pieces_for_balance, share_tasks, with_workspace};
use crate::matrix::{Matrix, piece};
use crate::simd::{CpuKernels, MOST_LANES, Vector, vectorised};

const BLOCK_DEPTH: usize = 384;
/// The panels of a block. It is then 144 KiB with AVX2 and 432 KiB with AVX-512, which suits the second-level caches
/// that come with each.
const BLOCK_PANELS: usize = 6;
/// A block of the right operand, and two strips of the left.
pub(super) const WORKSPACE_LEN: usize =
    BLOCK_DEPTH * (BLOCK_PANELS * MOST_TILE_VECTORS * MOST_LANES + 2 * MOST_WHOLE_ROWS);

/// The rows of the left operand that are taken together. If it is transposed, they fill a cache line at least.
const fn strip_rows(tile_rows: usize) -> usize {
    CACHE_LINE.next_multiple_of(whole_rows(tile_rows))
}

/// # Safety
/// The operands can be read and `result` written, their shapes agree, and nothing else uses `result`.
pub(super) unsafe fn multiply(kernels: CpuKernels, result: Matrix, left: Matrix, right: Matrix, mode: Mode) {
    let (tile_rows, panel_width) = kernels.tile();
    let depth = left.columns;
    let strip_rows = strip_rows(tile_rows);
    // A shallow block can be wider, which lengthens the runs in which the result is read and written.
    let column_pieces = result.columns.div_ceil(BLOCK_PANELS * panel_width * (BLOCK_DEPTH / depth).clamp(1, 2));
    // Cutting the rows packs a block more than once, so the columns are cut further where there are enough.
    let column_pieces = if column_pieces > 2 { column_pieces + column_pieces % 2 } else { column_pieces };
    let row_pieces = pieces_for_balance(column_pieces).min(result.rows.div_ceil(strip_rows));
    let depth_pieces = depth.div_ceil(BLOCK_DEPTH);
    share_tasks(column_pieces * row_pieces, |tasks| {
        with_workspace(WORKSPACE_LEN, |workspace| {
            for task in tasks {
                let rows = piece(result.rows, strip_rows, task % row_pieces, row_pieces);
                let columns = piece(result.columns, panel_width, task / row_pieces, column_pieces);
                for index in 0..depth_pieces {
                    let inner = piece(depth, CACHE_LINE, index, depth_pieces);
                    let mode = if index == 0 { mode } else { Mode::Add };
                    let block = [
                        result.part(rows.clone(), columns.clone()),
                        left.part(rows.clone(), inner.clone()),
                        right.part(inner, columns.clone()),
                    ];
                    // SAFETY: the caller's promise, and no other task has this part of the result.
                    unsafe { vectorised!(kernels, run_block(block, mode, workspace)) };
                }
            }
        });
    });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn run_block<V: Vector>([result, left, right]: [Matrix; 3], mode: Mode, workspace: &mut [f32]) {
    let (copies, packed) = workspace.split_at_mut(2 * BLOCK_DEPTH * const { strip_rows(V::TILE_ROWS) });
    // SAFETY: the caller's promise, and the panels are in this thread's workspace.
    unsafe {
        let panels = pack::<V>(right, packed);
        if left.column_stride == 1 {
            run_in_place::<V>(result, left, &panels, mode);
        } else {
            run_on_copies::<V>(result, left, &panels, mode, copies);
        }
    }
}

/// Some columns of the right operand, packed and padded to whole vectors.
struct Panel {
    packed: Matrix,
    columns: Range<usize>,
}

/// # Safety
/// `right` can be read.
#[inline(always)]
unsafe fn pack<V: Vector>(right: Matrix, buffer: &mut [f32]) -> Vec<Panel> {
    let depth = right.rows;
    let width = V::TILE_VECTORS * V::LANES;
    assert!(depth * right.columns.next_multiple_of(width) <= buffer.len());
    let mut panels = Vec::with_capacity(right.columns.div_ceil(width));
    for (first, buffer) in (0..right.columns).step_by(width).zip(buffer.chunks_mut(depth * width)) {
        let columns = first..right.columns.min(first + width);
        panels.push(Panel { packed: Matrix::within(buffer, depth, columns.len().next_multiple_of(V::LANES)), columns });
    }
    // Rows are copied a few at a time across all the panels, so that memory is read in long runs.
    let rows_at_once = if right.column_stride == 1 { 4 } else { depth };
    for first in (0..depth).step_by(rows_at_once) {
        let rows = first..depth.min(first + rows_at_once);
        for Panel { packed, columns } in &panels {
            let source = right.part(rows.clone(), columns.clone());
            // SAFETY: the caller's promise, and the panel is in `buffer`.
            unsafe { packed.part(rows.clone(), 0..packed.columns).fill_from::<V>(source) };
        }
    }
    panels
}

/// For a left operand whose rows are contiguous. The first tiles of a strip each ask for two rows of the next.
///
/// # Safety
/// As for [`multiply`], and the panels can be read.
#[inline(always)]
unsafe fn run_in_place<V: Vector>(result: Matrix, left: Matrix, panels: &[Panel], mode: Mode) {
    let strip_rows = const { strip_rows(V::TILE_ROWS) };
    let depth = left.columns;
    assert!(left.column_stride == 1);
    for first in (0..left.rows).step_by(strip_rows) {
        let end = left.rows.min(first + strip_rows);
        let mut unasked = (end..left.rows.min(end + strip_rows)).step_by(2);
        for top in (first..end).step_by(V::TILE_ROWS) {
            let rows = top..end.min(top + V::TILE_ROWS);
            // The compiler needs to see that this stride is a constant.
            let tile = Matrix { column_stride: 1, ..left.part(rows.clone(), 0..depth) };
            for panel in panels {
                let target = result.part(rows.clone(), panel.columns.clone());
                let (row, times) = unasked.next().map_or((0, 0), |row| (row, depth.div_ceil(CACHE_LINE)));
                let next = Lines::<2> { start: left.at(row, 0), stride: left.row_stride, advance: CACHE_LINE, times };
                // SAFETY: the caller's promise.
                unsafe { multiply_tile::<V, Floats, true>(target, tile, panel.packed, mode, (lines_of(target), next)) };
            }
        }
    }
}

/// For a transposed left operand, whose strips are copied so that a tile reads them in order. Each tile prefetches a
/// share of the next strip, and that share is copied when the tile is done.
///
/// # Safety
/// As for [`multiply`], and the panels can be read.
#[inline(always)]
unsafe fn run_on_copies<V: Vector>(result: Matrix, left: Matrix, panels: &[Panel], mode: Mode, copies: &mut [f32]) {
    let strip_rows = const { strip_rows(V::TILE_ROWS) };
    let depth = left.columns;
    let strip_at = |first: usize| left.part(first.min(left.rows)..left.rows.min(first + strip_rows), 0..depth);
    let (mut copy, mut next_copy) = copies.split_at_mut(BLOCK_DEPTH * strip_rows);
    let share_len = depth.div_ceil(strip_rows / V::TILE_ROWS * panels.len());
    // SAFETY: the caller's promise.
    unsafe { copy_by_tile::<V>(strip_at(0), 0..depth, copy) };
    for first in (0..left.rows).step_by(strip_rows) {
        let strip = strip_at(first);
        let next = strip_at(first + strip_rows);
        let mut share = 0..0;
        for top in (0..strip.rows).step_by(V::TILE_ROWS) {
            let height = V::TILE_ROWS.min(strip.rows - top);
            let tile =
                Matrix::within(&mut copy[top * depth..], depth, V::TILE_ROWS).transposed().part(0..height, 0..depth);
            for panel in panels {
                let target = result.part(first + top..first + top + height, panel.columns.clone());
                share = share.end..depth.min(share.end + share_len);
                // A column's first line mostly came in with the strip before, so its lines are counted from its end.
                let ahead = |from_end: usize| Lines::<2> {
                    start: next.at(strip_rows.saturating_sub(from_end + 1), share.start),
                    stride: next.column_stride,
                    advance: 2 * next.column_stride,
                    times: if from_end < strip_rows { share.len().div_ceil(2) } else { 0 },
                };
                let next_lines = (ahead(0), ahead(CACHE_LINE));
                // SAFETY: the caller's promise.
                unsafe {
                    multiply_tile::<V, Floats, true>(target, tile, panel.packed, mode, (lines_of(target), next_lines));
                    copy_by_tile::<V>(next, share.clone(), next_copy);
                }
            }
        }
        std::mem::swap(&mut copy, &mut next_copy);
    }
}

/// Asks for a tile of the result, a row at a time. No vector is wider than a line.
#[inline(always)]
fn lines_of(tile: Matrix) -> Lines<MOST_TILE_VECTORS> {
    Lines { start: tile.start, stride: CACHE_LINE, advance: tile.row_stride, times: tile.rows }
}

/// Copies some `steps` of a strip's depth to `target`, which holds one transposed tile after another.
///
/// # Safety
/// `strip` can be read.
#[inline(always)]
unsafe fn copy_by_tile<V: Vector>(strip: Matrix, steps: Range<usize>, target: &mut [f32]) {
    assert!(strip.row_stride == 1 && steps.end <= strip.columns);
    for top in (0..strip.rows).step_by(V::TILE_ROWS) {
        let tile = Matrix::within(&mut target[top * strip.columns..], strip.columns, V::TILE_ROWS);
        // SAFETY: the caller's promise, and the checks above.
        let copy = |step, len| unsafe { strip.at(top, step).copy_to_nonoverlapping(tile.at(step, 0), len) };
        // A constant length is copied without a call.
        match strip.rows - top {
            rest if rest < V::TILE_ROWS => steps.clone().for_each(|step| copy(step, rest)),
            _ => steps.clone().for_each(|step| copy(step, V::TILE_ROWS)),
        }
    }
}
