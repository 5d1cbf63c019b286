//! The loss that spreads tokens evenly over a mixture's experts, as in the Switch Transformer.
//!
//! In each layer it is `E Σ f p` over the E experts, where `f` is an expert's share of the routes and `p` is its mean
//! probability. Both are over the tokens that predict a response, in the whole update. `f` comes from the routes that
//! the sampler recorded, or an even sample of very many, so it is known before any pass. No split into
//! micro-batches or ranks then changes the gradient.

use tch::{Device, Tensor};
use tidepool_algorithm::{Sample, expert_loads};
use tidepool_model::Network;
use tidepool_torch::upload;

use crate::context::Slice;
use crate::micro_batch::MicroBatch;
use crate::replay::route_shape;

/// The balance loss of one update, averaged over the layers.
#[derive(Debug)]
pub struct BalanceLoss {
    /// By layer with experts, and by expert: the loss's slope in one token's probability of that expert.
    slopes: Vec<Vec<f32>>,
}

impl BalanceLoss {
    /// That of an update of `network` on `samples`, times `coefficient`. None if that is 0, or if there are no experts.
    pub fn new<'a>(
        network: &Network,
        samples: impl Iterator<Item = &'a Sample> + Clone,
        coefficient: f64,
    ) -> Option<Self> {
        let shape = route_shape(network).filter(|_| coefficient > 0.0)?;
        let num_targets: usize = samples.clone().map(|sample| sample.response.len()).sum();
        let scale = coefficient * shape.all_experts as f64 / (shape.layers * num_targets.max(1)) as f64;
        let of_layer = |loads: Vec<u64>| {
            let total = loads.iter().sum::<u64>().max(1) as f64;
            loads.iter().map(|&load| (scale * load as f64 / total) as f32).collect()
        };
        Some(Self { slopes: expert_loads(samples, shape).into_iter().map(of_layer).collect() })
    }

    /// How many targets each node of `slice` predicts, and the slopes of `layer`. None if that has no experts.
    pub(crate) fn terms(
        &self,
        network: &Network,
        layer: usize,
        batch: &MicroBatch,
        slice: &Slice,
        loss_scale: f64,
        device: Device,
    ) -> Option<[Tensor; 2]> {
        let slopes = &self.slopes[network.architecture.expert_layers.binary_search(&layer).ok()?];
        let mut num_targets = vec![0.0_f32; slice.width()];
        for &target in &slice.targets {
            num_targets[batch.head_nodes[batch.target_rows[target]] - slice.first_node()] += 1.0;
        }
        Some(
            [Tensor::from_slice(&num_targets).unsqueeze(1), Tensor::from_slice(slopes) * loss_scale]
                .map(|one| upload(&one, device)),
        )
    }
}
