//! The CPU's kernels for quantised matrices.
//!
//! A product decodes a vector of weights in a register, and uses it for several rows of the input before it takes the
//! next. Lanes run along the depth, so that no lane is idle however few the rows are.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::WeightFormat;
use crate::host::{Elements, num_threads, parallel_for, share_tasks};
use crate::matrix::{Matrix, piece};
use crate::simd::{CpuKernels, Vector, vectorised};

const BLOCK: usize = WeightFormat::BLOCK as usize;
const HALF_BLOCK: usize = BLOCK / 2;
/// With more rows than this, it is faster to dequantise the weights once and multiply as usual.
const MOST_INPUT_ROWS: i64 = 64;
/// The rows of the input that share each decoded vector.
const TILE_INPUTS: usize = 8;
/// The rows of the weights that share each vector of the input, where there are registers for their sums.
const TILE_WEIGHTS: usize = 2;
const TASKS_PER_THREAD: usize = 8;
/// The fewest weights that are worth waking a thread for.
const WEIGHTS_PER_THREAD: usize = 1 << 15;

/// The rows of a quantised matrix.
#[derive(Clone, Copy)]
struct Packed<'a> {
    bytes: &'a [u8],
    row_bytes: usize,
    columns: usize,
}

/// How one format's rows are read.
trait Decode {
    /// The scale of the weights of `block`, in a `row` of so many `columns`.
    ///
    /// # Safety
    /// The row can be read, and has that block.
    unsafe fn scale(row: *const u8, columns: usize, block: usize) -> f32;

    /// The unscaled weights that start `at` a place within one `half` of `block`.
    ///
    /// # Safety
    /// The row can be read, and that half has a whole vector from that place on.
    unsafe fn weights<V: Vector>(row: *const u8, block: usize, half: usize, at: usize) -> V;
}

struct Nf4;

impl Decode for Nf4 {
    #[inline(always)]
    unsafe fn scale(row: *const u8, columns: usize, block: usize) -> f32 {
        // SAFETY: the caller's promise.
        unsafe { row.add(columns / 2).cast::<f32>().add(block).read_unaligned() }
    }

    #[inline(always)]
    unsafe fn weights<V: Vector>(row: *const u8, block: usize, half: usize, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::look_up_nibbles(&super::NF4_VALUES, row.add(block * HALF_BLOCK + at), half == 1) }
    }
}

struct Int8;

impl Decode for Int8 {
    #[inline(always)]
    unsafe fn scale(row: *const u8, columns: usize, _block: usize) -> f32 {
        // SAFETY: the caller's promise.
        unsafe { row.add(columns).cast::<f32>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn weights<V: Vector>(row: *const u8, block: usize, half: usize, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::read_i8(row.add(block * BLOCK + half * HALF_BLOCK + at).cast()) }
    }
}

impl<'a> Packed<'a> {
    /// # Safety
    /// `bytes` are those of `weights`, which nothing changes while the result is in use.
    unsafe fn new(format: WeightFormat, weights: &Tensor, bytes: &'a Elements<u8>) -> Self {
        let columns = format.columns(weights);
        let row_bytes = weights.size()[1];
        assert_eq!(row_bytes, format.row_bytes(columns), "these are not the rows of a quantised matrix");
        // SAFETY: the caller's promise.
        Self { bytes: unsafe { bytes.all() }, row_bytes: row_bytes as usize, columns: columns as usize }
    }

