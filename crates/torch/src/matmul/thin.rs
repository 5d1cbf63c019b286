//! A few rows times a transposed weight, as in decoding.
//!
//! Repacking the weight would cost as much as multiplying by it. So each result is a dot product of two rows as they
//! lie, and the weight is read once, in order, while its next rows are on their way. No row is padding, so the time
//! falls with every sequence that ends.

use crate::CpuKernels;
use crate::host::{num_threads, share_tasks};
use crate::matrix::{Matrix, piece};
use crate::simd::{Vector, prefetch, vectorised};

/// The left operand is read for every strip, so it has to stay in a core's second-level cache.
const MOST_ELEMENTS: usize = 160 << 10;
/// So few rows are not worth packing a weight for, however long they are.
const FEW_ROWS: usize = 64;
/// The weight's rows that are taken together.
const STRIP_ROWS: usize = 4;
/// More would balance better, but each starts with nothing prefetched.
const TASKS_PER_THREAD: usize = 4;

pub(super) fn suits(left: Matrix, right: Matrix) -> bool {
    let is_small = left.rows <= FEW_ROWS || left.rows * left.columns <= MOST_ELEMENTS;
    left.column_stride == 1 && right.row_stride == 1 && is_small
}

/// # Safety
/// The operands can be read and `result` written, their shapes agree, and nothing else uses `result`.
pub(super) unsafe fn multiply(kernels: CpuKernels, result: Matrix, left: Matrix, right: Matrix) {
    let num_tasks = (TASKS_PER_THREAD * num_threads()).min(result.columns.div_ceil(STRIP_ROWS));
    share_tasks(num_tasks, |tasks| {
        for task in tasks {
            let own = piece(result.columns, STRIP_ROWS, task, num_tasks);
            let (result, right) = (result.part(0..result.rows, own.clone()), right.part(0..right.rows, own));
            // SAFETY: the caller's promise, and no other task has these columns of the result.
            unsafe { vectorised!(kernels, run_task(result, left, right.transposed())) };
        }
    });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn run_task<V: Vector>(result: Matrix, left: Matrix, weight: Matrix) {
    assert!(left.column_stride == 1 && weight.column_stride == 1 && result.column_stride == 1);
    let (depth, num_tiles) = (left.columns, left.rows.div_ceil(3 * V::TILE_ROWS / STRIP_ROWS));
    let tiles = Vec::from_iter((0..num_tiles).map(|tile| piece(left.rows, 1, tile, num_tiles)));
    // The tiles of a strip ask for the next one between them, at an even pace.
    let pace = V::LANES.div_ceil(num_tiles);
    for first in (0..weight.rows).step_by(STRIP_ROWS) {
        let outputs = first..weight.rows.min(first + STRIP_ROWS);
        let (strip, mut upcoming) = (weight.part(outputs.clone(), 0..depth), weight.at(outputs.end, 0));
        for rows in &tiles {
            let operands = [result.part(rows.clone(), outputs.clone()), left.part(rows.clone(), 0..depth), strip];
            // SAFETY: these are parts of the caller's matrices.
            unsafe {
                match rows.len() {
                    1 => dot_tile::<V, 1>(operands, upcoming, pace),
                    2 => dot_tile::<V, 2>(operands, upcoming, pace),
                    3 => dot_tile::<V, 3>(operands, upcoming, pace),
                    4 => dot_tile::<V, 4>(operands, upcoming, pace),
                    5 => dot_tile::<V, 5>(operands, upcoming, pace),
                    6 => dot_tile::<V, 6>(operands, upcoming, pace),
                    rows => unreachable!("a tile of {rows} rows"),
                }
            }
            upcoming = upcoming.wrapping_add(STRIP_ROWS * pace * (depth / V::LANES));
        }
    }
}

/// The dot products of the M rows of `left` with those of `strip`.
///
/// # Safety
/// As for [`multiply`], and all rows are contiguous.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn dot_tile<V: Vector, const M: usize>([result, left, strip]: [Matrix; 3], mut upcoming: *mut f32, pace: usize) {
    // A short strip repeats its last row.
    let weights = [0, 1, 2, 3].map(|row| strip.at(row.min(strip.rows - 1), 0));
    let (mut sums, whole) = ([[V::zero(); STRIP_ROWS]; M], left.columns / V::LANES * V::LANES);
    // SAFETY: every index is within the caller's matrices.
    unsafe {
        for vector in 0..whole / V::LANES {
            let mut inputs = [V::zero(); M];
            for row in 0..M {
                inputs[row] = V::read(left.start.add(row * left.row_stride + vector * V::LANES));
            }
            for output in 0..STRIP_ROWS {
                prefetch(upcoming.wrapping_add(output * pace));
                let weight = V::read(weights[output].add(vector * V::LANES));
                for row in 0..M {
                    sums[row][output] = inputs[row].mul_add(weight, sums[row][output]);
                }
            }
            upcoming = upcoming.wrapping_add(STRIP_ROWS * pace);
        }
        let mut totals = [[0.0; STRIP_ROWS]; M];
        for row in 0..M {
            totals[row] = V::sums(sums[row]);
        }
        for row in 0..M {
            for column in whole..left.columns {
                for output in 0..STRIP_ROWS {
                    totals[row][output] += *left.at(row, column) * *weights[output].add(column);
                }
            }
            if strip.rows == STRIP_ROWS {
                result.at(row, 0).cast::<[f32; STRIP_ROWS]>().write(totals[row]);
            } else {
                result.at(row, 0).copy_from_nonoverlapping(totals[row].as_ptr(), strip.rows);
            }
        }
    }
}
