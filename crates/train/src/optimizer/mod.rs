//! Gradient clipping and AdamW or SGD on f32 master weights, one shard at a time.
//!
//! Among several ranks, each keeps one slice of every shard's gradient, master weights and moments, and updates that.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Component, Entity, Name};
use tch::{Kind, Tensor};
use tidepool_algorithm::Rates;
use tidepool_collective::ProcessGroup;
use tidepool_config::{self as config, OptimizerKind};
use tidepool_device::{Contents, RegisterKernel, StageContext};
use tidepool_model::{Model, PerShard, ShardOf, WeightSource, WholeBuffer, insert_collectives};
use tidepool_torch::{AdamW, untouched_zeros};
use tidepool_world::{Access, Footprint, ResourceKind, Retry, Saved, Stage};

use crate::{Gradients, gradient_norm};

/// The name of an optimizer's file, in its model's folder of a checkpoint.
pub const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// The optimizer of the model on the same entity.
#[derive(Component, Debug, Clone)]
#[non_exhaustive]
pub struct Optimizer {
    /// Its settings.
    pub settings: config::Optimizer,
    /// The trained parameters in f32. Where the model holds just the same, these are its own.
    pub master_weights: PerShard,
    /// AdamW's two moments, or SGD's momentum if it has any.
    pub moments: PerShard,
    /// One scalar: how many updates have been applied.
    clock: Entity,
}

/// The output of an update.
#[derive(Component, Debug, Clone, Copy)]
pub struct UpdateOutcome {
    /// The norm of the gradient, before clipping.
    pub grad_norm: f64,
    /// False if that was not finite. Then weights, moments and the count of updates are all as they were.
    pub applied: bool,
}

impl Optimizer {
    /// Spawns the state for the model entity `owner`, with the stages that create it.
    pub fn spawn(
        commands: &mut Commands,
        owner: Entity,
        model: &Model,
        origin: &Arc<WeightSource>,
        settings: config::Optimizer,
    ) -> (Self, Vec<Stage>) {
        let (network, process_group) = (&model.network, &model.mesh.shards);
        let count = moment_names(&settings).len();
        let moments = PerShard::spawn_sliced(
            commands,
            owner,
            network,
            (ResourceKind::OPTIMIZER_STATE, count as u64),
            process_group,
        );
        let clock = commands
            .spawn((Name::new("update count"), Footprint::new(ResourceKind::OPTIMIZER_STATE, 0), ShardOf(owner)))
            .id();
        let own_elements = |shard| process_group.share(network.trained_layout(shard).elements).count() as i64;
        let mut stages: Vec<_> =
            moments.iter().map(|(shard, resource)| zeros(resource, own_elements(shard), count)).collect();
        stages.push(Stage::new(StartClock(clock)).needs(Access::Create, [clock]));

        let mut master_weights = model.trained().clone();
        if (network.kind != Kind::Float && model.adapters.is_none())
            || model.trained_group().size() != process_group.size()
        {
            master_weights =
                PerShard::spawn_sliced(commands, owner, network, (ResourceKind::MASTER_WEIGHTS, 1), process_group);
            stages.extend(master_weights.iter().map(|(shard, buffer)| {
                let layout = network.trained_layout(shard);
                origin.load_slice(layout, process_group.share(layout.elements), buffer, Kind::Float)
            }));
        }
        (Self { settings, master_weights, moments, clock }, stages)
    }

