//! The head of a critic or of a reward model: one number for each position.
//!
//! Shapes: R rows of hidden states, H hidden size, T targets. A target's row is that of the token before it, so its
//! value is that of the state in which it was chosen.

use anyhow::{Context, Result};
use tch::{Kind, Tensor};

use crate::graph::{BoundGraph, Residual};
use crate::layout::{Buffers, Shard};
use crate::network::Network;
use crate::routing::LayerContext;

/// The head's graph, and a projection to one number, which is computed in f32.
#[derive(Debug)]
pub struct ScalarHead<'a> {
    network: &'a Network,
    graph: BoundGraph<'a>,
    /// \[H\]
    weight: Tensor,
    bias: Option<Tensor>,
}

impl<'a> ScalarHead<'a> {
    /// Views the buffers of the head shard.
    pub fn view(network: &'a Network, weights: &Buffers) -> Self {
        let mut projection = projection(network, weights).into_iter();
        Self {
            network,
            graph: network.bind(Shard::Head, weights),
            weight: projection.next().expect("the head shard has a projection").view(-1).to_kind(Kind::Float),
            bias: projection.next(),
        }
    }

    /// The value of each target, given `hidden` [R, H] and the targets' `rows` \[T\].
    pub fn forward(&self, hidden: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let normed = self.graph.forward(Residual::new(hidden.shallow_clone()), LayerContext::default())?.into_sum();
        let mut values = normed.to_kind(Kind::Float).mv(&self.weight);
        if let Some(bias) = &self.bias {
            values += bias;
        }
        Ok(values.index_select(0, rows))
    }

    /// Adds to `gradients` and returns the gradient of `hidden`, given that of each target's value.
    pub fn backward(&self, gradients: &Buffers, hidden: &Tensor, rows: &Tensor, d_values: &Tensor) -> Result<Tensor> {
        // Every rank has the whole head, and their gradients are summed, so only the first takes part.
        let d_values = &(d_values * f64::from(self.network.process_group.index() == 0));
        let d_rows = Tensor::zeros(hidden.size()[0], (Kind::Float, hidden.device())).index_add(0, rows, d_values);
        let [mut d_weight, mut d_bias] =
            projection(self.network, gradients).try_into().ok().context("only a value head is trained")?;

        let (normed, activations) = self.graph.forward_keeping(hidden.shallow_clone(), LayerContext::default())?;
        d_weight += normed.to_kind(Kind::Float).tr().mv(&d_rows);
        d_bias += d_rows.sum(Kind::Float);
        drop(normed);
        let of_graph = self.network.view(Shard::Head, gradients);
        self.graph.backward_from_shares(&of_graph, activations, d_rows.outer(&self.weight))
    }
}

/// The projection's weight and any bias, or their gradients. Beside adapters, a value head is in their buffer.
fn projection(network: &Network, buffers: &Buffers) -> Vec<Tensor> {
    let (parameters, buffer) = match buffers.adapters_of(Shard::Head) {
        Some(buffer) => (&network.trained_layout(Shard::Head).parameters[..], Some(buffer)),
        None => {
            let (shard, first) = network.architecture.output_weights();
            (&network.layout(shard).parameters[first..], buffers.base_of(shard))
        }
    };
    parameters.iter().filter_map(|parameter| Some(parameter.view(buffer?))).collect()
}
