//! RMS normalisation of the residual stream.
//!
//! Shapes: N tokens, H hidden size.

use tch::{Kind, Tensor};

use crate::cuda::{Launch, Program, USUAL_THREADS, WARP, num_runs, pack_for, threads_for};
use crate::kernel::{Kernel, Kernels};

impl Kernels {
    /// Normalises the f32 `stream` [N, H] and scales it by `weight`, whose type the output has.
    pub fn rms_norm(self, stream: &Tensor, weight: &Tensor, eps: f64) -> Tensor {
        if self.has(Kernel::AddRmsNorm) {
            launch_forward(stream, None, weight, eps)
        } else {
            tidepool_torch::rms_norm(stream, weight, eps)
        }
    }

    /// The f32 sum of `stream` and `update`, and its [`rms_norm`](Self::rms_norm).
    pub fn add_rms_norm(self, stream: &Tensor, update: &Tensor, weight: &Tensor, eps: f64) -> (Tensor, Tensor) {
        // The kernel takes an update in the weight's type, but one that ranks have summed is in f32.
        if !self.has(Kernel::AddRmsNorm) || update.kind() != weight.kind() {
            let sum = stream + update;
            let normed = self.rms_norm(&sum, weight, eps);
            return (sum, normed);
        }
        assert_eq!(stream.size(), update.size());
        let sum = stream.empty_like();
        let normed = launch_forward(stream, Some([update, &sum]), weight, eps);
        (sum, normed)
    }

    /// The f32 gradient of a norm's `input`. That of its `weight` is added to any `d_weight`.
    pub fn rms_norm_gradient(
        self,
        input: &Tensor,
        weight: &Tensor,
        eps: f64,
        d_output: &Tensor,
        d_weight: Option<Tensor>,
    ) -> Tensor {
        if !self.has(Kernel::RmsNormBackward) {
            return tidepool_torch::rms_norm_backward(input, weight, eps, d_output, d_weight);
        }
        let mut d_input = input.zeros_like();
        self.add_rms_norm_gradient(input, weight, eps, d_output, &mut d_input, d_weight);
        d_input
    }

    /// Adds the gradient of a norm's `input` to the f32 `d_input`, and that of its `weight` to any `d_weight`.
    pub fn add_rms_norm_gradient(
        self,
        input: &Tensor,
        weight: &Tensor,
        eps: f64,
        d_output: &Tensor,
        d_input: &mut Tensor,
        d_weight: Option<Tensor>,
    ) {
        if !self.has(Kernel::RmsNormBackward) {
            *d_input += tidepool_torch::rms_norm_backward(input, weight, eps, d_output, d_weight);
            return;
        }
        let (num_rows, width) = input.size2().expect("the stream has two axes");
        assert!(d_output.size() == input.size() && d_input.size() == input.size() && weight.size() == [width]);
        let kind = weight.kind();
        let d_output = &d_output.to_kind(kind);
        let program = Program::new("rms_norm_backward", kind, pack_for(width, [input, weight, d_output, d_input]));
        Launch::new(program, [num_runs(num_rows, USUAL_THREADS / WARP), 1], USUAL_THREADS)
            .tensor(Kind::Float, input)
            .tensor(kind, weight)
            .tensor(kind, d_output)
            .tensor(Kind::Float, &*d_input)
            .tensor(Kind::Float, d_weight.as_ref())
            .integers([num_rows, width])
            .real(eps)
            .run();
    }
}

fn launch_forward(stream: &Tensor, update_and_sum: Option<[&Tensor; 2]>, weight: &Tensor, eps: f64) -> Tensor {
    let (num_rows, width) = stream.size2().expect("the stream has two axes");
    assert_eq!(weight.size(), [width]);
    let kind = weight.kind();
    let normed = Tensor::empty([num_rows, width], (kind, stream.device()));
    let pack = pack_for(width, [stream, weight].into_iter().chain(update_and_sum.into_iter().flatten()));
    Launch::new(Program::new("add_rms_norm", kind, pack), [num_rows, 1], threads_for(width / pack))
        .tensor(Kind::Float, stream)
        .tensor(kind, update_and_sum.map(|[update, _]| update))
        .tensor(kind, weight)
        .tensor(Kind::Float, update_and_sum.map(|[_, sum]| sum))
        .tensor(kind, &normed)
        .integers([width])
        .real(eps)
        .run();
    normed
}
