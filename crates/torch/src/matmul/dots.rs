//! One to four rows times a transposed weight, as in decoding the last completions of a round.
//!
//! So few rows would leave most lanes of [`thin`](super::thin)'s vectors empty. Here the depth lies along the lanes, and
//! each output is a dot product, so the weight is read as fast as memory gives it.

use std::ops::Range;
use std::slice;

use super::operands::{Arithmetic, Operands, with_arithmetic};
use crate::host::{CACHE_LINE, num_threads, share_tasks};
use crate::matrix::{Matrix, piece};
use crate::simd::{CpuKernels, Vector, prefetch, vectorised};

/// The rows of the weight whose sums are in flight together.
const OUTPUTS: usize = 4;
const MOST_ROWS: usize = 4;
const TASKS_PER_THREAD: usize = 8;

/// The most rows whose sums and factors fit in the registers of `kernels`.
pub(super) fn most_rows(kernels: CpuKernels) -> usize {
    fn most_rows<V: Vector>() -> usize {
        ((V::REGISTERS - 1) / (OUTPUTS + 1)).min(MOST_ROWS)
    }
    vectorised!(kernels, most_rows())
}

/// # Safety
/// The operands can be read and `result` written, their shapes agree, and nothing else uses `result`.
pub(super) unsafe fn multiply(arithmetic: Arithmetic, result: Matrix, left: Matrix, right: Matrix) {
    let weight = right.transposed();
    let num_tasks = (TASKS_PER_THREAD * num_threads()).min(weight.rows.div_ceil(OUTPUTS));
    share_tasks(num_tasks, |tasks| {
        for task in tasks {
            let outputs = piece(weight.rows, OUTPUTS, task, num_tasks);
            // SAFETY: the caller's promise, and no other task has these outputs.
            unsafe { with_arithmetic!(arithmetic, run_task([result, left, weight], outputs)) };
        }
    });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn run_task<V: Vector, O: Operands<V>>(operands: [Matrix; 3], outputs: Range<usize>) {
    // SAFETY: the caller's promise.
    unsafe {
        match operands[1].rows {
            1 => run_rows::<V, O, 1>(operands, outputs),
            2 => run_rows::<V, O, 2>(operands, outputs),
            3 => run_rows::<V, O, 3>(operands, outputs),
            MOST_ROWS => run_rows::<V, O, MOST_ROWS>(operands, outputs),
            rows => unreachable!("{rows} rows are too many for dot products"),
        }
    }
}

/// # Safety
/// As for [`multiply`], and `left` has R rows.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn run_rows<V: Vector, O: Operands<V>, const R: usize>(
    [result, left, weight]: [Matrix; 3],
    outputs: Range<usize>,
) {
    let depth = left.columns;
    let whole_depth = depth / V::LANES * V::LANES;
    for first in outputs.clone().step_by(OUTPUTS) {
        let num_outputs = OUTPUTS.min(outputs.end - first);
        // A short block repeats its last row, which is cheaper than a loop for each height.
        let mut weight_rows = [weight.start; OUTPUTS];
        for output in 0..OUTPUTS {
            weight_rows[output] = weight.at(first + output.min(num_outputs - 1), 0);
        }
        let mut upcoming = weight.at(first + 2 * OUTPUTS, 0);
        let mut sums = [[V::zero(); OUTPUTS]; R];
        for at in (0..whole_depth).step_by(V::LANES) {
            for _ in 0..(OUTPUTS * V::LANES).div_ceil(CACHE_LINE) {
                prefetch(upcoming);
                upcoming = upcoming.wrapping_add(CACHE_LINE);
            }
            // SAFETY: the caller's promise, and these lanes are within the depth.
            unsafe { add_products::<V, O, R>(&mut sums, left, &weight_rows, at, V::LANES) };
        }
        if whole_depth < depth {
            // SAFETY: the caller's promise, and these lanes end with the depth.
            unsafe { add_products::<V, O, R>(&mut sums, left, &weight_rows, whole_depth, depth - whole_depth) };
        }
        let mut totals = [[0.0; OUTPUTS]; R];
        for row in 0..R {
            totals[row] = V::sums(sums[row]);
        }
        let totals = Matrix::within(totals.as_flattened_mut(), R, OUTPUTS).part(0..R, 0..num_outputs);
        // SAFETY: the caller's promise.
        unsafe { O::store(result, first, totals.transposed()) };
    }
}

/// Adds the products of `len` elements of depth, from `at` on. They are at most a vector.
///
/// # Safety
/// Those elements can be read in each row of `left`, and in each of `weight_rows`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn add_products<V: Vector, O: Operands<V>, const R: usize>(
    sums: &mut [[V; OUTPUTS]; R],
    left: Matrix,
    weight_rows: &[*mut f32; OUTPUTS],
    at: usize,
    len: usize,
) {
    let mut factors = [V::zero(); R];
    for row in 0..R {
        // SAFETY: the caller's promise.
        factors[row] = V::load(unsafe { slice::from_raw_parts(left.at(row, 0).add(at), len) });
    }
    for output in 0..OUTPUTS {
        // SAFETY: the caller's promise.
        let weights = V::load(unsafe { slice::from_raw_parts(weight_rows[output].add(at), len) });
        for row in 0..R {
            sums[row][output] = O::mul_add(weights, factors[row], sums[row][output]);
        }
    }
}
