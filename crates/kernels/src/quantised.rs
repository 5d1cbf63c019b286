//! Products with [quantised matrices](tidepool_torch::WeightFormat).
//!
//! A few rows are multiplied by the codes where they lie. For many, the matrix is dequantised a piece at a time and
//! given to the usual product, which on a GPU has the matrix units.
//!
//! Shapes: N rows, G groups, I inputs, O outputs, B bytes of a quantised row of I weights.

use std::ops::Range;

use tch::{Kind, Tensor};
use tidepool_torch::{WeightFormat, cpu_quantised_linear, linear, matmul};

use crate::cuda::{Launch, PACK, Program, USUAL_THREADS, WARP, num_runs, pack_for};
use crate::grouped::RowGroups;
use crate::kernel::{Kernel, Kernels};

/// `quantised_linear.cu` uses no matrix units, so beyond this many rows its arithmetic outweighs the bytes it saves.
const MOST_GPU_ROWS: i64 = 32;
/// The columns that one warp of `quantised_linear.cu` takes.
const COLUMNS_PER_WARP: i64 = 4;

/// About how many weights are dequantised at once. A CPU's piece should stay in its cache.
pub fn dequantised_weights(is_on_gpu: bool) -> i64 {
    if is_on_gpu { 32 << 20 } else { 2 << 20 }
}

impl Kernels {
    /// The values of some `columns` of the quantised `weights` [O, B], as `kind`. The columns are whole blocks.
    pub fn dequantise(self, weights: &Tensor, columns: Range<i64>, kind: Kind) -> Tensor {
        if !self.has(Kernel::QuantisedProducts) {
            return tidepool_torch::dequantise(weights, columns, kind);
        }
        let format = format_of(weights);
        let (num_rows, row_bytes) = weights.size2().expect("the weights have two axes");
        let width = columns.end - columns.start;
        let output = Tensor::empty([num_rows, width], (kind, weights.device()));
        let num_threads = num_rows * width / (2 * PACK);
        Launch::new(program("dequantise", kind, format), [num_runs(num_threads, USUAL_THREADS), 1], USUAL_THREADS)
            .tensor(format.kind(), weights)
            .tensor(kind, &output)
            .integers([num_rows, row_bytes, format.columns(weights), columns.start, width])
            .run();
        output
    }

    /// `input [N, I] x weights [O, B]ᵀ`.
    pub fn quantised_linear(self, input: &Tensor, weights: &Tensor) -> Tensor {
        if self.has(Kernel::QuantisedProducts) && input.size()[0] <= MOST_GPU_ROWS {
            return launch_linear(input, &weights.unsqueeze(0), None);
        }
        cpu_quantised_linear(input, weights).unwrap_or_else(|| {
            let depth = input.size()[1];
            let rows_at_once = piece_length(input, depth);
            by_columns(input, weights.size()[0], rows_at_once, |rows| {
                linear(input, &self.dequantise(&weights.slice(0, rows.start, rows.end, 1), 0..depth, input.kind()))
            })
        })
    }

    /// `left [N, O] x weights [O, B]`.
    pub fn quantised_matmul(self, left: &Tensor, weights: &Tensor) -> Tensor {
        let columns_at_once = piece_length(left, weights.size()[0]);
        by_columns(left, format_of(weights).columns(weights), columns_at_once, |columns| {
            matmul(left, &self.dequantise(weights, columns, left.kind()))
        })
    }

    /// Like [`grouped_linear`](Self::grouped_linear), for quantised `weights` [G, O, B].
    pub fn quantised_grouped_linear(self, input: &Tensor, weights: &Tensor, groups: &RowGroups) -> Tensor {
        if groups.is_decoding() && self.has(Kernel::QuantisedProducts) {
            return launch_linear(input, weights, Some(groups.ends()));
        }
        let width = weights.size()[1];
        self.by_groups(input, weights, groups, width, Self::quantised_linear, Self::grouped_linear)
    }

    /// Like [`grouped_matmul`](Self::grouped_matmul), for quantised `weights` [G, O, B].
    pub fn quantised_grouped_matmul(self, left: &Tensor, weights: &Tensor, groups: &RowGroups) -> Tensor {
        let width = format_of(weights).columns(weights);
        self.by_groups(left, weights, groups, width, Self::quantised_matmul, Self::grouped_matmul)
    }

