//! Gradient clipping and the optimizer's update of f32 master weights, one shard at a time.
//!
//! Among several ranks, each keeps one slice of every shard's gradient, master weights and state, and updates that.

mod builtin;
mod gather;
mod gradient_norm;
mod groups;
mod rule;
mod segment;
mod update;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Component, Entity, Name};
use tch::Kind;
use tidepool_algorithm::{Rates, Totals};
use tidepool_collective::ProcessGroup;
use tidepool_config as config;
use tidepool_device::{Contents, RegisterKernel, StageContext};
use tidepool_model::{Model, PerShard, Shard, ShardOf, WeightSource, WholeBuffer, insert_collectives};
use tidepool_world::{Access, Footprint, ResourceKind, Retry, Saved, Stage};

pub use self::builtin::{Optimizers, builtin_optimizers};
use self::gradient_norm::GradientNorm;
pub use self::groups::ResolvedOptimizer;
pub use self::rule::{ParameterInfo, ParameterUpdate, StateTensor, UpdateRule, UpdateTensors};
use self::segment::{HeldState, Segment};
use self::update::{UpdateSegment, WeightCopy};
use crate::gradients::Gradients;
use crate::loss_scale::{LossScale, LossScaleState};

/// The name of an optimizer's file, in its model's folder of a checkpoint.
pub const OPTIMIZER_FILE: &str = "optimizer.safetensors";

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// The optimizer of the model on the same entity.
#[derive(Component, Clone)]
#[non_exhaustive]
pub struct Optimizer {
    /// The optimizer's section of the config.
    pub settings: config::Optimizer,
    /// The trained parameters in f32. Where the model holds just the same, these are the model's own resources.
    pub master_weights: PerShard,
    /// The state that the update rules keep, such as AdamW's two moments. It is empty if they keep none.
    pub moments: PerShard,
    /// One scalar: how many updates have been applied.
    update_count: Entity,
    /// Only a model that computes in f16 has one.
    loss_scale: Option<LossScaleState>,
    segments: BTreeMap<Shard, Vec<Arc<Segment>>>,
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Optimizer").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// The output of an update.
#[derive(Component, Debug, Clone, Copy)]
pub struct UpdateOutcome {
    /// The norm of the gradient, before clipping.
    pub grad_norm: f64,
    /// False if the norm was not finite. Then weights, state and the count of updates are all as they were.
    pub applied: bool,
    /// What the gradient was multiplied by while it was computed. It is 1 unless the model computes in f16.
    pub loss_scale: f64,
}

impl Optimizer {
    /// Spawns the state for the model entity `owner`, with the stages that create it.
    pub fn spawn(
        commands: &mut Commands,
        owner: Entity,
        model: &Model,
        weight_source: &Arc<WeightSource>,
        resolved: &ResolvedOptimizer,
    ) -> (Self, Vec<Stage>) {
        let network = &model.network;
        let slice_holders = &model.mesh.shards;
        let shards = network.architecture.shards();
        let segments = BTreeMap::from_iter(shards.map(|shard| (shard, segment::segments(resolved, model, shard))));

        let has_state = segments.values().flatten().any(|segment| !segment.assignment.state.is_empty());
        let state_count = u64::from(has_state);
        let moments =
            PerShard::spawn_sliced(commands, owner, network, ResourceKind::OPTIMIZER_STATE, state_count, slice_holders);
        let mut stages = Vec::new();
        for (shard, resource) in moments.iter() {
            // Groups may keep more state for some parameters than for others, so the size follows from the segments.
            let tensors = Vec::from_iter(segments[&shard].iter().flat_map(|segment| segment.held_state()));
            let bytes = tensors.iter().map(|tensor| tensor.bytes()).sum();
            commands.entity(resource).insert(Footprint::new(ResourceKind::OPTIMIZER_STATE, bytes));
            let create = Stage::new(CreateState { resource, tensors });
            stages.push(create.needs(Access::Create, [resource]).retry(Retry::BeforeWriting));
        }

        let no_bytes = Footprint::new(ResourceKind::OPTIMIZER_STATE, 0);
        let update_count = commands.spawn((Name::new("update count"), no_bytes, ShardOf(owner))).id();
        stages.push(Stage::new(StartUpdateCount(update_count)).needs(Access::Create, [update_count]));

        let (loss_scale, creation) =
            (network.kind == Kind::Half).then(|| LossScaleState::spawn(commands, owner)).unzip();
        stages.extend(creation);

        let is_rounded = network.kind != Kind::Float && model.adapters.is_none();
        let is_sliced_otherwise =
            model.trained().iter().any(|(shard, _)| model.trained_group(shard).size() != slice_holders.size());
        let mut master_weights = model.trained().clone();
        if is_rounded || is_sliced_otherwise {
            master_weights =
                PerShard::spawn_sliced(commands, owner, network, ResourceKind::MASTER_WEIGHTS, 1, slice_holders);
            stages.extend(master_weights.iter().map(|(shard, buffer)| {
                let layout = network.trained_layout(shard);
                weight_source.load_slice(layout, slice_holders.share(layout.elements), buffer, Kind::Float)
            }));
        }
        (
            Self { settings: resolved.settings.clone(), master_weights, moments, update_count, loss_scale, segments },
            stages,
        )
    }

