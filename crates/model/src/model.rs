//! A model as the world knows it: a definition, and the entities of its shards.

use std::sync::Arc;

use anyhow::Result;
use bevy_ecs::prelude::{Commands, Component, Entity};
use tch::{Kind, Tensor};
use tidepool_collective::{Mesh, ProcessGroup};
use tidepool_device::StageContext;
use tidepool_nn::{
    BoundGraph, BufferShape, Buffers, Embedding, EncoderPart, EncoderUse, Head, Network, ScalarHead, Shard,
};
use tidepool_world::{ResourceKind, Stage, WeightVersion};

use crate::frozen_encoder::FrozenEncoder;
use crate::fsdp::{WholeBuffer, insert_collectives};
use crate::load::WeightSource;
use crate::per_shard::PerShard;

/// All that it takes to spawn a model.
#[derive(Debug, Clone)]
pub struct Blueprint {
    /// The whole network, before tensor parallelism splits it.
    pub network: Arc<Network>,
    /// Where its initial weights come from.
    pub weight_source: Arc<WeightSource>,
    /// The ranks that it is spread over.
    pub mesh: Arc<Mesh>,
}

/// A model on a device.
#[derive(Component, Debug, Clone)]
#[require(WeightVersion)]
#[non_exhaustive]
pub struct Model {
    /// What it computes on this rank.
    pub network: Arc<Network>,
    /// Where it computes.
    pub device: Entity,
    /// The weights that generation and training both read. If they are frozen, they may be another model's.
    pub weights: PerShard,
    /// Its adapters, in f32.
    pub adapters: Option<PerShard>,
    /// Its image encoder, if that is frozen. It may be another model's. One that is trained is among the `weights`.
    pub frozen_encoder: Option<FrozenEncoder>,
    /// The ranks that it is spread over.
    pub mesh: Arc<Mesh>,
    /// The network that lays out `weights`. If they are another model's, it is that model's, whose head may be larger.
    stored: Arc<Network>,
}

impl Model {
    /// Spawns the shards of the model entity `owner`, with the stages that load them.
    ///
    /// With a `base_model`, the new model shares its weights instead of loading a second copy.
    pub fn spawn(
        commands: &mut Commands,
        owner: Entity,
        blueprint: &Blueprint,
        device: Entity,
        base_model: Option<&Self>,
    ) -> (Self, Vec<Stage>) {
        let encoder = base_model.and_then(|base| base.frozen_encoder.as_ref());
        Self::spawn_with_encoder(commands, owner, blueprint, device, base_model, encoder)
    }

    /// Like [`spawn`](Self::spawn), where the model uses any `shared_encoder` instead of loading a frozen one.
    pub fn spawn_with_encoder(
        commands: &mut Commands,
        owner: Entity,
        Blueprint { network, weight_source, mesh }: &Blueprint,
        device: Entity,
        base_model: Option<&Self>,
        shared_encoder: Option<&FrozenEncoder>,
    ) -> (Self, Vec<Stage>) {
        let network = &network.split(&mesh.tensor);
        let mut loads = Vec::new();
        let stored = base_model.map_or(network, |base| &base.stored).clone();
        let weights = base_model.map(|base| base.weights.clone()).unwrap_or_else(|| {
            let slice = |shard| weight_group(mesh, shard).share(network.buffer_shape(shard).elements);
            let slice_bytes =
                |shard| BufferShape { elements: slice(shard).count() as i64, ..network.buffer_shape(shard) }.bytes();
            let sizes = network.architecture.shards().map(|shard| (shard, slice_bytes(shard)));
            let weights = PerShard::spawn(commands, owner, ResourceKind::WEIGHTS, sizes);
            for (shard, buffer) in weights.iter() {
                loads.push(match network.quantised_layout(shard) {
                    Some(_) => weight_source.load_quantised(network, shard, slice(shard), buffer),
                    None => weight_source.load_slice(network.layout(shard), slice(shard), buffer, network.kind),
                });
            }
            weights
        });
        let adapters = network.lora.is_some().then(|| {
            let adapters = PerShard::spawn_trained(commands, owner, network, ResourceKind::ADAPTERS, 1);
            for (shard, buffer) in adapters.iter() {
                let layout = network.trained_layout(shard);
                loads.push(weight_source.load_slice(layout, 0..layout.elements, buffer, Kind::Float));
            }
            adapters
        });
        let frozen_encoder = (network.architecture.encoder_use() == EncoderUse::Frozen).then(|| {
            shared_encoder.cloned().unwrap_or_else(|| {
                let (encoder, own_loads) = FrozenEncoder::spawn(commands, owner, network, weight_source);
                loads.extend(own_loads);
                encoder
            })
        });
        let model =
            Self { network: network.clone(), device, weights, adapters, frozen_encoder, mesh: mesh.clone(), stored };
        for entity in model.trained().entities() {
            commands.entity(entity).insert_if_new(WeightVersion::default());
        }
        (model, loads)
    }

