//! A short causal convolution of each channel, in which every token sees its own predecessors.
//!
//! Shapes: N tokens, E earlier rows, X channels, W the convolution's width.

use tch::{Device, Kind, Tensor};
use tidepool_torch::indices;

/// The rows that come before each token, among some earlier rows and then the tokens themselves.
#[derive(Debug)]
pub struct Predecessors {
    /// [W - 1, N] The nearest first.
    rows: Tensor,
}

impl Predecessors {
    pub(super) fn new(rows: Vec<usize>, width: i64, device: Device) -> Self {
        Self { rows: indices(rows, device).view([width - 1, -1]) }
    }

    /// The f32 convolution [N, X] of `input` [N, X] with `taps` [X, W], after the rows `earlier` [E, X].
    pub fn convolve(&self, earlier: &Tensor, input: &Tensor, taps: &Tensor) -> Tensor {
        let taps = newest_first(taps);
        let sources = Tensor::cat(&[earlier, input], 0);
        let mut output = input * &taps[0];
        for (rows, tap) in self.rows.unbind(0).iter().zip(&taps[1..]) {
            let _ = output.addcmul_(&sources.index_select(0, rows), tap);
        }
        output
    }

    /// The f32 gradients of `input` and of `taps`, given that of what [`convolve`](Self::convolve) gave.
    pub fn backward(&self, earlier: &Tensor, input: &Tensor, taps: &Tensor, d_output: &Tensor) -> (Tensor, Tensor) {
        let taps = newest_first(taps);
        let sources = Tensor::cat(&[earlier, input], 0);
        let d_tap = |seen: &Tensor| (seen * d_output).sum_dim_intlist(0, false, Kind::Float);

        let mut d_sources = Tensor::zeros(sources.size(), (Kind::Float, input.device()));
        let mut d_input = d_sources.narrow(0, earlier.size()[0], input.size()[0]);
        let _ = d_input.addcmul_(d_output, &taps[0]);
        let mut d_taps = vec![d_tap(input)];
        for (rows, tap) in self.rows.unbind(0).iter().zip(&taps[1..]) {
            let _ = d_sources.index_add_(0, rows, &(d_output * tap));
            d_taps.insert(0, d_tap(&sources.index_select(0, rows)));
        }
        (d_input, Tensor::stack(&d_taps, 1))
    }
}

/// Each of `taps` [X, W] in f32, starting with the one that multiplies the token itself.
fn newest_first(taps: &Tensor) -> Vec<Tensor> {
    taps.tr().to_kind(Kind::Float).contiguous().unbind(0).into_iter().rev().collect()
}

/// Adds any `bias` \[X\] to the f32 output of a convolution, and applies SiLU. It works in place.
pub fn activate_convolution(mut convolved: Tensor, bias: Option<&Tensor>) -> Tensor {
    if let Some(bias) = bias {
        convolved += bias;
    }
    convolved.silu_()
}
