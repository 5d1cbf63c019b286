//! Products in which each group of neighbouring rows has a matrix of its own, as the experts of a mixture do.
//!
//! The fast paths read the groups' bounds on the GPU. The twins loop over the groups, so they wait for those bounds.
//!
//! Shapes: R rows, G groups, I inputs, O outputs.

use std::cell::OnceCell;
use std::ops::Range;

use tch::{Kind, Tensor};
use tidepool_torch::to_vec;

use crate::cuda::{Launch, PACK, Program, USUAL_THREADS, WARP, num_runs, pack_for};
use crate::kernel::{Kernel, Kernels};

/// The columns that one warp of `grouped_linear.cu` takes.
const COLUMNS_PER_WARP: i64 = 4;
/// The packs of columns that one warp of `grouped_matmul.cu` takes.
const PACKS_PER_WARP: i64 = 4;

/// How rows are divided into groups. A group may be empty.
#[derive(Debug)]
pub struct RowGroups {
    /// \[G\] i32: the row at which each group ends.
    ends: Tensor,
    is_decoding: bool,
    on_host: OnceCell<Vec<Range<usize>>>,
}

impl RowGroups {
    /// Groups with these `ends` \[G\] in i32. If the rows are those of a decode step, no fast path makes the host wait.
    pub fn new(ends: Tensor, is_decoding: bool) -> Self {
        Self { ends, is_decoding, on_host: OnceCell::new() }
    }

    /// \[R\] The group of each of `rows`.
    pub fn group_of_each(&self, rows: &Tensor) -> Tensor {
        Tensor::arange(rows.size()[0], (Kind::Int, rows.device())).bucketize(&self.ends, false, true)
    }

    pub(crate) fn is_decoding(&self) -> bool {
        self.is_decoding
    }

    pub(crate) fn ends(&self) -> &Tensor {
        &self.ends
    }

    /// The rows of some neighbouring `groups`. The first call waits for a GPU.
    pub(crate) fn rows_of(&self, groups: &Range<i64>) -> Range<i64> {
        let ranges = self.ranges();
        ranges[groups.start as usize].start as i64..ranges[groups.end as usize - 1].end as i64
    }

    /// Some neighbouring `groups` alone, with their rows counted from the first of them.
    pub(crate) fn part(&self, groups: &Range<i64>) -> Self {
        let first_row = self.rows_of(groups).start as usize;
        let own = &self.ranges()[groups.start as usize..groups.end as usize];
        Self {
            ends: self.ends.slice(0, groups.start, groups.end, 1) - first_row as i64,
            is_decoding: self.is_decoding,
            on_host: Vec::from_iter(own.iter().map(|rows| rows.start - first_row..rows.end - first_row)).into(),
        }
    }

    fn ranges(&self) -> &[Range<usize>] {
        self.on_host.get_or_init(|| {
            let ends = to_vec::<i32>(&self.ends);
            let starts = [0].iter().chain(&ends);
            starts.zip(&ends).map(|(&start, &end)| start as usize..end as usize).collect()
        })
    }
}

impl Kernels {
    /// `input [R, I] x weights [G, O, I]ᵀ`. Both are contiguous.
    pub fn grouped_linear(self, input: &Tensor, weights: &Tensor, groups: &RowGroups) -> Tensor {
        let transposed = weights.transpose(1, 2);
        if self.libtorch_groups([input, weights]) {
            input.internal_grouped_mm(&transposed, Some(&groups.ends), None, None)
        } else if groups.is_decoding && self.has(Kernel::GroupedLinear) {
            launch_linear(input, weights, groups)
        } else {
            tidepool_torch::grouped_matmul(input, &transposed, groups.ranges())
        }
    }

    /// `left [R, O] x weights [G, O, I]`. Both are contiguous.
    pub fn grouped_matmul(self, left: &Tensor, weights: &Tensor, groups: &RowGroups) -> Tensor {
        if self.libtorch_groups([left, weights]) {
            left.internal_grouped_mm(weights, Some(&groups.ends), None, None)
        } else if groups.is_decoding && self.has(Kernel::GroupedLinear) {
            launch_matmul(left, weights, groups)
        } else {
            tidepool_torch::grouped_matmul(left, weights, groups.ranges())
        }
    }

    /// Adds each group's `d_output [R, O]ᵀ x input [R, I]` to its matrix of the f32 `total` [G, O, I].
    ///
    /// With [`Kernel::GroupedProducts`], it first holds all those products in the type of the operands.
    pub fn add_grouped_products(self, total: &mut Tensor, d_output: &Tensor, input: &Tensor, groups: &RowGroups) {
        if self.libtorch_groups([d_output, input]) {
            *total += d_output.tr().internal_grouped_mm(input, Some(&groups.ends), None, None);
            return;
        }
        for (group, rows) in groups.ranges().iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let own_rows = |all: &Tensor| all.narrow(0, rows.start as i64, rows.len() as i64);
            self.add_product(&mut total.get(group as i64), &own_rows(d_output).tr(), &own_rows(input));
        }
    }

    /// Whether libtorch's grouped product takes these contiguous `operands`. It needs bf16, in rows aligned to 16 bytes.
    fn libtorch_groups(self, operands: [&Tensor; 2]) -> bool {
        let suits = |operand: &Tensor| {
            let has_whole_packs = operand.size()[1..].iter().all(|size| size % PACK == 0);
            operand.kind() == Kind::BFloat16 && has_whole_packs && pack_for(PACK, [operand]) == PACK
        };
        self.has(Kernel::GroupedProducts) && operands.into_iter().all(suits)
    }
}

fn launch_linear(input: &Tensor, weights: &Tensor, groups: &RowGroups) -> Tensor {
    let (_, width, depth) = weights.size3().expect("each group has a matrix");
    let program = Program::new("grouped_linear", input.kind(), pack_for(depth, [input, weights]));
    GroupedLaunch { program, width, depth, columns_per_warp: COLUMNS_PER_WARP }.run(input, weights, groups)
}

fn launch_matmul(input: &Tensor, weights: &Tensor, groups: &RowGroups) -> Tensor {
    let (_, depth, width) = weights.size3().expect("each group has a matrix");
    let pack = pack_for(width, [weights]);
    let program = Program::new("grouped_matmul", input.kind(), pack);
    GroupedLaunch { program, width, depth, columns_per_warp: PACKS_PER_WARP * pack }.run(input, weights, groups)
}

/// A launch of either kernel. They take the same arguments, and differ in how a matrix lies.
struct GroupedLaunch {
    program: Program,
    /// The columns of the output.
    width: i64,
    /// The columns of the input.
    depth: i64,
    columns_per_warp: i64,
}

impl GroupedLaunch {
    fn run(self, input: &Tensor, weights: &Tensor, groups: &RowGroups) -> Tensor {
        let Self { program, width, depth, columns_per_warp } = self;
        let num_groups = weights.size()[0];
        let (num_rows, input_width) = input.size2().expect("the input has two axes");
        assert!(input_width == depth && groups.ends.size() == [num_groups]);
        let kind = input.kind();
        let output = Tensor::empty([num_rows, width], (kind, input.device()));
        let columns_per_block = columns_per_warp * USUAL_THREADS / WARP;
        Launch::new(program, [num_runs(width, columns_per_block), num_groups], USUAL_THREADS)
            .tensor(kind, input)
            .tensor(kind, weights)
            .tensor(Kind::Int, &groups.ends)
            .tensor(kind, &output)
            .integers([width, depth])
            .run();
        output
    }
}