    /// Puts `model`'s trained parameters and this state into checkpoints, in the folder `name`.
    pub fn save_as(&self, commands: &mut Commands, model: &Model, name: &str) {
        let weights_file = format!("{name}/{}", model.network.trained_file());
        let state_file = format!("{name}/{OPTIMIZER_FILE}");
        for (shard, master) in self.master_weights.iter() {
            let layout = model.network.trained_layout(shard);
            let sliced_among = |slice_holders: &ProcessGroup| {
                let mut saved = Saved::new(&weights_file, layout.tensors());
                if !model.mesh.writers.is_alone() {
                    saved.portions = Some(segment::portions(model, shard, slice_holders.share(layout.elements)));
                }
                saved
            };
            // Where the two are one resource, the second insertion replaces the first.
            commands.entity(model.trained().get(shard)).insert(sliced_among(&model.trained_group(shard)).as_copy());
            commands.entity(master).insert(sliced_among(&model.mesh.shards));
        }
        for (shard, state) in self.moments.iter() {
            commands.entity(state).insert(segment::saved_state(&self.segments[&shard], model, &state_file));
        }
        commands.entity(self.update_count).insert(Saved::new(state_file, []).with_scalars(&["updates"]));
        if let Some(loss_scale) = self.loss_scale {
            loss_scale.save_as(commands, name);
        }
    }

    /// The factor on the loss of an update of this size, if the model needs one.
    pub fn loss_scale(&self, totals: Totals) -> Option<LossScale> {
        self.loss_scale.map(|state| state.for_update(totals))
    }

    /// The shards that only the optimizer needs: its state, and its master weights unless they are `model`'s own.
    pub fn own_state(&self, model: &Model) -> impl Iterator<Item = Entity> {
        let separate = (&self.master_weights != model.trained()).then_some(&self.master_weights);
        separate.into_iter().chain([&self.moments]).flat_map(PerShard::entities)
    }

    /// Like [`Model::with_whole`], for the master weights.
    pub fn with_whole(
        &self,
        commands: &mut Commands,
        model: &Model,
        make: impl FnOnce(&PerShard) -> Vec<Stage>,
    ) -> Vec<Stage> {
        let kind = ResourceKind::MASTER_WEIGHTS;
        let layout = |shard| model.network.trained_layout(shard);
        let sliced = |shard| (layout(shard).elements, model.mesh.shards.clone());
        let (own, gathers) =
            self.master_weights.whole_buffers(commands, kind, |_| F32_BYTES, sliced, WholeBuffer::gathered);
        let (whole, joins) = own.joined(commands, kind, F32_BYTES, layout, &model.network.process_group);
        let stages = insert_collectives(commands, make(&whole), joins);
        insert_collectives(commands, stages, gathers)
    }