    /// The resources that an update changes: the adapters, or else the weights.
    pub fn trained(&self) -> &PerShard {
        self.adapters.as_ref().unwrap_or(&self.weights)
    }

    /// The ranks among which the [trained](Self::trained) resource of `shard` is sliced. It may be a group of one.
    pub fn trained_group(&self, shard: Shard) -> ProcessGroup {
        if self.adapters.is_some() { ProcessGroup::default() } else { weight_group(&self.mesh, shard) }
    }

    /// How long a pass's gradient of `shard` is, and the ranks that sum it.
    ///
    /// Under expert parallelism it is that of this rank's experts. An adapter's is always of them all.
    pub fn gradient_in_pass(&self, shard: Shard) -> (i64, ProcessGroup) {
        let elements = self.network.trained_layout(shard).elements;
        let of_own_experts = self.of_own_experts(shard, elements).filter(|_| self.adapters.is_none());
        of_own_experts.unwrap_or_else(|| (elements, self.mesh.shards.clone()))
    }

    /// If ranks divide the experts of `shard`: this rank's share of its `elements`, and the ranks that have the same.
    fn of_own_experts(&self, shard: Shard, elements: i64) -> Option<(i64, ProcessGroup)> {
        let Mesh { experts, expert_shards, .. } = &*self.mesh;
        divides_experts(&self.mesh, shard).then(|| (elements / experts.size() as i64, expert_shards.clone()))
    }

    /// Calls `make` with the model as a single rank would hold it, and adds to its stages the collectives that undo
    /// FSDP and tensor parallelism, a shard at a time.
    ///
    /// Every rank that has a part of the model must run matching stages.
    pub fn with_whole(&self, commands: &mut Commands, make: impl FnOnce(Self) -> Vec<Stage>) -> Vec<Stage> {
        let (model, whole_buffers) = self.gathered(commands);
        let network = &self.network;
        let (weights, mut joins) = model.weights.joined(
            commands,
            ResourceKind::WEIGHTS,
            network.element_bytes(),
            |shard| self.stored.layout(shard),
            &network.process_group,
        );
        let adapters = model.adapters.as_ref().map(|adapters| {
            let (whole, adapter_joins) = adapters.joined(
                commands,
                ResourceKind::ADAPTERS,
                size_of::<f32>() as u64,
                |shard| network.trained_layout(shard),
                &network.process_group,
            );
            joins.extend(adapter_joins);
            whole
        });
        let network = network.whole().clone();
        let stored = self.stored.whole().clone();
        let stages = insert_collectives(commands, make(Self { network, weights, adapters, stored, ..model }), joins);
        insert_collectives(commands, stages, whole_buffers)
    }

    /// The model with its weights all-gathered.
    ///
    /// Under FSDP those weights are new resources, and the returned buffers must be given to [`insert_collectives`].
    pub fn gathered(&self, commands: &mut Commands) -> (Self, Vec<WholeBuffer>) {
        self.gathered_among(commands, |shard| self.whole_weights(shard))
    }

    /// The same for a pass of training or scoring, which under expert parallelism takes only this rank's experts.
    pub fn gathered_for_pass(&self, commands: &mut Commands) -> (Self, Vec<WholeBuffer>) {
        self.gathered_among(commands, |shard| {
            self.of_own_experts(shard, self.stored.buffer_shape(shard).elements)
                .unwrap_or_else(|| self.whole_weights(shard))
        })
    }

    fn whole_weights(&self, shard: Shard) -> (i64, ProcessGroup) {
        (self.stored.buffer_shape(shard).elements, weight_group(&self.mesh, shard))
    }

    fn gathered_among(
        &self,
        commands: &mut Commands,
        sliced: impl Fn(Shard) -> (i64, ProcessGroup),
    ) -> (Self, Vec<WholeBuffer>) {
        let element_bytes = |shard| self.stored.buffer_shape(shard).kind.elt_size_in_bytes() as u64;
        let (weights, whole_buffers) =
            self.weights.whole_buffers(commands, ResourceKind::WEIGHTS, element_bytes, sliced, WholeBuffer::gathered);
        (Self { weights, ..self.clone() }, whole_buffers)
    }

    /// The resources that `shards` compute with.
    pub fn resources(&self, shards: impl IntoIterator<Item = Shard>) -> Vec<Entity> {
        let of_shard = |shard| {
            self.adapters.iter().chain([self.weights_with(shard)]).filter_map(move |buffers| buffers.find(shard))
        };
        shards.into_iter().flat_map(of_shard).collect()
    }

