//! The gradients of an update, and when ranks sum them.
//!
//! Each rank keeps one slice of every shard's gradient, but a backward pass gives the whole of it. So, as in FSDP, a
//! pass adds to whole buffers, which are then reduce-scattered into the slices.

use bevy_ecs::prelude::{Commands, Component, Entity};
use tidepool_model::{Model, PerShard, WholeBuffer};
use tidepool_world::{ResourceKind, Stage};

use crate::share::{Share, Turn};
use crate::zeros::zeros;

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// The f32 gradients of one update, which its optimizer stages consume.
#[derive(Component, Debug, Clone)]
pub struct Gradients(pub PerShard);

/// When ranks that hold the same weights sum their gradients.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    /// A shard's whole gradient exists only while the backward pass is near it.
    EachMicroBatch,
    /// Every shard's whole gradient is kept until the update's last micro-batch, as under FSDP's `no_sync`.
    OncePerUpdate,
}

/// What one backward pass adds to.
#[derive(Debug)]
pub struct PassGradients<'a> {
    slices: &'a PerShard,
    /// The whole buffers that last from pass to pass, if there are any.
    kept: Option<&'a PerShard>,
    is_last: bool,
}

impl Gradients {
    /// Spawns gradients for the model entity `owner`, with the stages that create them as zeros.
    pub fn spawn(commands: &mut Commands, owner: Entity, model: &Model) -> (Self, Vec<Stage>) {
        let slices = spawn_slices(commands, owner, model);
        let num_elements = |shard| model.mesh.shards.share(model.network.trained_layout(shard).elements).count() as i64;
        let stages = slices.iter().map(|(shard, slice)| zeros(slice, num_elements(shard))).collect();
        (Self(slices), stages)
    }

    /// Spawns gradients, with the stages that make them the sum of the backward passes of every rank's `share`.
    ///
    /// `make_pass` gives the stages of one pass.
    pub fn accumulate(
        commands: &mut Commands,
        owner: Entity,
        model: &Model,
        reduction: Reduction,
        share: &Share,
        make_pass: impl Fn(&mut Commands, &Turn, &PassGradients<'_>) -> Vec<Stage> + Send + Sync + 'static,
    ) -> (Self, Vec<Stage>) {
        let num_passes = share.num_passes();
        // A single pass is reduced once either way, and holds less without whole buffers that last.
        let keeps_whole = reduction == Reduction::OncePerUpdate && num_passes > 1 && !model.mesh.shards.is_alone();
        let (slices, kept, creations) = if keeps_whole {
            let slices = spawn_slices(commands, owner, model);
            let num_elements = |shard| model.gradient_in_pass(shard).0;
            let num_bytes = |shard| num_elements(shard) as u64 * F32_BYTES;
            let kept = slices.spawn_temporary(commands, ResourceKind::GRADIENTS, num_bytes);
            let stages = kept.iter().map(|(shard, whole)| zeros(whole, num_elements(shard))).collect();
            (slices, Some(kept), stages)
        } else {
            let (Self(slices), stages) = Self::spawn(commands, owner, model);
            (slices, None, stages)
        };
        let gradients = Self(slices.clone());
        let passes = share.stages(commands, move |commands, index, turn| {
            let is_last = index + 1 == num_passes;
            make_pass(commands, turn, &PassGradients { slices: &slices, kept: kept.as_ref(), is_last })
        });
        // A second pass holds all the gradients beside its activations, whenever they were made.
        let is_one_pass = num_passes == 1 && passes.iter().all(|stage| stage.repeats == 1);
        let stages =
            if is_one_pass { create_before_first_use(creations, passes) } else { [creations, passes].concat() };
        (gradients, stages)
    }
}

impl PassGradients<'_> {
    /// The buffers that the pass adds to, and those of them that are summed over the ranks after this pass.
    pub(crate) fn for_pass(&self, commands: &mut Commands, model: &Model) -> (PerShard, Vec<WholeBuffer>) {
        let sliced = |shard| model.gradient_in_pass(shard);
        let Some(kept) = self.kept else {
            return self.slices.whole_buffers(
                commands,
                ResourceKind::GRADIENTS,
                |_| F32_BYTES,
                sliced,
                WholeBuffer::reduced,
            );
        };
        let reduce = |(shard, whole)| {
            let (num_elements, process_group) = sliced(shard);
            WholeBuffer::accumulated(whole, self.slices.get(shard), num_elements, &process_group)
        };
        let whole_buffers = if self.is_last { kept.iter().map(reduce).collect() } else { Vec::new() };
        (kept.clone(), whole_buffers)
    }
}

/// Puts each of `creations` right before the first stage of `pass` that needs what it creates.
///
/// The backward pass then frees a layer's activations as it makes the next layer's gradient, and never holds all of both.
fn create_before_first_use(mut creations: Vec<Stage>, pass: Vec<Stage>) -> Vec<Stage> {
    let mut stages = Vec::with_capacity(creations.len() + pass.len());
    for stage in pass {
        let is_needed =
            |creation: &mut Stage| stage.needs.iter().any(|need| need.resource == creation.needs[0].resource);
        stages.extend(creations.extract_if(.., is_needed));
        stages.push(stage);
    }
    stages.append(&mut creations);
    stages
}

fn spawn_slices(commands: &mut Commands, owner: Entity, model: &Model) -> PerShard {
    PerShard::spawn_sliced(commands, owner, &model.network, ResourceKind::GRADIENTS, 1, &model.mesh.shards)
}
