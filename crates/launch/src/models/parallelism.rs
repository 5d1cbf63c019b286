//! The layouts of ranks that a run's models can be divided among.

use std::cmp::Reverse;

use anyhow::Result;
use tidepool_collective::Grid;
use tidepool_config::{Run, setting_error};

use super::gather::Models;
use super::model::RunModel;
use super::quantization::check_quantization;
use crate::grid::{EXPERT, GENERATION_TENSOR, TENSOR, alternatives, divisors};

/// Refuses a `grid` that does not divide `models`, or whose generating ranks could not keep in step.
pub fn check_grid(grid: Grid, run: &Run, models: &Models) -> Result<()> {
    let has_generating_ranks = grid.generators > 0;
    check_quantization(grid, run, models)?;
    require_split(TENSOR, grid.tensor_parallel, grid.trainers, &training_models(run, models))?;
    require_divided_experts(grid, models)?;
    if has_generating_ranks {
        let generating = Vec::from_iter([&models.policy].into_iter().chain(&models.reward_model));
        require_split(GENERATION_TENSOR, grid.generation_tensor_parallel, grid.generators, &generating)?;
    }
    if run.has_episodes() && grid.generation_tensor_parallel > 1 && (has_generating_ranks || !run.has_remote_engine()) {
        return Err(setting_error!(
            if has_generating_ranks { GENERATION_TENSOR } else { TENSOR },
            "episodes cannot be played on a split model; give them `devices.generation_ranks` with \
             `{GENERATION_TENSOR}: 1`"
        ));
    }
    Ok(())
}

/// The ways in which the trainers of `grid` can divide `models`, those with the least traffic first.
pub fn training_layouts(grid: Grid, run: &Run, models: &Models) -> Vec<Grid> {
    // Tensors and experts are divided within a machine, where the links are fast.
    const MOST_IN_A_MACHINE: usize = 8;
    let mut all = Vec::new();
    for tensor_parallel in divisors(grid.trainers).filter(|&count| count <= MOST_IN_A_MACHINE) {
        let generation_tensor_parallel =
            if grid.generators > 0 { grid.generation_tensor_parallel } else { tensor_parallel };
        for context_parallel in divisors(grid.trainers / tensor_parallel) {
            let sharding = [false, true].into_iter().filter(|&shards| !shards || grid.trainers > tensor_parallel);
            let layout = Grid { tensor_parallel, context_parallel, generation_tensor_parallel, ..grid };
            let ranks = divisors(grid.trainers / tensor_parallel);
            for expert_parallel in ranks.filter(|count| count * tensor_parallel <= MOST_IN_A_MACHINE) {
                all.extend(sharding.clone().map(|shards_weights| Grid { expert_parallel, shards_weights, ..layout }));
            }
        }
    }
    all.retain(|&layout| check_grid(layout, run, models).is_ok());
    // Experts that stay where they are need not be gathered, nor their gradients summed.
    all.sort_by_key(|one| {
        (one.context_parallel, one.tensor_parallel, one.shards_weights, Reverse(one.expert_parallel))
    });
    all
}

fn training_models<'a>(run: &Run, models: &'a Models) -> Vec<&'a RunModel> {
    let reward_model = models.reward_model.as_ref().filter(|_| !run.has_remote_engine());
    models.trained().chain(&models.teacher).chain(reward_model).collect()
}

fn require_divided_experts(grid: Grid, models: &Models) -> Result<()> {
    let count = grid.expert_parallel;
    let mixtures = models.trained().chain(&models.teacher);
    let totals =
        Vec::from_iter(mixtures.filter_map(|model| Some(model.network.architecture.expert_counts?.total as usize)));
    if count > 1 && totals.is_empty() {
        return Err(setting_error!(EXPERT, "no model of this run is a mixture of experts; remove it"));
    }
    let Some(total) = totals.iter().find(|total| !total.is_multiple_of(count)) else { return Ok(()) };
    let fitting =
        divisors(grid.gradient_slices()).filter(|&count| totals.iter().all(|total| total.is_multiple_of(count)));
    Err(setting_error!(
        EXPERT,
        "{count} ranks cannot have equal shares of {total} experts; use {}",
        alternatives(fitting)
    ))
}

fn require_split(setting: &str, count: usize, ranks: usize, models: &[&RunModel]) -> Result<()> {
    let Some(model) = models.iter().find(|model| !model.network.divides_among(count)) else { return Ok(()) };
    let fitting = divisors(ranks).filter(|&count| models.iter().all(|model| model.network.divides_among(count)));
    let architecture = &model.network.architecture;
    let counts = architecture.split_counts();
    let parts = match model.network.indivisible_parameter(count) {
        Some(parameter) if counts.iter().all(|(size, _)| size % count as i64 == 0) => {
            format!("`{}` of shape {:?}", parameter.name, parameter.shape)
        }
        _ => {
            let named = Vec::from_iter(counts.iter().map(|(size, what)| format!("{size} {what}")));
            format!("{} and {} tokens", named.join(", "), architecture.outline.vocab_size)
        }
    };
    let section = model.section;
    Err(setting_error!(
        setting,
        "{count} ranks cannot split the {section}'s {parts}; on {ranks} ranks, use {}",
        alternatives(fitting)
    ))
}
