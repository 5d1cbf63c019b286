//! The settings that change rounding, and that start-up chooses if the config leaves them open.
//!
//! `Run::settled` lists the ones that it chose, so that a later start can tell them from the user's own.

use tidepool_config::Run;

use crate::grid::gradient_slices;

/// Whether layers are recomputed in the backward pass.
pub const RECOMPUTE: &str = "train.recompute";
/// Whether gradients are summed once an update. It is chosen only where several ranks sum their gradients.
pub const REDUCE_ONCE: &str = "train.reduce_once";
/// The CPU threads, which are chosen from the number of cores and of ranks.
pub const THREADS: &str = "devices.threads";

/// The settings that are sizes, each with its path in the config.
pub fn sizes(run: &mut Run) -> [(&'static str, &mut Option<usize>); 6] {
    [
        ("train.micro_batch_tokens", &mut run.train.micro_batch_tokens),
        ("train.vocabulary_slice", &mut run.train.vocabulary_slice),
        ("rollout.decode_slots", &mut run.rollout.decode_slots),
        ("rollout.kv_cache_tokens", &mut run.rollout.kv_cache_tokens),
        ("data.max_prompt_tokens", &mut run.data.max_prompt_tokens),
        ("eval.max_prompt_tokens", &mut run.eval.max_prompt_tokens),
    ]
}

/// Lists in `run.settled` the settings that the user has left open, before they are filled in.
pub fn note_open_settings(run: &mut Run) {
    let mut open = Vec::from_iter(sizes(run).into_iter().filter(|(_, size)| size.is_none()).map(|(name, _)| name));
    if run.train.recompute.is_none() {
        open.push(RECOMPUTE);
    }
    if run.train.reduce_once.is_none() && gradient_slices(run) > 1 {
        open.push(REDUCE_ONCE);
    }
    if run.devices.threads.is_none() {
        open.push(THREADS);
    }
    run.settled.extend(open.into_iter().map(String::from));
    run.settled.sort();
    run.settled.dedup();
}

/// Leaves open again the sizes that an earlier start chose for `run`.
pub fn reopen_sizes(run: &mut Run) {
    let chosen = std::mem::take(&mut run.settled);
    for (name, size) in sizes(run) {
        if chosen.iter().any(|one| one == name) {
            *size = None;
        }
    }
}
