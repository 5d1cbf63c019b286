//! The loop of a kernel that works row by row.

use tch::Tensor;

use crate::host::parallel_for;
use crate::matrix::Matrix;

/// Fewer elements than this are not worth waking another thread for.
const GRAIN_ELEMENTS: usize = 1 << 13;

/// `tensor` as [its first axis, the rest] with contiguous rows, which takes a copy only if they are not.
pub(crate) fn with_contiguous_rows(tensor: &Tensor) -> Tensor {
    let rows = tensor.reshape([tensor.size()[0], -1]);
    if rows.stride()[1] == 1 { rows } else { rows.contiguous() }
}

/// Calls `body` with each row of the contiguous `output` and the same row of every input, on libtorch's threads.
pub(crate) fn for_each_row<const N: usize>(
    output: &mut Tensor,
    inputs: [&Tensor; N],
    body: impl Fn(&mut [f32], [&[f32]; N]) + Sync,
) {
    assert!(output.is_contiguous());
    let output = with_contiguous_rows(output);
    let inputs = inputs.map(with_contiguous_rows);
    let target = Matrix::of(&output);
    let sources = inputs.each_ref().map(Matrix::of);
    assert!(sources.iter().all(|source| source.rows == target.rows && !source.overlaps(target)));
    let widest = sources.iter().map(|source| source.columns).fold(target.columns, usize::max);
    parallel_for(target.rows, GRAIN_ELEMENTS.div_ceil(widest), |rows| {
        for row in rows {
            // SAFETY: the tensors outlive the loop, the output is apart from the inputs, and each row has one thread.
            unsafe { body(target.row_mut(row), sources.map(|source| source.row(row))) };
        }
    });
}
