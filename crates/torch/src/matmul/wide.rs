//! The product of matrices of any shape. Each thread packs a block of the right operand that fits in its cache, and
//! runs down the left with it.

use super::tile::{Mode, multiply_tile, whole_rows};
use super::upcoming::Lines;
use crate::CpuKernels;
use crate::host::{CACHE_LINE, pieces_for_balance, share_tasks, with_workspace};
use crate::matrix::{Matrix, piece};
use crate::simd::{Vector, prefetch, vectorised};

const BLOCK_DEPTH: usize = 384;
const BLOCK_COLUMNS: usize = 288;

/// The rows of the left operand that are taken together. If it is transposed, they fill a cache line at least.
const fn strip_rows(tile_rows: usize) -> usize {
    CACHE_LINE.next_multiple_of(whole_rows(tile_rows))
}

/// # Safety
/// The operands can be read and `result` written, their shapes agree, and nothing else uses `result`.
pub(super) unsafe fn multiply(kernels: CpuKernels, result: Matrix, left: Matrix, right: Matrix, mode: Mode) {
    let ((tile_rows, panel_width), depth) = (kernels.tile(), left.columns);
    let strip_rows = strip_rows(tile_rows);
    // A shallow block can be wider, which lengthens the runs in which the result is read and written.
    let column_pieces = result.columns.div_ceil(BLOCK_COLUMNS * (BLOCK_DEPTH / depth).clamp(1, 2));
    // Cutting the rows packs a block more than once, so the columns are cut further where there are enough.
    let column_pieces = if column_pieces > 2 { column_pieces + column_pieces % 2 } else { column_pieces };
    let row_pieces = pieces_for_balance(column_pieces).min(result.rows.div_ceil(strip_rows));
    let depth_pieces = depth.div_ceil(BLOCK_DEPTH);
    share_tasks(column_pieces * row_pieces, |tasks| {
        with_workspace(BLOCK_DEPTH * (BLOCK_COLUMNS + strip_rows), |workspace| {
            for task in tasks {
                let rows = piece(result.rows, strip_rows, task % row_pieces, row_pieces);
                let columns = piece(result.columns, panel_width, task / row_pieces, column_pieces);
                for index in 0..depth_pieces {
                    let (inner, mode) =
                        (piece(depth, CACHE_LINE, index, depth_pieces), if index == 0 { mode } else { Mode::Add });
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
    let (depth, panel_width) = (left.columns, V::TILE_VECTORS * V::LANES);
    let strip_rows = const { strip_rows(V::TILE_ROWS) };
    let (strip_buffer, packed) = workspace.split_at_mut(BLOCK_DEPTH * strip_rows);
    assert!(depth * right.columns.next_multiple_of(panel_width) <= packed.len());
    let mut panels = Vec::with_capacity(right.columns.div_ceil(panel_width));
    for (first, buffer) in (0..right.columns).step_by(panel_width).zip(packed.chunks_mut(depth * panel_width)) {
        let columns = first..right.columns.min(first + panel_width);
        panels.push((Matrix::within(buffer, depth, columns.len().next_multiple_of(V::LANES)), columns));
    }
    // Rows are copied a few at a time across all the panels, so that memory is read in long runs.
    let rows_at_once = if right.column_stride == 1 { 4 } else { depth };
    for first in (0..depth).step_by(rows_at_once) {
        let rows = first..depth.min(first + rows_at_once);
        for (panel, columns) in &panels {
            let source = right.part(rows.clone(), columns.clone());
            // SAFETY: the panel is in this thread's workspace.
            unsafe { panel.part(rows.clone(), 0..panel.columns).fill_from::<V>(source) };
        }
    }
    for first in (0..left.rows).step_by(strip_rows) {
        let mut strip = left.part(first..left.rows.min(first + strip_rows), 0..depth);
        if strip.column_stride != 1 {
            let copy = Matrix::within(strip_buffer, depth, strip.rows);
            // SAFETY: the copy is in this thread's workspace.
            unsafe { copy.fill_from::<V>(strip.transposed()) };
            strip = copy.transposed();
        }
        let mut num_tiles = 0;
        for top in (0..strip.rows).step_by(V::TILE_ROWS) {
            let bottom = strip.rows.min(top + V::TILE_ROWS);
            for (panel, columns) in &panels {
                let target = result.part(first + top..first + bottom, columns.clone());
                for row in 0..target.rows {
                    for column in (0..target.columns).step_by(CACHE_LINE) {
                        prefetch(target.at(row, column));
                    }
                }
                let next = share_of_strip(left, first + strip_rows, strip_rows, num_tiles);
                num_tiles += 1;
                // SAFETY: the caller's promise.
                unsafe { multiply_tile::<V>(target, strip.part(top..bottom, 0..depth), *panel, mode, next) };
            }
        }
    }
}

/// What a strip's `tile`th tile fetches of the next strip, which starts at row `first`. The first tiles fetch it all.
#[inline(always)]
fn share_of_strip(left: Matrix, first: usize, num_rows: usize, tile: usize) -> Lines {
    const LINES: usize = 2;
    let share = tile * LINES;
    if left.column_stride == 1 {
        let count = if share < num_rows { LINES } else { 0 };
        return Lines { start: left.at(first + share, 0), count, stride: left.row_stride, advance: CACHE_LINE };
    }
    // A column's lines are counted from its end, since the strip before may have brought in its start.
    let (column, from_end) = (share % CACHE_LINE, share / CACHE_LINE * CACHE_LINE);
    if from_end >= num_rows {
        return Lines::NONE;
    }
    let (start, stride) = (left.at(first + num_rows - 1 - from_end, column), left.column_stride);
    Lines { start, count: LINES, stride, advance: CACHE_LINE * stride }
}
