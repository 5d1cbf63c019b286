//! The stages that complete an update's gradient and take its norm, over all the ranks that hold a part of it.

use std::ops::Range;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Kind, Tensor};
use tidepool_collective::ProcessGroup;
use tidepool_device::{Contents, RegisterKernel, StageContext};
use tidepool_model::{Model, PerShard};
use tidepool_torch::catch;
use tidepool_world::{Access, Retry, Stage};

use crate::loss_scale::LossScale;

/// Squares are summed in f32 over runs this long, and in f64 across them.
const RUN: i64 = 1 << 14;

/// What [`FinishNorm`] leaves in the norm's resource.
pub(super) struct GradientNorm {
    /// Without any loss scale.
    pub norm: f64,
    pub loss_scale: f64,
}

impl GradientNorm {
    pub fn read(resource: Entity, context: &StageContext<'_>) -> Result<Self> {
        let scalars = &context.read(resource)?.scalars;
        Ok(Self { norm: scalars[0], loss_scale: scalars[1] })
    }
}

/// The norm's resource holds a sum of squares on the device, until [`FinishNorm`].
struct StartNorm(Entity);

/// Sums the gradients of the parameters that tensor parallelism does not split. Every rank of `process_group` holds
/// those whole, and has computed a share of their gradients.
struct SumUnsplit {
    gradient: Entity,
    unsplit: Vec<Range<i64>>,
    process_group: ProcessGroup,
}

struct AddToNorm {
    gradient: Entity,
    norm: Entity,
    /// The elements that `num_copies` ranks have alike, and that the norm counts once.
    unsplit: Vec<Range<i64>>,
    num_copies: usize,
}

struct FinishNorm {
    norm: Entity,
    update_count: Entity,
    loss_scale: Option<LossScale>,
    process_groups: [ProcessGroup; 2],
}

/// The stages that create `norm`, and advance `update_count` if the norm is finite.
pub(super) fn stages(
    model: &Model,
    gradients: &PerShard,
    norm: Entity,
    update_count: Entity,
    loss_scale: Option<LossScale>,
) -> Vec<Stage> {
    // FSDP slices each flat buffer, and tensor parallelism splits each tensor.
    let slicing = &model.mesh.shards;
    let splitting = &model.network.process_group;
    let mut stages = vec![Stage::new(StartNorm(norm)).needs(Access::Create, [norm]).retry(Retry::BeforeWriting)];
    for (shard, gradient) in gradients.iter() {
        let layout = model.network.trained_layout(shard);
        let slice = slicing.share(layout.elements);
        let num_elements = (slice.end - slice.start) as u64;
        let unsplit = Vec::from_iter(layout.unsplit(&slice).filter(|_| !splitting.is_alone()));
        let num_unsplit: i64 = unsplit.iter().map(|range| range.end - range.start).sum();
        let copy_bytes = num_unsplit as u64 * size_of::<f32>() as u64;
        if !unsplit.is_empty() {
            let sum = Stage::new(SumUnsplit { gradient, unsplit: unsplit.clone(), process_group: splitting.clone() });
            stages.push(sum.needs(Access::Write, [gradient]).costs(0, copy_bytes).retry(Retry::BeforeWriting));
        }
        let access = if unsplit.is_empty() { Access::Read } else { Access::Write };
        let add = Stage::new(AddToNorm { gradient, norm, unsplit, num_copies: splitting.size() })
            .needs(access, [gradient])
            .needs(Access::Write, [norm])
            .costs(2 * num_elements, 64 * (num_elements / RUN as u64 + 1) + copy_bytes);
        // It leaves the gradient as it found it, and changes the norm only after its last allocation.
        stages.push(add.retry(Retry::Always));
    }
    let finish =
        Stage::new(FinishNorm { norm, update_count, loss_scale, process_groups: [slicing.clone(), splitting.clone()] });
    stages
        .push(finish.needs(Access::Write, [norm, update_count].into_iter().chain(loss_scale.map(LossScale::resource))));
    stages
}

pub(super) fn register_kernels(app: &mut App) {
    app.register_kernel(|&StartNorm(norm), context| {
        context.create(norm, Tensor::zeros([], (Kind::Double, context.device())))
    })
    .register_kernel(sum_unsplit)
    .register_kernel(add_to_norm)
    .register_kernel(finish_norm);
}

fn sum_unsplit(
    SumUnsplit { gradient, unsplit, process_group }: &SumUnsplit,
    context: &mut StageContext<'_>,
) -> Result<()> {
    let totals = Tensor::cat(&views(&context.tensor(*gradient)?, unsplit), 0);
    let gradient = context.tensor_mut(*gradient)?;
    process_group.all_reduce("add up gradients", &totals)?;
    scatter(&totals, &mut views(&gradient, unsplit));
    Ok(())
}

fn add_to_norm(stage: &AddToNorm, context: &mut StageContext<'_>) -> Result<()> {
    let added = if stage.unsplit.is_empty() {
        sum_of_squares(&context.tensor(stage.gradient)?)
    } else {
        let gradient = context.tensor_mut(stage.gradient)?;
        let mut parts = views(&gradient, &stage.unsplit);
        let unsplit = Tensor::cat(&parts, 0);
        // Zeros take those parts out of the first sum. They are put back even if it runs out of memory.
        parts.iter_mut().for_each(|part| drop(part.zero_()));
        let added = catch(|| Ok(sum_of_squares(&gradient) + sum_of_squares(&unsplit) / stage.num_copies as f64));
        scatter(&unsplit, &mut parts);
        added?
    };
    let mut squares = context.tensor_mut(stage.norm)?;
    squares += added;
    Ok(())
}

fn views(flat: &Tensor, ranges: &[Range<i64>]) -> Vec<Tensor> {
    ranges.iter().map(|range| flat.narrow(0, range.start, range.end - range.start)).collect()
}

/// The inverse of concatenating `parts`.
fn scatter(joined: &Tensor, parts: &mut [Tensor]) {
    let lengths = Vec::from_iter(parts.iter().map(|part| part.numel() as i64));
    for (part, values) in parts.iter_mut().zip(joined.split_with_sizes(lengths, 0)) {
        part.copy_(&values);
    }
}

fn sum_of_squares(flat: &Tensor) -> Tensor {
    let rest = flat.numel() as i64 % RUN;
    let parts = flat.split_with_sizes([flat.numel() as i64 - rest, rest], 0);
    let of_runs = |runs: Tensor| runs.linalg_norm(2, 1, false, None).to_kind(Kind::Double).square().sum(Kind::Double);
    of_runs(parts[0].view([-1, RUN])) + of_runs(parts[1].unsqueeze(0))
}

fn finish_norm(stage: &FinishNorm, context: &mut StageContext<'_>) -> Result<()> {
    // Every rank gets the same norm, so all clip alike, and all skip if one must.
    let squares = context.tensor_mut(stage.norm)?.view(-1);
    for process_group in &stage.process_groups {
        process_group.all_reduce("take the gradient's norm", &squares)?;
    }
    let scale = LossScale::value(stage.loss_scale, context)?;
    let norm = squares.double_value(&[0]).sqrt() / scale;
    *context.write(stage.norm)? = Contents::of_scalars([norm, scale]);
    if let Some(loss_scale) = stage.loss_scale {
        loss_scale.adapt(norm * scale, context)?;
    }
    if norm.is_finite() {
        context.write(stage.update_count)?.scalars[0] += 1.0;
    }
    Ok(())
}