    #[inline(always)]
    fn row(self, index: usize) -> *const u8 {
        self.bytes[index * self.row_bytes..][..self.row_bytes].as_ptr()
    }
}

/// `input [N, C] x weights [R, B]ᵀ`, which reads the weights where they lie. None off a CPU, and for many rows.
pub fn cpu_quantised_linear(input: &Tensor, weights: &Tensor) -> Option<Tensor> {
    let format = WeightFormat::of(weights)?;
    let suits = input.device() == Device::Cpu && (1..=MOST_INPUT_ROWS).contains(&input.size()[0]);
    let kernels = CpuKernels::chosen().filter(|_| suits)?;

    let wide_input = input.to_kind(Kind::Float).contiguous();
    let output = Tensor::empty([input.size()[0], weights.size()[0]], (Kind::Float, Device::Cpu));
    let [left, result] = [&wide_input, &output].map(Matrix::of);
    let bytes = Elements::of(weights);
    // SAFETY: the weights are borrowed, and only read.
    let packed = unsafe { Packed::new(format, weights, &bytes) };
    assert_eq!(left.columns, packed.columns, "the input is not as wide as the weights");

    let num_tasks = (TASKS_PER_THREAD * num_threads()).min(result.columns.div_ceil(TILE_WEIGHTS));
    share_tasks(num_tasks, |tasks| {
        for rows in tasks.map(|task| piece(result.columns, TILE_WEIGHTS, task, num_tasks)) {
            // SAFETY: the shapes agree, and no other task has these columns of the result.
            unsafe {
                match format {
                    WeightFormat::Nf4 => vectorised!(kernels, multiply::<Nf4>(result, left, packed, rows)),
                    WeightFormat::Int8 => vectorised!(kernels, multiply::<Int8>(result, left, packed, rows)),
                }
            }
        }
    });
    Some(output.to_kind(input.kind()))
}

/// Fills the columns of `result` that some `rows` of the weights give.
///
/// # Safety
/// `left` can be read and is as wide as the weights, and those columns of `result` can be written.
#[inline(always)]
unsafe fn multiply<V: Vector, D: Decode>(result: Matrix, left: Matrix, packed: Packed<'_>, rows: Range<usize>) {
    for first in (0..left.rows).step_by(TILE_INPUTS) {
        let inputs = first..left.rows.min(first + TILE_INPUTS);
        let result = result.part(inputs.clone(), 0..result.columns);
        let left = left.part(inputs, 0..left.columns);
        // SAFETY: the caller's promise.
        unsafe {
            match left.rows {
                1 => multiply_tiles::<V, D, 1>(result, left, packed, rows.clone()),
                2 => multiply_tiles::<V, D, 2>(result, left, packed, rows.clone()),
                3 | 4 => multiply_tiles::<V, D, 4>(result, left, packed, rows.clone()),
                _ => multiply_tiles::<V, D, TILE_INPUTS>(result, left, packed, rows.clone()),
            }
        }
    }
}

/// # Safety
/// As for [`multiply`], and `left` has from 1 to N rows.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds let the compiler keep the sums in registers")]
unsafe fn multiply_tiles<V: Vector, D: Decode, const N: usize>(
    result: Matrix,
    left: Matrix,
    packed: Packed<'_>,
    rows: Range<usize>,
) {
    let height = if N * TILE_WEIGHTS < V::REGISTERS { TILE_WEIGHTS } else { 1 };
    // A short tile repeats its last row, which is cheaper than a loop for each height.
    let inputs: [*mut f32; N] = std::array::from_fn(|input| left.at(input.min(left.rows - 1), 0));
    for top in rows.clone().step_by(height) {
        let weight_rows: [_; TILE_WEIGHTS] = std::array::from_fn(|row| packed.row((top + row).min(rows.end - 1)));
        let mut sums = [[V::zero(); N]; TILE_WEIGHTS];
        for block in 0..packed.columns / BLOCK {
            for step in 0..BLOCK / V::LANES {
                let half = step % 2;
                let at = step / 2 * V::LANES;
                let mut weights = [V::zero(); TILE_WEIGHTS];
                // SAFETY: the caller's promise, and the place is within a block of each row.
                unsafe {
                    for row in 0..height {
                        let scale = V::splat(D::scale(weight_rows[row], packed.columns, block));
                        weights[row] = D::weights::<V>(weight_rows[row], block, half, at) * scale;
                    }
                    for input in 0..N {
                        let values = V::read(inputs[input].add(block * BLOCK + half * HALF_BLOCK + at));
                        for row in 0..height {
                            sums[row][input] = weights[row].mul_add(values, sums[row][input]);
                        }
                    }
                }
            }
        }
        for row in 0..height {
            for first in (0..N).step_by(4) {
                let totals = V::sums(std::array::from_fn(|index| sums[row][(first + index).min(N - 1)]));
                for input in (first..left.rows.min(first + 4)).filter(|_| top + row < rows.end) {
                    // SAFETY: the caller's promise.
                    unsafe { *result.at(input, top + row) = totals[input - first] };
                }
            }
        }
    }
}

/// The f32 values of some `columns` of `weights`, which are whole blocks. None if our kernels are not to be used.
pub(super) fn dequantise(format: WeightFormat, weights: &Tensor, columns: Range<i64>) -> Option<Tensor> {
    let kernels = CpuKernels::chosen()?;
    let output = Tensor::empty([weights.size()[0], columns.end - columns.start], (Kind::Float, Device::Cpu));
    let result = Matrix::of(&output);
    let bytes = Elements::of(weights);
    // SAFETY: the weights are borrowed, and only read.
    let packed = unsafe { Packed::new(format, weights, &bytes) };
    let first_block = columns.start as usize / BLOCK;
    parallel_for(result.rows, WEIGHTS_PER_THREAD.div_ceil(result.columns), |rows| {
        // SAFETY: the caller has checked the columns, and no other thread has these rows of the result.
        unsafe {
            match format {
                WeightFormat::Nf4 => vectorised!(kernels, widen::<Nf4>(result, packed, first_block, rows)),
                WeightFormat::Int8 => vectorised!(kernels, widen::<Int8>(result, packed, first_block, rows)),
            }
        }
    });
    Some(output)
}

/// # Safety
/// `rows` of `result` can be written, and the weights have as many columns from `first_block` on.
#[inline(always)]
unsafe fn widen<V: Vector, D: Decode>(result: Matrix, packed: Packed<'_>, first_block: usize, rows: Range<usize>) {
    for index in rows {
        let row = packed.row(index);
        for own_block in 0..result.columns / BLOCK {
            let block = first_block + own_block;
            // SAFETY: the caller's promise.
            unsafe {
                let scale = V::splat(D::scale(row, packed.columns, block));
                for half in 0..2 {
                    for at in (0..HALF_BLOCK).step_by(V::LANES) {
                        let target = result.at(index, own_block * BLOCK + half * HALF_BLOCK + at);
                        (D::weights::<V>(row, block, half, at) * scale).write(target);
                    }
                }
            }
        }
    }
}
