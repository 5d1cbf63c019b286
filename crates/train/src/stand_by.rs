//! What a rank does in a pass for which it has no micro-batch: all the collectives, in the same order as the others.
//!
//! Under expert parallelism it also takes the other ranks' tokens through its experts.

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Commands;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_model::{Model, PerShard, Routing, Shard, idle, insert_collectives};
use tidepool_world::{Access, Stage};

use crate::gradients::PassGradients;
use crate::images::idle_encoder_backward;
use crate::pass::{Pass, expert_peers};
use crate::pass_memory::{PassSettings, expert_exchange_bytes};
use crate::share::Turn;

/// One layer's stage, in either direction.
struct ServeExperts {
    model: Model,
    layer: usize,
    most_tokens: usize,
    settings: PassSettings,
    /// What a backward stage adds to.
    gradients: Option<PerShard>,
}

impl Pass {
    /// The stages of a rank whose `turn` has no micro-batch. With `gradients`, the others' pass also runs backward.
    pub fn stand_by(
        commands: &mut Commands,
        model: &Model,
        turn: &Turn,
        settings: PassSettings,
        gradients: Option<&PassGradients<'_>>,
    ) -> Vec<Stage> {
        let architecture = &model.network.architecture;
        let layers = 0..architecture.num_layers();
        let of_layer = |model: &Model, layer, gradients: Option<&PerShard>| {
            let most_tokens = turn.most_tokens;
            ServeExperts { model: model.clone(), layer, most_tokens, settings, gradients: gradients.cloned() }
                .into_stage()
        };
        let head = |model: &Model| idle().needs(Access::Read, model.resources(architecture.head_shards()));

        let (forward_model, mut whole_buffers) = model.gathered_for_pass(commands);
        let mut stages = vec![idle().needs(Access::Read, forward_model.resources([Shard::Embedding]))];
        stages.extend(layers.clone().map(|layer| of_layer(&forward_model, layer, None)));
        let in_place_of_loss = idle();
        stages.extend([head(&forward_model), in_place_of_loss]);

        if let Some(gradients) = gradients {
            let (backward_model, backward_buffers) = model.gathered_for_pass(commands);
            let (gradients, gradient_buffers) = gradients.for_pass(commands, model);
            let of_head = architecture.head_shards().filter_map(|shard| gradients.find(shard));
            stages.push(head(&backward_model).needs(Access::Write, of_head));
            stages.extend(layers.rev().map(|layer| of_layer(&backward_model, layer, Some(&gradients))));
            stages.push(idle().needs(Access::Write, gradients.find(Shard::Embedding)));
            stages.extend(idle_encoder_backward(model, &gradients));
            whole_buffers.extend([backward_buffers, gradient_buffers].concat());
        }
        if whole_buffers.is_empty() && expert_peers(model, turn.most_tokens).is_none() {
            return Vec::new();
        }
        insert_collectives(commands, stages, whole_buffers)
    }
}

impl ServeExperts {
    /// The stage that needs what this layer's would. It computes nothing unless ranks divide the layer's experts.
    fn into_stage(self) -> Stage {
        let network = self.model.network.clone();
        let shard = Shard::Layer(self.layer);
        let shards = network.architecture.graph_shards(shard);
        let weights = self.model.resources(shards.iter().copied());
        let gradients = Vec::from_iter(shards.iter().filter_map(|&shard| self.gradients.as_ref()?.find(shard)));

        let has_experts = network.architecture.expert_layers.contains(&self.layer);
        let stage = match expert_peers(&self.model, self.most_tokens).filter(|_| has_experts) {
            Some(peers) => {
                let cost = network.cost(shard);
                let is_backward = self.gradients.is_some();
                let own_bytes =
                    if is_backward { cost.backward_bytes.max(cost.forward_bytes) } else { cost.inference_bytes };
                let per_token = own_bytes + expert_exchange_bytes(&network, peers.process_group.size());
                let product_bytes = cost.fixed_backward_bytes + network.product_bytes(cost.largest_parameter);
                let fixed_bytes =
                    network.workspace_bytes() + cost.prepared_bytes + u64::from(is_backward) * product_bytes;
                let scratch_bytes = peers.most_tokens as u64 * per_token + fixed_bytes;
                Stage::new(self).costs(0, scratch_bytes)
            }
            None => idle(),
        };
        stage.needs(Access::Read, weights).needs(Access::Write, gradients)
    }

    fn run(&self, context: &mut StageContext<'_>) -> Result<()> {
        let layer = self.model.layer(self.layer, context)?;
        let routing = Routing { peers: expert_peers(&self.model, self.most_tokens), ..Routing::default() };
        let Some(gradients) = &self.gradients else { return layer.serve_experts(routing) };
        if self.settings.recompute {
            layer.serve_experts(routing)?;
        }
        let network = &self.model.network;
        let shard = Shard::Layer(self.layer);
        let buffers = self.model.gradients(gradients, network.architecture.graph_shards(shard), context)?;
        layer.serve_experts_backward(&network.view(shard, &buffers), routing)
    }
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(ServeExperts::run);
}
