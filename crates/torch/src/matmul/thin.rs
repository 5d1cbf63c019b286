//! A few rows times a transposed weight, as in decoding.
//!
//! Repacking the weight would cost as much as multiplying by it. So the product is turned round: the rows are packed
//! across the lanes of a vector, and the weight is read once, where it lies, while its next rows are on their way.

use std::ops::Range;

use super::operands::{Arithmetic, Operands, with_arithmetic};
use super::tile::{MOST_WHOLE_ROWS, Mode, multiply_tile, whole_rows};
use super::upcoming::Stream;
use crate::host::{num_threads, share_tasks, with_workspace};
use crate::matrix::{Matrix, piece};
use crate::simd::{MOST_LANES, Vector};

/// The workspace is gone through for every strip, so it has to stay in a core's second-level cache.
const MOST_ELEMENTS: usize = 160 << 10;
/// So few rows are not worth packing a weight for, however long they are.
const FEW_ROWS: usize = 64;
/// More tasks would balance better, but each claim is an atomic write, which waits for the thread's earlier stores.
const TASKS_PER_THREAD: usize = 16;

/// The elements that hold the packed rows, and a strip of their results.
fn workspace_len(rows: usize, depth: usize) -> usize {
    (depth + MOST_WHOLE_ROWS) * rows.next_multiple_of(MOST_LANES)
}

/// The largest workspace of any product of at most this `depth` that [`suits`] this kernel.
pub(super) fn most_workspace_len(depth: usize) -> usize {
    workspace_len(FEW_ROWS, depth).max(MOST_ELEMENTS)
}

pub(super) fn suits(left: Matrix, right: Matrix) -> bool {
    let is_small = workspace_len(left.rows, left.columns) <= most_workspace_len(left.columns);
    left.column_stride == 1 && right.row_stride == 1 && is_small
}

/// # Safety
/// The operands can be read and `result` written, their shapes agree, and nothing else uses `result`.
pub(super) unsafe fn multiply(arithmetic: Arithmetic, result: Matrix, left: Matrix, right: Matrix) {
    let strip_rows = whole_rows(arithmetic.kernels().tile().0);
    let num_tasks = (TASKS_PER_THREAD * num_threads()).min(right.columns.div_ceil(strip_rows));
    share_tasks(num_tasks, |tasks| {
        with_workspace(workspace_len(left.rows, left.columns), |workspace| {
            let columns = &mut tasks.map(|task| piece(right.columns, strip_rows, task, num_tasks));
            // SAFETY: the caller's promise, and no other thread has these columns of the result.
            unsafe { with_arithmetic!(arithmetic, run_tasks([result, left, right.transposed()], columns, workspace)) };
        });
    });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn run_tasks<V: Vector, O: Operands<V>>(
    [result, left, weight]: [Matrix; 3],
    tasks: &mut dyn Iterator<Item = Range<usize>>,
    workspace: &mut [f32],
) {
    let depth = left.columns;
    let padded_rows = left.rows.next_multiple_of(V::LANES);
    // A strip is the weight's rows whose results are turned back together.
    let strip_rows = const { whole_rows(V::TILE_ROWS) };
    let (turned, mut unused) = workspace.split_at_mut(strip_rows * padded_rows);
    let turned = Matrix::within(turned, strip_rows, padded_rows);
    let num_panels = padded_rows.div_ceil(V::TILE_VECTORS * V::LANES);
    let mut panels = Vec::with_capacity(num_panels);
    for index in 0..num_panels {
        let lanes = piece(padded_rows, V::LANES, index, num_panels);
        let panel = Matrix::within(unused.split_off_mut(..depth * lanes.len()).expect("it fits"), depth, lanes.len());
        // SAFETY: the panel is in this thread's workspace.
        unsafe { panel.fill_from::<V>(left.part(lanes.start..lanes.end.min(left.rows), 0..depth).transposed()) };
        panels.push((panel, lanes));
    }
    // The tiles of some rows ask for the next rows between them, at an even pace.
    const { assert!(V::TILE_ROWS <= Stream::MOST_ELEMENTS_PER_STEP) };
    let elements_per_step = V::TILE_ROWS.div_ceil(num_panels);
    for own in tasks {
        for first in own.clone().step_by(strip_rows) {
            let outputs = first..own.end.min(first + strip_rows);
            let strip = weight.part(outputs.clone(), 0..depth);
            for top in (0..strip.rows).step_by(V::TILE_ROWS) {
                let rows = top..strip.rows.min(top + V::TILE_ROWS);
                for (index, (panel, lanes)) in panels.iter().enumerate() {
                    let next =
                        Stream { start: strip.at(rows.end, index * elements_per_step * depth), elements_per_step };
                    let target = turned.part(rows.clone(), lanes.clone());
                    let part = strip.part(rows.clone(), 0..depth);
                    // SAFETY: these are parts of the caller's weight and of this thread's workspace.
                    unsafe { multiply_tile::<V, O, false>(target, part, *panel, Mode::Replace, next) };
                }
            }
            // SAFETY: the caller's promise.
            unsafe { O::store(result, first, turned.part(0..strip.rows, 0..left.rows)) };
        }
    }
}
