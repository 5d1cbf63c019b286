//! How a run's ranks divide its models and its batches.

use anyhow::Result;
use tidepool_collective::Grid;
use tidepool_config::{Devices, Run, setting_error};

use crate::models::{Member, Models};

const TENSOR: &str = "devices.tensor_parallel";
const GENERATION_TENSOR: &str = "devices.generation_tensor_parallel";
const CONTEXT: &str = "devices.context_parallel";

/// [`Grid::gradient_slices`] for a `run` whose layout may not have been checked yet.
pub fn gradient_slices(run: &Run) -> usize {
    let Devices { ranks, generation_ranks, tensor_parallel, .. } = run.devices;
    ranks.unwrap_or(1).saturating_sub(generation_ranks) / tensor_parallel.max(1)
}

/// How `run` divides its ranks, whose number is written back.
pub fn grid_of(run: &mut Run) -> Result<Grid> {
    let ranks = *run.devices.ranks.get_or_insert(1);
    let Devices { generation_ranks: generators, tensor_parallel, context_parallel, shard_weights, .. } = run.devices;
    if generators >= ranks {
        return Err(setting_error!(
            "devices.generation_ranks",
            "{generators} of {ranks} rank(s) leaves none to train; raise `devices.ranks`"
        ));
    } else if generators == 0 && run.devices.generation_tensor_parallel.is_some() {
        return Err(setting_error!(
            GENERATION_TENSOR,
            "no rank only generates; remove it, or set `devices.generation_ranks`"
        ));
    }
    let (trainers, generation_tensor_parallel) =
        (ranks - generators, run.devices.generation_tensor_parallel.unwrap_or(tensor_parallel));
    require_divisor(TENSOR, tensor_parallel, trainers, "training rank(s)")?;
    require_divisor(
        CONTEXT,
        context_parallel,
        trainers / tensor_parallel,
        "training rank(s) that hold the same tensors",
    )?;
    if generators > 0 {
        require_divisor(GENERATION_TENSOR, generation_tensor_parallel, generators, "generating rank(s)")?;
    }
    let shards_weights = shard_weights && trainers > tensor_parallel;
    Ok(Grid { trainers, generators, tensor_parallel, context_parallel, generation_tensor_parallel, shards_weights })
}

/// Refuses a `grid` that does not divide `models`, or whose generating ranks could not keep in step.
pub fn check_grid(grid: Grid, run: &Run, models: &Models) -> Result<()> {
    let is_apart = grid.generators > 0;
    require_split(TENSOR, grid.tensor_parallel, grid.trainers, &training_models(run, models))?;
    if is_apart {
        let members = Vec::from_iter([&models.policy].into_iter().chain(&models.reward_model));
        require_split(GENERATION_TENSOR, grid.generation_tensor_parallel, grid.generators, &members)?;
    }
    if run.environment.is_some() && grid.generation_tensor_parallel > 1 && (is_apart || !run.has_remote_engine()) {
        return Err(setting_error!(
            if is_apart { GENERATION_TENSOR } else { TENSOR },
            "episodes cannot be played on a split model; give them `devices.generation_ranks` with `{GENERATION_TENSOR}: 1`"
        ));
    }
    Ok(())
}

/// The ways in which the trainers of `grid` can divide `models`, those with the least traffic first.
pub fn training_layouts(grid: Grid, run: &Run, models: &Models) -> Vec<Grid> {
    // Tensors are split within a machine, where the links are fast.
    const MOST_TENSOR_PARALLEL: usize = 8;
    let mut all = Vec::new();
    for tensor_parallel in divisors(grid.trainers).filter(|&count| count <= MOST_TENSOR_PARALLEL) {
        let generation_tensor_parallel =
            if grid.generators > 0 { grid.generation_tensor_parallel } else { tensor_parallel };
        for context_parallel in divisors(grid.trainers / tensor_parallel) {
            let sharding = [false, true].into_iter().filter(|&shards| !shards || grid.trainers > tensor_parallel);
            let layout = Grid { tensor_parallel, context_parallel, generation_tensor_parallel, ..grid };
            all.extend(sharding.map(|shards_weights| Grid { shards_weights, ..layout }));
        }
    }
    all.retain(|&layout| check_grid(layout, run, models).is_ok());
    all.sort_by_key(|layout| (layout.context_parallel, layout.tensor_parallel, layout.shards_weights));
    all
}

/// The settings that choose `grid`, as overrides.
pub fn layout_settings(grid: Grid) -> Vec<String> {
    let generation = (grid.generators > 0).then(|| format!("{GENERATION_TENSOR}={}", grid.generation_tensor_parallel));
    let training = [
        format!("{TENSOR}={}", grid.tensor_parallel),
        format!("{CONTEXT}={}", grid.context_parallel),
        format!("devices.shard_weights={}", grid.shards_weights),
    ];
    training.into_iter().chain(generation).collect()
}

fn training_models<'a>(run: &Run, models: &'a Models) -> Vec<&'a Member> {
    let judge = models.reward_model.as_ref().filter(|_| !run.has_remote_engine());
    models.trained().chain(&models.teacher).chain(judge).collect()
}

fn require_split(setting: &str, count: usize, ranks: usize, members: &[&Member]) -> Result<()> {
    let Some(member) = members.iter().find(|member| !member.network.divides_among(count)) else { return Ok(()) };
    let fitting = divisors(ranks).filter(|&count| members.iter().all(|member| member.network.divides_among(count)));
    let (shape, section) = (&member.network.architecture, member.section);
    Err(setting_error!(
        setting,
        "{count} ranks cannot split the {section}'s {} key-value head(s), {} MLP columns and {} tokens; on {ranks} ranks, use {}",
        shape.num_key_value_heads,
        shape.intermediate_size,
        shape.vocab_size,
        alternatives(fitting)
    ))
}

fn require_divisor(setting: &str, count: usize, ranks: usize, what: &str) -> Result<()> {
    if count > 0 && ranks.is_multiple_of(count) {
        return Ok(());
    }
    let choices = alternatives(divisors(ranks));
    Err(setting_error!(setting, "{count} does not divide the {ranks} {what}; use {choices}, or change `devices.ranks`"))
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

fn alternatives(counts: impl Iterator<Item = usize>) -> String {
    Vec::from_iter(counts.map(|count| count.to_string())).join(" or ")
}