    /// The weights among which those of `shard` are.
    fn weights_with(&self, shard: Shard) -> &PerShard {
        self.frozen_encoder.as_ref().filter(|_| shard.is_of_encoder()).map_or(&self.weights, |encoder| &encoder.weights)
    }

    /// The resources that all of its shards compute with.
    pub fn all_resources(&self) -> Vec<Entity> {
        self.resources(self.network.all_shards())
    }

    /// All of its resources, less any weights that it shares with `other`.
    pub fn resources_apart_from(&self, other: &Self) -> impl Iterator<Item = Entity> + use<'_> {
        self.adapters
            .iter()
            .chain((self.weights != other.weights).then_some(&self.weights))
            .flat_map(PerShard::entities)
    }
}

/// The ranks among which the weights of `shard` are sliced. It is a group of one if every rank keeps them whole.
fn weight_group(mesh: &Mesh, shard: Shard) -> ProcessGroup {
    // Which images a rank has to encode depends on its data, so an encoder must run with no collective.
    let is_sliced = (mesh.grid.shards_weights && !shard.is_of_encoder()) || divides_experts(mesh, shard);
    if is_sliced { mesh.shards.clone() } else { ProcessGroup::default() }
}

fn divides_experts(mesh: &Mesh, shard: Shard) -> bool {
    shard.is_of_experts() && !mesh.experts.is_alone()
}

/// Views, for kernels whose stages have declared the [resources](Model::resources).
impl Model {
    /// The embeddings.
    pub fn embedding(&self, context: &StageContext<'_>) -> Result<Embedding> {
        Ok(Embedding::view(&self.network, &self.buffers([Shard::Embedding], context)?))
    }

    /// One layer.
    pub fn layer(&self, index: usize, context: &StageContext<'_>) -> Result<BoundGraph<'_>> {
        self.layer_with(index, |_| None, context)
    }

    /// One layer, where `stand_in` gives a buffer for each shard whose weights are not on the device.
    pub fn layer_with(
        &self,
        index: usize,
        stand_in: impl Fn(Shard) -> Option<Tensor>,
        context: &StageContext<'_>,
    ) -> Result<BoundGraph<'_>> {
        let shard = Shard::Layer(index);
        let buffers = self.buffers_with(self.network.architecture.graph_shards(shard), stand_in, context)?;
        Ok(self.network.bind(shard, &buffers))
    }

    /// One part of the image encoder.
    pub fn encoder_part(&self, index: usize, context: &StageContext<'_>) -> Result<EncoderPart<'_>> {
        EncoderPart::view(&self.network, index, &self.buffers([Shard::Encoder(index)], context)?)
    }

    /// The head of a model whose output is logits.
    pub fn head(&self, context: &StageContext<'_>) -> Result<Head<'_>> {
        Ok(Head::view(&self.network, &self.buffers(self.network.architecture.head_shards(), context)?))
    }

    /// The head of a model whose output is one number.
    pub fn scalar_head(&self, context: &StageContext<'_>) -> Result<ScalarHead<'_>> {
        Ok(ScalarHead::view(&self.network, &self.buffers([Shard::Head], context)?))
    }

    /// The part of `gradients` that belongs to `shards`.
    pub fn gradients(
        &self,
        gradients: &PerShard,
        shards: impl IntoIterator<Item = Shard>,
        context: &mut StageContext<'_>,
    ) -> Result<Buffers> {
        let mut buffers = Buffers::default();
        let trained = if self.adapters.is_some() { &mut buffers.adapters } else { &mut buffers.base };
        for shard in shards {
            if let Some(resource) = gradients.find(shard) {
                trained.push((shard, context.tensor_mut(resource)?));
            }
        }
        Ok(buffers)
    }

    fn buffers(&self, shards: impl IntoIterator<Item = Shard>, context: &StageContext<'_>) -> Result<Buffers> {
        self.buffers_with(shards, |_| None, context)
    }

    fn buffers_with(
        &self,
        shards: impl IntoIterator<Item = Shard>,
        stand_in: impl Fn(Shard) -> Option<Tensor>,
        context: &StageContext<'_>,
    ) -> Result<Buffers> {
        let mut buffers = Buffers::default();
        for shard in shards {
            if let Some(adapters) = self.adapters.as_ref().and_then(|adapters| adapters.find(shard)) {
                buffers.adapters.push((shard, context.tensor(adapters)?));
            }
            let weights = stand_in(shard).map_or_else(|| context.tensor(self.weights_with(shard).get(shard)), Ok)?;
            buffers.base.push((shard, weights));
        }
        Ok(buffers)
    }
}
