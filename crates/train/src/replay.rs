//! Gives a pass the experts that the sampler chose, for its layers to use in place of their routers' choice.

use tch::{Device, Tensor};
use tidepool_algorithm::RouteShape;
use tidepool_model::Network;
use tidepool_torch::upload;

use crate::context::Slice;
use crate::micro_batch::MicroBatch;
use crate::pass_memory::PassSettings;

/// Stands for each expert of a token that has no route, and that the router therefore chooses for.
const NO_EXPERT: i16 = -1;

/// What a token's route through `network` consists of, if that has experts.
pub fn route_shape(network: &Network) -> Option<RouteShape> {
    let counts = network.architecture.expert_counts?;
    Some(RouteShape {
        layers: network.architecture.expert_layers.len(),
        chosen_experts: counts.per_token as usize,
        all_experts: counts.total as usize,
    })
}

/// Replays the routes of one shape. A branch that overrides the model's config may inherit samples with another.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Replay(RouteShape);

impl Replay {
    /// None if a pass of `batch` through `network` has nothing to replay.
    pub fn of(network: &Network, batch: &MicroBatch, settings: PassSettings) -> Option<Self> {
        let shape = route_shape(network).filter(|_| settings.replays_routes)?;
        batch.samples().any(|sample| sample.routes.shape() == shape).then_some(Self(shape))
    }

    /// What each node takes on the device.
    pub fn bytes_per_node(&self) -> u64 {
        (self.0.layers * self.0.chosen_experts * size_of::<i16>()) as u64
    }

    /// [nodes, layers, chosen experts] The routes of this rank's `slice` of `batch`.
    pub fn routes(&self, batch: &MicroBatch, slice: &Slice, device: Device) -> Tensor {
        let Self(shape) = *self;
        let own_routes = batch.node_routes(shape).into_iter().skip(slice.first_node());
        let per_node = shape.layers * shape.chosen_experts;
        let mut experts = vec![NO_EXPERT; slice.width() * per_node];
        for (target, route) in experts.chunks_mut(per_node).zip(own_routes) {
            target
                .iter_mut()
                .zip(shape.experts(route.unwrap_or_default()))
                .for_each(|(place, expert)| *place = expert as i16);
        }
        upload(&Tensor::from_slice(&experts).view([-1, shape.layers as i64, shape.chosen_experts as i64]), device)
    }
}