    /// A grouped product with `width` columns, a few groups at a time.
    ///
    /// `of_one` multiplies by one quantised matrix, and `of_several` by a stack of matrices that are dequantised.
    fn by_groups(
        self,
        left: &Tensor,
        weights: &Tensor,
        groups: &RowGroups,
        width: i64,
        of_one: fn(Self, &Tensor, &Tensor) -> Tensor,
        of_several: fn(Self, &Tensor, &Tensor, &RowGroups) -> Tensor,
    ) -> Tensor {
        let (num_groups, outputs, _) = weights.size3().expect("each group has a matrix");
        let inputs = format_of(weights).columns(weights);
        // A GPU takes several groups at once, to save launches.
        let groups_at_once =
            if left.device().is_cuda() { (dequantised_weights(true) / (outputs * inputs)).max(1) } else { 1 };
        let result = Tensor::empty([left.size()[0], width], (left.kind(), left.device()));
        for own_groups in pieces(num_groups, groups_at_once) {
            let rows = groups.rows_of(&own_groups);
            if rows.is_empty() {
                continue;
            }
            let own_left = left.slice(0, rows.start, rows.end, 1);
            let own_weights = weights.slice(0, own_groups.start, own_groups.end, 1).flatten(0, 1);
            let product = if groups_at_once == 1 {
                of_one(self, &own_left, &own_weights)
            } else {
                let stack = self.dequantise(&own_weights, 0..inputs, left.kind()).view([-1, outputs, inputs]);
                of_several(self, &own_left, &stack, &groups.part(&own_groups))
            };
            result.slice(0, rows.start, rows.end, 1).copy_(&product);
        }
        result
    }
}

/// One of this file's kernels, for a model that computes in `kind`.
pub(crate) fn program(name: &str, kind: Kind, format: WeightFormat) -> Program {
    Program::new(name, kind, PACK).with("BITS", 8 * format.code_bytes(WeightFormat::BLOCK) / WeightFormat::BLOCK)
}

fn format_of(weights: &Tensor) -> WeightFormat {
    WeightFormat::of(weights).expect("the weights are quantised")
}

/// How many rows or columns of so many `weights` each are dequantised at once, on the device of `operand`.
fn piece_length(operand: &Tensor, weights: i64) -> i64 {
    let blocks = dequantised_weights(operand.device().is_cuda()) / weights / WeightFormat::BLOCK;
    blocks.max(1) * WeightFormat::BLOCK
}

fn pieces(count: i64, length: i64) -> impl Iterator<Item = Range<i64>> {
    (0..count).step_by(length as usize).map(move |start| start..count.min(start + length))
}

/// A product of `left` that has `width` columns, of which `product` gives `at_once` at a time.
fn by_columns(left: &Tensor, width: i64, at_once: i64, product: impl Fn(Range<i64>) -> Tensor) -> Tensor {
    if width <= at_once {
        return product(0..width);
    }
    let result = Tensor::empty([left.size()[0], width], (left.kind(), left.device()));
    for columns in pieces(width, at_once) {
        result.slice(1, columns.start, columns.end, 1).copy_(&product(columns));
    }
    result
}

/// `weights` are [G, O, B]. Without `ends` there is one group.
fn launch_linear(input: &Tensor, weights: &Tensor, ends: Option<&Tensor>) -> Tensor {
    let format = format_of(weights);
    let (num_groups, width, row_bytes) = weights.size3().expect("each group has a matrix");
    let (num_rows, depth) = input.size2().expect("the input has two axes");
    assert!(depth == format.columns(weights) && ends.map_or(1, Tensor::numel) == num_groups as usize);
    let input = &input.contiguous();
    assert!(pack_for(depth, [input, weights]) == PACK, "rows of whole blocks are aligned");

    let kind = input.kind();
    let output = Tensor::empty([num_rows, width], (kind, input.device()));
    let grid = [num_runs(width, COLUMNS_PER_WARP * USUAL_THREADS / WARP), num_groups];
    Launch::new(program("quantised_linear", kind, format), grid, USUAL_THREADS)
        .tensor(kind, input)
        .tensor(format.kind(), weights)
        .tensor(kind, &output)
        .tensor(Kind::Int, ends)
        .integers([num_rows, width, depth, row_bytes])
        .run();
    output
}