    /// The stages of one update, which output an [`UpdateOutcome`]. The gradients were computed under `loss_scale`.
    pub fn update_stages(
        &self,
        commands: &mut Commands,
        model: &Model,
        Gradients(gradients): &Gradients,
        rates: Rates,
        loss_scale: Option<LossScale>,
    ) -> Vec<Stage> {
        let norm_size = Footprint::new(ResourceKind::GRADIENTS, size_of::<f64>() as u64);
        let norm = commands.spawn((Name::new("gradient norm"), norm_size)).id();
        let mut stages = gradient_norm::stages(model, gradients, norm, self.update_count, loss_scale);
        for (shard, gradient) in gradients.iter() {
            let segments = &self.segments[&shard];
            for (index, segment) in segments.iter().enumerate() {
                let is_last = index + 1 == segments.len();
                let update = UpdateSegment {
                    segment: segment.clone(),
                    is_last,
                    rates,
                    max_norm: self.settings.clip_grad_norm,
                    norm,
                    update_count: self.update_count,
                    gradient,
                    master_weights: self.master_weights.get(shard),
                    state: self.moments.find(shard),
                    copy: self.weight_copy(model, shard).filter(|_| is_last),
                };
                stages.push(update.into_stage());
            }
        }
        let report = Stage::new(ReportUpdate(norm)).needs(Access::Consume, [norm]);
        stages.push(report.simulated_output(|| UpdateOutcome { grad_norm: 0.0, applied: true, loss_scale: 1.0 }));

        // Where every rank keeps all the weights, a shard's new values are gathered while the next shard is updated.
        let mut gathers = Vec::new();
        for (shard, _) in gradients.iter() {
            if model.trained_group(shard).is_alone() && !model.mesh.shards.is_alone() {
                let elements = model.network.trained_layout(shard).elements;
                gathers.push(WholeBuffer::updated(model.trained().get(shard), elements, &model.mesh.shards));
            }
        }
        insert_collectives(commands, stages, gathers)
    }

    /// The weights that `model` computes with, unless they are the master weights themselves.
    fn weight_copy(&self, model: &Model, shard: Shard) -> Option<WeightCopy> {
        let weights = model.trained().get(shard);
        let holds_every_slice = model.trained_group(shard).is_alone();
        let slice_holders = if holds_every_slice { model.mesh.shards.clone() } else { ProcessGroup::default() };
        (weights != self.master_weights.get(shard)).then_some(WeightCopy { weights, slice_holders })
    }
}

struct CreateState {
    resource: Entity,
    tensors: Vec<HeldState>,
}

struct StartUpdateCount(Entity);

struct ReportUpdate(Entity);

pub(crate) fn register_kernels(app: &mut App) {
    gradient_norm::register_kernels(app);
    app.register_kernel(create_state)
        .register_kernel(|&StartUpdateCount(count), context| context.create(count, Contents::of_scalars([0.0])))
        .register_kernel(UpdateSegment::run)
        .register_kernel(report_update);
}

fn create_state(stage: &CreateState, context: &mut StageContext<'_>) -> Result<()> {
    let tensors = Vec::from_iter(stage.tensors.iter().map(|tensor| tensor.zeros(context.device())));
    context.create(stage.resource, tensors)
}

fn report_update(&ReportUpdate(norm): &ReportUpdate, context: &mut StageContext<'_>) -> Result<()> {
    let GradientNorm { norm: grad_norm, loss_scale } = GradientNorm::read(norm, context)?;
    context.output(UpdateOutcome { grad_norm, applied: grad_norm.is_finite(), loss_scale });
    Ok(())
}
