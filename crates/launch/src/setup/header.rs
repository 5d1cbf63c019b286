//! What a run says of its data, its optimizer and its objective before it starts.

use anyhow::Result;
use tidepool_algorithm::Objective;
use tidepool_config::{Algorithm, Decay, Difference, Optimizer, Part, Run};

use crate::inputs::{DataSplit, Inputs};
use crate::library::Library;

/// A label and a text for each line.
pub(super) type Lines = Vec<(&'static str, String)>;

/// The lines on the data, the optimizer and the algorithm.
pub(super) fn describe_training(inputs: &Inputs, library: &Library) -> Result<Lines> {
    let run = &inputs.run;
    let mut lines = vec![("data", describe_data(inputs)), ("optimizer", describe_optimizer(&run.policy.optimizer))];
    if let Some(critic) = run.critic.as_ref().filter(|_| inputs.models.critic.is_some()) {
        lines.push(("  of the critic", describe_optimizer(&critic.optimizer)));
    }
    lines.push((
        "algorithm",
        format!("{}, {}", run.algorithm.name, run.algorithm.loss_agg_mode.as_deref().unwrap_or_default()),
    ));
    lines.extend(changed_parts(run, library)?.into_iter().map(|part| ("", part)));
    Ok(lines)
}

/// How completions are sampled. `None` if the run generates none.
pub(super) fn describe_sampling(inputs: &Inputs) -> Option<String> {
    if ![&inputs.training].into_iter().chain(&inputs.held_out).any(DataSplit::generates) {
        return None;
    }
    let rollout = &inputs.run.rollout;
    let top_k = rollout.top_k.map(|top_k| format!(", top-k {top_k}")).unwrap_or_default();
    let min_p = if rollout.min_p > 0.0 { format!(", min-p {}", rollout.min_p) } else { String::new() };
    Some(format!(
        "temperature {}{top_k}, top-p {}{min_p}, stop ids {:?}",
        rollout.temperature,
        rollout.top_p,
        inputs.stop_ids()
    ))
}

fn describe_data(Inputs { run, training, held_out, .. }: &Inputs) -> String {
    let rows = training.dataset.len();
    let steps = run.steps.saturating_sub(run.data.start_step);
    let epochs = steps as f64 * run.groups_per_step() as f64 / rows as f64;
    let held_out = held_out.as_ref().map(|split| format!("; {} rows held out", split.dataset.len()));
    format!("{rows} rows, {epochs:.2} epochs in {steps} steps{}", held_out.unwrap_or_default())
}

fn describe_optimizer(optimizer: &Optimizer) -> String {
    let schedule = &optimizer.schedule;
    let mut text = format!("{}, lr {:e}", optimizer.kind, optimizer.peak_lr());
    if schedule.warmup_steps.is_some() || schedule.warmup_ratio.is_some() {
        text += ", with a warm-up";
    }
    if schedule.decay != Decay::Constant {
        text += &format!(", {:?} decay", schedule.decay);
    }
    let group_kinds = optimizer.groups.iter().map(|group| group.kind.as_ref().unwrap_or(&optimizer.kind).name());
    if !optimizer.groups.is_empty() {
        text += &format!("; groups with {}", Vec::from_iter(group_kinds).join(", "));
    }
    text
}

/// Each part that is not as the preset has it, with the arguments that are not its defaults.
fn changed_parts(run: &Run, library: &Library) -> Result<Vec<String>> {
    let mut preset = run.clone();
    preset.algorithm = Algorithm::default();
    preset.algorithm.name.clone_from(&run.algorithm.name);
    // The defaults are filled in even if they do not suit the rest of the run.
    let _ = Objective::resolve(&mut preset, &library.algorithms);

    let mut without_arguments = run.clone();
    for part in without_arguments.algorithm.parts_mut().into_iter().flatten() {
        *part = Part::named(&part.name);
    }
    let _ = Objective::resolve(&mut without_arguments, &library.algorithms);
    let differences = without_arguments.differences(run)?;

    let mut changed = Vec::new();
    for ((setting, part), (_, usual)) in run.algorithm.parts().into_iter().zip(preset.algorithm.parts()) {
        let Some(part) = part else { continue };
        let arguments = format!("algorithm.{setting}.args");
        let describe = |Difference { path, new, .. }: &Difference| match path.strip_prefix(&arguments) {
            Some("") => Some(new.trim_matches(['(', ')']).to_owned()),
            name => Some(format!("{}: {new}", name?.strip_prefix('.')?)),
        };
        let arguments = Vec::from_iter(differences.iter().filter_map(describe));
        if !arguments.is_empty() {
            changed.push(format!("{setting}: {} ({})", part.name, arguments.join(", ")));
        } else if usual.is_none_or(|usual| usual.name != part.name) {
            changed.push(format!("{setting}: {}", part.name));
        }
    }
    Ok(changed)
}