    /// Puts `model`'s trained parameters and this state into checkpoints, in the folder `name`.
    pub fn save_as(&self, commands: &mut Commands, model: &Model, name: &str) {
        let [weights_file, own_file] =
            [model.network.trained_file(), OPTIMIZER_FILE].map(|file| format!("{name}/{file}"));
        for (shard, master) in self.master_weights.iter() {
            let layout = model.network.trained_layout(shard);
            let sliced = |mut saved: Saved, process_group: &ProcessGroup| {
                let mut portions = Vec::from_iter(layout.portions(&process_group.share(layout.elements)));
                for (portion, parameter) in portions.iter_mut().zip(&layout.parameters) {
                    portion.is_replica =
                        model.network.process_group.index() > 0 && parameter.shape == parameter.whole_shape();
                }
                let portions = portions.into_iter().cycle().take(saved.tensors.len());
                saved.portions = (!model.mesh.writers.is_alone()).then(|| portions.collect());
                saved
            };
            let saved = Saved::new(&weights_file, layout.tensors());
            commands.entity(model.trained().get(shard)).insert(sliced(saved.clone(), &model.trained_group()).as_copy());
            commands.entity(master).insert(sliced(saved, &model.mesh.shards));
            let moment = |moment| layout.tensors().map(move |(name, shape)| (format!("{name}.{moment}"), shape));
            if let Some(moments) = self.moments.find(shard) {
                let saved = Saved::new(&own_file, moment_names(&self.settings).iter().flat_map(moment));
                commands.entity(moments).insert(sliced(saved, &model.mesh.shards));
            }
        }
        commands.entity(self.clock).insert(Saved::new(own_file, []).with_scalars(&["updates"]));
    }

    /// The shards that only the optimizer needs: its moments, and its master weights unless they are `model`'s own.
    pub fn own_state(&self, model: &Model) -> impl Iterator<Item = Entity> {
        let separate = (&self.master_weights != model.trained()).then_some(&self.master_weights);
        separate.into_iter().chain([&self.moments]).flat_map(PerShard::entities)
    }

    /// Like [`Model::with_whole`], for the master weights.
    pub fn with_whole(
        &self,
        commands: &mut Commands,
        Model { network, mesh, .. }: &Model,
        make: impl FnOnce(&PerShard) -> Vec<Stage>,
    ) -> Vec<Stage> {
        let (size, layout) =
            ((ResourceKind::MASTER_WEIGHTS, size_of::<f32>() as u64), |shard| network.trained_layout(shard));
        let (own, whole_buffers) = self.master_weights.whole_buffers(
            commands,
            size,
            |shard| layout(shard).elements,
            &mesh.shards,
            WholeBuffer::gathered,
        );
        let (whole, joins) = own.joined(commands, size, layout, &network.process_group);
        let stages = insert_collectives(commands, make(&whole), joins);
        insert_collectives(commands, stages, whole_buffers)
    }

    /// The stages of one update. The last outputs an [`UpdateOutcome`].
    pub fn update_stages(
        &self,
        commands: &mut Commands,
        model: &Model,
        Gradients(gradients): &Gradients,
        rates: Rates,
    ) -> Vec<Stage> {
        let norm = commands
            .spawn((Name::new("gradient norm"), Footprint::new(ResourceKind::GRADIENTS, size_of::<f64>() as u64)))
            .id();
        let process_group = &model.mesh.shards;
        let elements = |shard| process_group.share(model.network.trained_layout(shard).elements).count() as u64;
        let mut stages = gradient_norm::stages(model, gradients, norm, self.clock);
        stages.extend(gradients.iter().map(|(shard, gradient)| {
            let (master, moments) = (self.master_weights.get(shard), self.moments.find(shard));
            let rounded = Some(model.trained().get(shard)).filter(|&weights| weights != master);
            Stage::new(UpdateShard {
                settings: self.settings.clone(),
                rates,
                norm,
                clock: self.clock,
                gradient,
                master,
                moments,
                rounded,
                process_group: if model.trained_group().is_alone() {
                    process_group.clone()
                } else {
                    ProcessGroup::default()
                },
            })
            .needs(Access::Read, [norm, self.clock])
            .needs(Access::Write, [master].into_iter().chain(moments).chain(rounded))
            .needs(Access::Consume, [gradient])
            .costs(12 * elements(shard), 0)
            .retry(Retry::BeforeWriting)
        }));
        stages.push(Stage::new(ReportUpdate(norm)).needs(Access::Consume, [norm]));

        // Where every rank keeps all the weights, a shard's new values are gathered while the next shard is updated.
        let keeps_all = model.trained_group().is_alone() && !process_group.is_alone();
        let share = |(shard, _)| {
            WholeBuffer::updated(
                model.trained().get(shard),
                model.network.trained_layout(shard).elements,
                process_group,
            )
        };
        let whole_buffers = if keeps_all { gradients.iter().map(share).collect() } else { Vec::new() };
        insert_collectives(commands, stages, whole_buffers)
    }
}

