//! The biases of the experts' second projections. A token's weights mix them, so they need none of the experts' rows.
//!
//! Shapes: N tokens, E experts, K experts for each token, H hidden size.

use tch::{Kind, Tensor};

pub(super) struct OutputBias<'a> {
    /// [E, H]
    pub biases: &'a Tensor,
    /// [N, K]
    pub chosen: &'a Tensor,
    /// [N, K]
    pub weights: &'a Tensor,
}

impl OutputBias<'_> {
    /// What it adds to the output [N, H].
    pub fn forward(&self) -> Tensor {
        self.weights_by_expert().to_kind(self.biases.kind()).mm(self.biases)
    }

    /// Adds to any f32 `d_biases`, and returns its part of the gradient of the weights [N, K].
    pub fn backward(&self, d_biases: Option<Tensor>, d_output: &Tensor) -> Tensor {
        let d_output = d_output.to_kind(Kind::Float);
        if let Some(mut d_biases) = d_biases {
            let _ = d_biases.addmm_(&self.weights_by_expert().tr(), &d_output);
        }
        d_output.mm(&self.biases.to_kind(Kind::Float).tr()).gather(1, self.chosen, false)
    }

    /// [N, E], with zeros for the experts that a token did not choose.
    fn weights_by_expert(&self) -> Tensor {
        let shape = [self.chosen.size()[0], self.biases.size()[0]];
        Tensor::zeros(shape, (Kind::Float, self.biases.device())).scatter_(1, self.chosen, self.weights)
    }
}
