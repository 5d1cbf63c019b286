//! The head of a critic or of a reward model: one number for each position.
//!
//! Shapes: R rows of hidden states, H hidden size, T targets. A target's row is that of the token before it, so its
//! value is that of the state in which it was chosen.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_collective::ProcessGroup;

use crate::layout::{FINAL_NORM, SCORE, VALUE_HEAD};
use crate::operations::RmsNorm;
use crate::{Buffers, Network};

/// Views of the final norm and of a projection to one number, which is computed in f32.
#[derive(Debug)]
pub struct ScalarHead {
    norm: RmsNorm,
    /// \[H\]
    weight: Tensor,
    bias: Option<Tensor>,
    process_group: ProcessGroup,
}

impl ScalarHead {
    /// Views the buffers of the head shard.
    pub fn view(network: &Network, buffers: &Buffers<'_>) -> Self {
        let weight = buffers.get(&[VALUE_HEAD], "weight").or_else(|| buffers.get(&[SCORE], "weight"));
        Self {
            norm: RmsNorm::view(network, buffers, FINAL_NORM),
            weight: weight.expect("the head shard has a projection").view(-1).to_kind(Kind::Float),
            bias: buffers.get(&[VALUE_HEAD], "bias"),
            process_group: network.process_group.clone(),
        }
    }

    /// The value of each target, given `hidden` [R, H] and the targets' `rows` \[T\].
    pub fn forward(&self, hidden: &Tensor, rows: &Tensor) -> Tensor {
        let values = self.norm.forward(hidden).to_kind(Kind::Float).mv(&self.weight);
        self.bias.iter().fold(values, |values, bias| values + bias).index_select(0, rows)
    }

    /// Adds to `gradients` and returns the gradient of `hidden`, given that of each target's value.
    pub fn backward(
        &self,
        gradients: &Buffers<'_>,
        hidden: &Tensor,
        rows: &Tensor,
        d_values: &Tensor,
    ) -> Result<Tensor> {
        // Every member has the whole head, and the process group's gradients are summed.
        let d_values = &(d_values * f64::from(self.process_group.index() == 0));
        let d_rows = Tensor::zeros(hidden.size()[0], (Kind::Float, hidden.device())).index_add(0, rows, d_values);
        let gradient = |suffix| gradients.get(&[VALUE_HEAD], suffix).expect("a value head is trained");
        let (mut d_weight, mut d_bias) = (gradient("weight"), gradient("bias"));
        d_weight += self.norm.forward(hidden).to_kind(Kind::Float).tr().mv(&d_rows);
        d_bias += d_rows.sum(Kind::Float);
        self.process_group.sum("add up the head", self.norm.backward(gradients, hidden, &d_rows.outer(&self.weight)))
    }
}
