//! The stages that complete an update's gradient and take its norm, over all the ranks that hold a part of it.

use std::ops::Range;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Kind, Tensor};
use tidepool_collective::Team;
use tidepool_device::{Contents, RegisterKernel, StageContext};
use tidepool_model::{Model, PerShard};
use tidepool_world::{Access, Stage};

/// Squares are summed in f32 over runs this long, and in f64 across them.
const RUN: i64 = 1 << 14;

/// The norm's resource holds a sum of squares on the device, until [`FinishNorm`] leaves the norm as its one scalar.
struct StartNorm(Entity);

struct AddToNorm {
    gradient: Entity,
    norm: Entity,
    /// The elements of which each member of `team` has only its share.
    partial: Vec<Range<i64>>,
    team: Team,
}

struct FinishNorm {
    norm: Entity,
    clock: Entity,
    teams: [Team; 2],
}

/// They create `norm`, and advance `clock` if it is finite.
pub(crate) fn stages(model: &Model, gradients: &PerShard, norm: Entity, clock: Entity) -> Vec<Stage> {
    let (slicing, splitting) = (&model.mesh.shards, &model.network.team);
    let add = gradients.iter().map(|(shard, gradient)| {
        let layout = model.network.trained_layout(shard);
        let slice = slicing.share(layout.elements);
        let partial = Vec::from_iter(layout.unsplit(&slice).filter(|_| !splitting.is_alone()));
        let [elements, copied] = [slice.end - slice.start, partial.iter().map(|range| range.end - range.start).sum()]
            .map(|count| count as u64);
        let access = if partial.is_empty() { Access::Read } else { Access::Write };
        Stage::new(AddToNorm { gradient, norm, partial, team: splitting.clone() })
            .needs(access, [gradient])
            .needs(Access::Write, [norm])
            .costs(2 * elements, 64 * (elements / RUN as u64 + 1) + copied * size_of::<f32>() as u64)
    });
    let finish = Stage::new(FinishNorm { norm, clock, teams: [slicing.clone(), splitting.clone()] });
    let start = Stage::new(StartNorm(norm)).needs(Access::Create, [norm]);
    [start].into_iter().chain(add).chain([finish.needs(Access::Write, [norm, clock])]).collect()
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(|&StartNorm(norm), context| {
        context.create(norm, Tensor::zeros([], (Kind::Double, context.device())))
    })
    .register_kernel(add_to_norm)
    .register_kernel(finish_norm);
}

fn add_to_norm(AddToNorm { gradient, norm, partial, team }: &AddToNorm, context: &mut StageContext<'_>) -> Result<()> {
    let mut squares = context.tensor_mut(*norm)?;
    if partial.is_empty() {
        squares += sum_of_squares(&context.tensor(*gradient)?);
        return Ok(());
    }
    let gradient = context.tensor_mut(*gradient)?;
    let mut parts =
        Vec::from_iter(partial.iter().map(|range| gradient.narrow(0, range.start, range.end - range.start)));
    let totals = team.sum("add up gradients", Tensor::cat(&parts, 0))?;
    // Every member now has these, and the norm counts them once.
    parts.iter_mut().for_each(|part| drop(part.zero_()));
    squares += sum_of_squares(&gradient) + sum_of_squares(&totals) / team.size() as f64;
    let totals = totals.split_with_sizes(Vec::from_iter(partial.iter().map(|range| range.end - range.start)), 0);
    parts.iter_mut().zip(totals).for_each(|(part, total)| part.copy_(&total));
    Ok(())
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
    stage.teams.iter().try_for_each(|team| team.all_reduce("take the gradient's norm", &squares))?;
    let norm = squares.double_value(&[0]).sqrt();
    *context.write(stage.norm)? = Contents::of_scalars([norm]);
    if norm.is_finite() {
        context.write(stage.clock)?.scalars[0] += 1.0;
    }
    Ok(())
}
