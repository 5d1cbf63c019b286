//! Products in which each group of neighbouring rows has a matrix of its own, as the experts of a mixture do.
//!
//! Shapes: R rows, G groups, D depth, C columns.

use std::ops::Range;

use tch::Tensor;

use super::{Mode, kernels_for, multiply_matrices};
use crate::matrix::Matrix;

/// `left [R, D] x right [G, D, C]`, where the rows `groups[g]` take matrix `g`. Every row must be in a group.
pub fn grouped_matmul(left: &Tensor, right: &Tensor, groups: &[Range<usize>]) -> Tensor {
    let (num_groups, _, num_columns) = right.size3().expect("each group has a matrix");
    assert_eq!(num_groups as usize, groups.len());
    let result = Tensor::empty([left.size()[0], num_columns], (left.kind(), left.device()));
    let filled_groups = groups.iter().enumerate().filter(|(_, rows)| !rows.is_empty());

    let first_right = right.get(0);
    let Some(kernels) = kernels_for([left, &first_right]) else {
        for (group, rows) in filled_groups {
            let own_rows = |all: &Tensor| all.narrow(0, rows.start as i64, rows.len() as i64);
            let _ = own_rows(left).mm_out(&own_rows(&result), &right.get(group as i64));
        }
        return result;
    };
    // A view from libtorch would take longer than the product of a decoded row with an adapter.
    let [all_results, all_left, first_right] = [&result, left, &first_right].map(Matrix::of);
    let group_stride = right.stride()[0] as usize;
    for (group, rows) in filled_groups {
        let own_rows = |all: Matrix| all.part(rows.clone(), 0..all.columns);
        let own_right = Matrix { start: first_right.start.wrapping_add(group * group_stride), ..first_right };
        // SAFETY: the tensors outlive the call, and `right` has a matrix for this group.
        unsafe { multiply_matrices(kernels, [own_rows(all_results), own_rows(all_left), own_right], Mode::Replace) };
    }
    result
}
