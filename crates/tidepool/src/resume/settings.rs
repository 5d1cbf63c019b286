//! Which settings a resumed run takes over, and which it may change.

use anyhow::Result;
use tidepool_checkpoint::Fingerprints;
use tidepool_config::{Difference, Precision, Run};

/// They do not change what is being learned, or they are what a person tunes as a run goes.
const MAY_CHANGE: &[&str] = &[
    "steps",
    "time_limit_minutes",
    "policy.optimizer.lr",
    "data.max_prompt_tokens",
    "rollout.decode_slots",
    "rollout.kv_cache_tokens",
    "train.micro_batch_tokens",
    "train.vocabulary_slice",
    "train.recompute",
    "train.max_skipped_updates",
    "devices",
    "checkpoint",
    "eval",
    "log",
];

/// Gives the settings that `run` leaves open the values that were settled for `recorded`.
pub fn inherit(run: &mut Run, recorded: &Run) {
    if run.policy.precision == Precision::Auto {
        run.policy.precision = recorded.policy.precision;
    }
    if run.policy.model == recorded.policy.model && run.policy.revision.as_deref().is_none_or(|name| name == "main") {
        run.policy.revision.clone_from(&recorded.policy.revision);
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    run.devices.threads = run.devices.threads.or(recorded.devices.threads.filter(|&threads| threads <= cores));
    run.train.recompute = run.train.recompute.or(recorded.train.recompute);
    for (size, settled) in sizes(run).into_iter().zip(sizes(&mut recorded.clone())) {
        *size = size.or(*settled);
    }
}

/// Opens again the shapes that were settled for `recorded`, since they no longer suit.
pub fn unsettle(run: &mut Run, recorded: &Run) {
    run.train.recompute.take_if(|recompute| Some(*recompute) == recorded.train.recompute);
    for (size, settled) in sizes(run).into_iter().zip(sizes(&mut recorded.clone())) {
        size.take_if(|size| Some(*size) == *settled);
    }
}

fn sizes(run: &mut Run) -> [&mut Option<usize>; 6] {
    [
        &mut run.train.micro_batch_tokens,
        &mut run.train.vocabulary_slice,
        &mut run.rollout.decode_slots,
        &mut run.rollout.kv_cache_tokens,
        &mut run.data.max_prompt_tokens,
        &mut run.eval.max_prompt_tokens,
    ]
}

/// Whether a resumed run may differ so. Where an input lies may change, because its contents are compared.
pub fn may_change(difference: &Difference, fingerprints: &Fingerprints) -> bool {
    let is_location =
        difference.path.ends_with(".revision") || fingerprints.keys().any(|input| difference.is_within(input));
    is_location || MAY_CHANGE.iter().any(|setting| difference.is_within(setting))
}

/// The settings in which `run` differs from `recorded`, but for where it starts.
pub fn differences(recorded: &Run, run: &Run) -> Result<Vec<Difference>> {
    let mut all = recorded.differences(run)?;
    all.retain(|difference| !difference.is_within("checkpoint.resume"));
    Ok(all)
}

/// The settings that name an input whose contents have changed, or that only one side has.
pub fn drifted<'a>(recorded: &'a Fingerprints, current: &'a Fingerprints) -> Vec<&'a str> {
    let mut names: Vec<_> = recorded
        .keys()
        .chain(current.keys())
        .filter(|&name| recorded.get(name) != current.get(name))
        .map(String::as_str)
        .collect();
    names.sort_unstable();
    names.dedup();
    names
}
