//! What the output head does with one slice of its logits, going forward and backward.
//!
//! Shapes: R rows, S the slice's columns, T targets (a row may have several).

use tch::{Device, Kind, Tensor};
use tidepool_torch::{NO_LOGIT, indices, softmax_slopes, softmax_sums};

use crate::cuda::{Launch, Program, pack_for, threads_for};
use crate::kernel::{Kernel, Kernels};

/// The tokens whose log-probabilities are wanted.
#[derive(Debug)]
pub struct RowTargets {
    /// \[T\] The row that predicts each target.
    pub rows: Tensor,
    /// \[T\] Each target's token id.
    tokens: Tensor,
    /// \[T\] The targets, sorted by row and then by token.
    by_row: Tensor,
    /// \[R + 1\] Where each row's targets start in `by_row`.
    row_starts: Tensor,
}

/// The logits of some neighbouring tokens, before temperature.
#[derive(Debug)]
pub struct LogitSlice {
    /// [R, S] The logits, in f32.
    pub logits: Tensor,
    /// The token of the first column.
    pub first_token: i64,
    /// How many columns are tokens. The rest only align the product, and have no probability.
    pub width: i64,
    /// What the logits are to be divided by.
    pub temperature: f64,
}

/// The gradient at a token of probability `p` is `p (constant + slope ln p)`, before that of the targets is added.
#[derive(Debug, Clone, Copy)]
pub struct SoftmaxTerms<'a> {
    /// [R, 1] A logit after temperature, less this, is `ln p`.
    pub log_totals: &'a Tensor,
    /// [R, 1] Each row's `constant`.
    pub constants: &'a Tensor,
    /// [R, 1] Each row's `slope`, or None if all are zero.
    pub slopes: Option<&'a Tensor>,
}

impl RowTargets {
    /// From each target's row and token.
    pub fn new(targets: &[(usize, u32)], num_rows: usize, device: Device) -> Self {
        let mut by_row = Vec::from_iter(0..targets.len());
        by_row.sort_by_key(|&target| targets[target]);
        let row_starts = (0..=num_rows).map(|row| by_row.partition_point(|&target| targets[target].0 < row));
        Self {
            rows: indices(targets.iter().map(|&(row, _)| row), device),
            tokens: indices(targets.iter().map(|&(_, token)| token), device),
            row_starts: indices(row_starts, device),
            by_row: indices(by_row, device),
        }
    }

    fn add_to<'a>(&'a self, launch: Launch<'a>, num_rows: i64) -> Launch<'a> {
        assert_eq!(self.row_starts.size(), [num_rows + 1]);
        launch.tensor(Kind::Int64, &self.row_starts).tensor(Kind::Int64, &self.by_row).tensor(Kind::Int64, &self.tokens)
    }
}

impl Kernels {
    /// The first `count` of the slice's [`softmax_sums`] after temperature, as f64 [count, R].
    ///
    /// The logit of each target that is in the slice goes to `chosen` \[T\]. Unless
    /// [`HeadStatistics`](Kernel::HeadStatistics) is in the set, the slice's logits are overwritten.
    pub fn head_statistics(self, slice: LogitSlice, targets: &RowTargets, count: usize, chosen: &mut Tensor) -> Tensor {
        if !self.has(Kernel::HeadStatistics) {
            let (places, is_here) = slice.locate(targets);
            let logits = slice.tempered();
            *chosen = logits.take(&places).where_self(&is_here, chosen);
            return Tensor::stack(&softmax_sums(logits, count), 0);
        }
        let num_rows = slice.logits.size()[0];
        assert_eq!(chosen.size(), targets.tokens.size());
        let sums = Tensor::empty([4, num_rows], (Kind::Double, slice.logits.device()));
        let launch = targets.add_to(slice.start_launch("head_statistics", Kind::Float), num_rows);
        slice.finish_launch(launch.tensor(Kind::Double, &sums).tensor(Kind::Float, &*chosen));
        sums.narrow(0, 0, count as i64)
    }

    /// The gradient of the slice's logits [R, S] in `kind`, where `d_chosen` \[T\] is added at each target.
    ///
    /// The slice's logits may be overwritten.
    pub fn logit_gradient(
        self,
        slice: LogitSlice,
        terms: SoftmaxTerms<'_>,
        targets: &RowTargets,
        d_chosen: &Tensor,
        kind: Kind,
    ) -> Tensor {
        if !self.has(Kernel::LogitGradient) {
            let (places, is_here) = slice.locate(targets);
            let mut d_logits = slice.tempered();
            softmax_slopes(&mut d_logits, terms.log_totals, terms.constants, terms.slopes);
            let _ = d_logits.view(-1).index_add_(0, &places, &(d_chosen * is_here));
            return d_logits.to_kind(kind);
        }
        let num_rows = slice.logits.size()[0];
        let by_row = [terms.log_totals, terms.constants].into_iter().chain(terms.slopes);
        assert!(by_row.map(Tensor::size).all(|size| size == [num_rows, 1]) && d_chosen.size() == targets.tokens.size());
        let d_logits = Tensor::empty(slice.logits.size(), (kind, slice.logits.device()));
        let launch = slice
            .start_launch("logit_gradient", kind)
            .tensor(Kind::Float, terms.log_totals)
            .tensor(Kind::Float, terms.constants)
            .tensor(Kind::Float, terms.slopes);
        slice.finish_launch(targets.add_to(launch, num_rows).tensor(Kind::Float, d_chosen).tensor(kind, &d_logits));
        d_logits
    }
}

impl LogitSlice {
    /// Both kernels take a block for each row, and the logits first.
    fn start_launch(&self, name: &str, kind: Kind) -> Launch<'_> {
        let (num_rows, stride) = self.logits.size2().expect("logits have two axes");
        assert!((1..=stride).contains(&self.width));
        let pack = pack_for(stride, [&self.logits]);
        Launch::new(Program::new(name, kind, pack), [num_rows, 1], threads_for(stride / pack))
            .tensor(Kind::Float, &self.logits)
    }

    fn finish_launch(&self, launch: Launch<'_>) {
        launch.integers([self.logits.size()[1], self.width, self.first_token]).real(self.temperature).run();
    }

    /// Each target's place in the flattened logits, and whether it is in the slice at all.
    fn locate(&self, targets: &RowTargets) -> (Tensor, Tensor) {
        let columns = &targets.tokens - self.first_token;
        let clamped = columns.clamp(0, self.width - 1);
        let is_here = clamped.eq_tensor(&columns);
        (&targets.rows * self.logits.size()[1] + clamped, is_here)
    }

    /// The logits after temperature, with no probability left in the padding.
    fn tempered(self) -> Tensor {
        let Self { mut logits, width, temperature, .. } = self;
        if temperature != 1.0 {
            logits /= temperature;
        }
        let padding = logits.size()[1] - width;
        if padding > 0 {
            let _ = logits.narrow(1, width, padding).fill_(f64::from(NO_LOGIT));
        }
        logits
    }
}
