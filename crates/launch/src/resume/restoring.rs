//! Checks that a checkpoint suits the run, and decides what is taken from it.

use anyhow::{Context, Result};
use tidepool_checkpoint::{Checkpoint, Fingerprints};
use tidepool_config::{Resume, input_error, setting_error};
use tidepool_model::WeightFiles;
use tidepool_systems::Restored;
use tidepool_train::{LossScale, ResolvedOptimizer};

use super::logs;
use crate::checkpoints::run_folder_of;
use crate::inputs::Inputs;
use crate::library::Library;
use crate::models::RunModel;

/// Decides what the run of `inputs` takes from `checkpoint`.
///
/// `is_foreign` says whether `checkpoint` is in another folder than the run's.
pub fn plan_restoring(
    checkpoint: Checkpoint,
    is_foreign: bool,
    inputs: &Inputs,
    fingerprints: &Fingerprints,
    library: &Library,
) -> Result<Restored> {
    let record = &checkpoint.record;
    let name = checkpoint.folder().display();
    let is_branch = is_foreign && matches!(inputs.run.checkpoint.resume, Resume::Branch(_));
    if record.omits_optimizers && !is_branch {
        return Err(input_error!(
            "{name} was saved with `checkpoint.save_optimizer: false`, so the run cannot resume; \
             `--from {name}` with a new `--out` starts a fresh optimizer"
        ));
    }
    let left_out = if is_branch { left_out_of_branch(&checkpoint, inputs, fingerprints, library)? } else { Vec::new() };
    let logged = run_folder_of(checkpoint.folder()).and_then(|folder| logs::logged_metrics(folder, record.step));
    let metrics = match logged {
        Some(line) => line.into_iter().map(|(key, value)| (key, value.as_f64())).collect(),
        None => record.metrics.clone(),
    };
    let metrics = metrics.into_iter().map(|(key, value)| (key, value.unwrap_or(f64::NAN))).collect();
    Ok(Restored { checkpoint, is_foreign, is_branch, left_out, metrics })
}

/// The files that mean something else under the branch's settings.
fn left_out_of_branch(
    checkpoint: &Checkpoint,
    inputs: &Inputs,
    fingerprints: &Fingerprints,
    library: &Library,
) -> Result<Vec<String>> {
    let run = &inputs.run;
    let recorded = checkpoint.run()?;
    let recorded_inputs = checkpoint.fingerprints()?;
    let has_changed = |input: &str| recorded_inputs.get(input) != fingerprints.get(input);
    let mut left_out = Vec::new();
    let recorded_optimizers =
        [Some(&recorded.policy.optimizer), recorded.critic.as_ref().map(|critic| &critic.optimizer)];
    let own_optimizers = [&inputs.optimizers.policy, &inputs.optimizers.critic];
    for ((model, recorded_optimizer), own_optimizer) in
        inputs.models.trained().zip(recorded_optimizers).zip(own_optimizers)
    {
        let (Some(recorded_optimizer), Some(own_optimizer)) = (recorded_optimizer, own_optimizer) else { continue };
        let section = model.section;
        require_same_tensors(checkpoint, model)?;
        left_out.push(LossScale::file_of(section));
        if has_changed(&format!("{section}.lora.adapter")) && model.adapter.is_some() {
            return Err(setting_error!(
                format!("{section}.lora.adapter"),
                "a branch takes its adapters from the checkpoint; start a new run from this one"
            ));
        }
        // This fails if the program no longer has the rule that saved the state.
        let saver = ResolvedOptimizer::new(recorded_optimizer, section, &model.network, &library.optimizers);
        let has_same_state = saver.is_ok_and(|saver| own_optimizer.has_same_state_as(&saver));
        if !run.checkpoint.load_optimizer || checkpoint.record.omits_optimizers || !has_same_state {
            left_out.push(Restored::optimizer_of(section));
        }
    }
    let samples_otherwise = recorded.differences(run)?.iter().any(|difference| {
        ["algorithm.name", "rollout", "rewards", "reward_model", "environment", "data"]
            .iter()
            .any(|section| difference.is_within(section))
    });
    // The seed shuffles the rows, so a waiting group's position would be another row's.
    let has_other_rows = has_changed("data.train") || recorded.seed != run.seed;
    // `sync` decides when a waiting group is due.
    let syncs_otherwise = recorded.sync != run.sync;
    for (file, is_outdated) in [
        (Restored::DATA_POSITION, has_changed("data.train")),
        (Restored::EXPERT_POSITION, has_changed("data.expert")),
        (Restored::BUFFER, samples_otherwise),
        (Restored::WAITING_ROWS, has_changed("data.train")),
        (Restored::WAITING_GROUPS, samples_otherwise || has_other_rows || syncs_otherwise),
        (Restored::NEXT_STEP_METRICS, samples_otherwise),
        (Restored::NEXT_STEP_ROLLOUTS, samples_otherwise),
        (Restored::KL_COEFFICIENT, recorded.algorithm.kl_penalty != run.algorithm.kl_penalty),
        (Restored::SKIPPED_UPDATES, true),
    ] {
        left_out.extend(is_outdated.then(|| file.into()));
    }
    Ok(left_out)
}

fn require_same_tensors(checkpoint: &Checkpoint, RunModel { section, network, .. }: &RunModel) -> Result<()> {
    let name = checkpoint.folder().display();
    let prefix = format!("{section}/");
    if !checkpoint.names().any(|file| file.starts_with(&prefix)) {
        return Ok(());
    }
    let fix = format!("`tidepool export {name} --to DIR` gives a model or an adapter to start a new run from");
    let differs = || input_error!("{name} holds other trained tensors than the `{section}` settings make; {fix}");
    let files =
        WeightFiles::open(&[checkpoint.file(&format!("{prefix}{}", network.trained_file())).ok_or_else(differs)?])?;
    let tensors =
        Vec::from_iter(network.architecture.shards().flat_map(|shard| network.trained_layout(shard).tensors()));
    tensors
        .iter()
        .try_for_each(|(tensor, shape)| files.require(tensor, shape, &fix))
        .with_context(|| format!("cannot branch from {name}"))?;
    if files.names().count() == tensors.len() { Ok(()) } else { Err(differs()) }
}
