//! How a run's ranks divide its models and its batches.

use anyhow::Result;
use tidepool_collective::Grid;
use tidepool_config::{Devices, Run, setting_error};

pub const TENSOR: &str = "devices.tensor_parallel";
pub const GENERATION_TENSOR: &str = "devices.generation_tensor_parallel";
pub const EXPERT: &str = "devices.expert_parallel";
const CONTEXT: &str = "devices.context_parallel";

/// [`Grid::gradient_slices`] for a `run` whose layout may not have been checked yet.
pub fn gradient_slices(run: &Run) -> usize {
    let Devices { ranks, generation_ranks, tensor_parallel, .. } = run.devices;
    ranks.unwrap_or(1).saturating_sub(generation_ranks) / tensor_parallel.max(1)
}

/// How `run` divides its ranks, whose number is written back.
pub fn grid_of(run: &mut Run) -> Result<Grid> {
    let ranks = *run.devices.ranks.get_or_insert(1);
    let Devices {
        generation_ranks: generators, tensor_parallel, context_parallel, expert_parallel, shard_weights, ..
    } = run.devices;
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
    let trainers = ranks - generators;
    let generation_tensor_parallel = run.devices.generation_tensor_parallel.unwrap_or(tensor_parallel);
    require_divisor(TENSOR, tensor_parallel, trainers, "training rank(s)")?;
    for (setting, count) in [(CONTEXT, context_parallel), (EXPERT, expert_parallel)] {
        require_divisor(setting, count, trainers / tensor_parallel, "training rank(s) that hold the same tensors")?;
    }
    if generators > 0 {
        require_divisor(GENERATION_TENSOR, generation_tensor_parallel, generators, "generating rank(s)")?;
    }
    let shards_weights = shard_weights && trainers > tensor_parallel;
    Ok(Grid {
        trainers,
        generators,
        tensor_parallel,
        context_parallel,
        expert_parallel,
        generation_tensor_parallel,
        shards_weights,
    })
}

/// The overrides that choose `grid`, for a run that has the grid `own`.
pub fn layout_settings(grid: Grid, own: Grid) -> Vec<String> {
    let generation = (grid.generators > 0).then(|| format!("{GENERATION_TENSOR}={}", grid.generation_tensor_parallel));
    let training = [
        format!("{TENSOR}={}", grid.tensor_parallel),
        format!("{CONTEXT}={}", grid.context_parallel),
        format!("devices.shard_weights={}", grid.shards_weights),
    ];
    let experts =
        (grid.expert_parallel > 1 || own.expert_parallel > 1).then(|| format!("{EXPERT}={}", grid.expert_parallel));
    training.into_iter().chain(experts).chain(generation).collect()
}

fn require_divisor(setting: &str, count: usize, ranks: usize, what: &str) -> Result<()> {
    if count > 0 && ranks.is_multiple_of(count) {
        return Ok(());
    }
    let choices = alternatives(divisors(ranks));
    Err(setting_error!(setting, "{count} does not divide the {ranks} {what}; use {choices}, or change `devices.ranks`"))
}

pub fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

/// Lists `counts` for a message, as in "1 or 2 or 4".
pub fn alternatives(counts: impl Iterator<Item = usize>) -> String {
    Vec::from_iter(counts.map(|count| count.to_string())).join(" or ")
}