/// As PyTorch names them.
fn moment_names(settings: &config::Optimizer) -> &'static [&'static str] {
    match settings.kind {
        OptimizerKind::Sgd if settings.momentum == 0.0 => &[],
        OptimizerKind::Sgd => &["momentum_buffer"],
        _ => &["exp_avg", "exp_avg_sq"],
    }
}

/// The stage that creates `resource` as `count` f32 tensors of zeros.
pub(crate) fn zeros(resource: Entity, elements: i64, count: usize) -> Stage {
    Stage::new(CreateZeros { resource, elements, count }).needs(Access::Create, [resource]).retry(Retry::BeforeWriting)
}

struct CreateZeros {
    resource: Entity,
    elements: i64,
    count: usize,
}

struct StartClock(Entity);

struct UpdateShard {
    settings: config::Optimizer,
    rates: Rates,
    norm: Entity,
    clock: Entity,
    gradient: Entity,
    master: Entity,
    moments: Option<Entity>,
    /// The model's weights, if they are a copy of the master weights: in a lower precision, or of every rank's slice.
    rounded: Option<Entity>,
    /// The ranks whose slices make up that copy.
    process_group: ProcessGroup,
}

struct ReportUpdate(Entity);

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(create_zeros)
        .register_kernel(|&StartClock(clock), context| context.create(clock, Contents::of_scalars([0.0])))
        .register_kernel(update_shard)
        .register_kernel(report_update);
}

fn create_zeros(stage: &CreateZeros, context: &mut StageContext<'_>) -> Result<()> {
    // Moments are not used until the first update, so the first token need not wait for their pages.
    let zeros = |_| match stage.count {
        1 => Tensor::zeros(stage.elements, (Kind::Float, context.device())),
        _ => untouched_zeros(stage.elements, context.device()),
    };
    let buffers = Vec::from_iter((0..stage.count).map(zeros));
    context.create(stage.resource, buffers)
}

fn update_shard(stage: &UpdateShard, context: &mut StageContext<'_>) -> Result<()> {
    let (norm, number) = (context.read(stage.norm)?.scalars[0], context.read(stage.clock)?.scalars[0]);
    if !norm.is_finite() {
        return Ok(());
    }
    let (config::Optimizer { kind, betas, eps, momentum, clip_grad_norm, .. }, Rates { lr, weight_decay, .. }) =
        (&stage.settings, stage.rates);
    let gradient_scale = if *clip_grad_norm > 0.0 { (clip_grad_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
    // All memory is allocated before anything is written, so an update that runs out can be repeated.
    let adamw = AdamW { lr, betas: *betas, eps: *eps, weight_decay, number, gradient_scale };
    let adamw = (*kind == OptimizerKind::AdamW).then(|| adamw.prepare(context.device()));
    let (mut master, mut gradient) = (context.tensor_mut(stage.master)?, context.tensor_mut(stage.gradient)?);
    if let (Some(adamw), Some(moments)) = (adamw, stage.moments) {
        adamw.apply(&mut master, &gradient, &mut context.write(moments)?.views()?);
    } else {
        // The gradient is consumed, so it serves as scratch.
        gradient *= gradient_scale;
        if let Some(mut velocity) = stage.moments.map(|resource| context.tensor_mut(resource)).transpose()? {
            velocity *= *momentum;
            velocity += &gradient;
            gradient.copy_(&velocity);
        }
        gradient *= lr;
        master *= 1.0 - lr * weight_decay;
        master -= gradient;
    }
    if let Some(rounded) = stage.rounded {
        let weights = context.tensor_mut(rounded)?;
        stage.process_group.part(&weights).copy_(&master);
    }
    Ok(())
}

fn report_update(&ReportUpdate(norm): &ReportUpdate, context: &mut StageContext<'_>) -> Result<()> {
    let grad_norm = context.read(norm)?.scalars[0];
    context.output(UpdateOutcome { grad_norm, applied: grad_norm.is_finite() });
    Ok(())
}
