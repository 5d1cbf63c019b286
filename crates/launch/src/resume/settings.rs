//! Which settings a resumed run takes over, and which it may change.

use anyhow::Result;
use tidepool_algorithm::Objective;
use tidepool_checkpoint::Fingerprints;
use tidepool_config::{Difference, Optimizer, Precision, Run};
use tidepool_reward::Rewards;

use crate::grid::gradient_slices;
use crate::inputs::CODE_SUFFIX;
use crate::inputs::fill_in_optimizer_args;
use crate::library::Library;
use crate::open_settings::{RECOMPUTE, REDUCE_ONCE, THREADS, note_open_settings, sizes};

/// The settings that a resumed run may change: what a person tunes as a run goes, or has to change to fit another
/// machine.
const MAY_CHANGE: &[&str] = &[
    "steps",
    "time_limit_minutes",
    "policy.optimizer.lr",
    "policy.optimizer.schedule",
    "critic.optimizer.lr",
    "critic.optimizer.schedule",
    "critic.evaluate",
    "data.max_prompt_tokens",
    "rollout.decode_slots",
    "rollout.kv_cache_tokens",
    "train.vocabulary_slice",
    "train.reduce_once",
    "train.max_skipped_updates",
    "agent.timeout_s",
    "agent.concurrency",
    "devices",
    "vllm",
    "rollout.engine",
    "sync",
    "checkpoint",
    "eval",
    "log",
];
/// The endings of settings that may change in whichever section they are.
const MAY_CHANGE_ENDINGS: [&str; 9] = [
    "micro_batch_tokens",
    "micro_batch_rows",
    ".recompute",
    ".revision",
    ".max_failure_rate",
    ".args.timeout_s",
    ".args.workers",
    ".args.retries",
    ".args.url",
];

/// Fills in the settings that have been added since `recorded` was written, so that they do not count as changed.
pub fn with_current_defaults(mut recorded: Run, library: &Library) -> Run {
    if gradient_slices(&recorded) > 1 {
        // A run that does not say was begun when gradients were always summed after each micro-batch.
        recorded.train.reduce_once.get_or_insert(false);
    }
    if recorded.policy.load_vision_tower.is_none() {
        // A run that does not say was begun when models took no images, and a column of them was like any other.
        recorded.policy.load_vision_tower = Some(false);
        recorded.data.image_column = Some(String::new());
    }
    fill_in_optimizer_args(&mut recorded, library);
    let mut resolved = recorded.clone();
    // A part that is not registered now shows up as a difference.
    if Objective::resolve(&mut resolved, &library.algorithms).is_ok()
        && library.build_plugins(&mut resolved.plugins).is_ok()
        && Rewards::build(&library.rewards, &mut resolved.rewards).is_ok()
    {
        // A run that recorded no label for a reward logged it under its name.
        for (reward, earlier) in resolved.rewards.iter_mut().zip(&recorded.rewards) {
            if earlier.label.is_none() && reward.label.is_some() {
                reward.label = Some(reward.name.clone());
            }
        }
        recorded = resolved;
    }
    recorded
}

/// Gives the settings that `run` leaves open the values that were settled for `recorded`.
pub fn inherit(run: &mut Run, recorded: &Run) {
    let mut recorded = recorded.clone();
    if run.policy.precision == Precision::Auto {
        run.policy.precision = recorded.policy.precision;
    }
    for (_, model, revision) in
        run.models_mut().into_iter().filter(|(.., revision)| revision.as_deref().is_none_or(|name| name == "main"))
    {
        if let Some((.., pinned)) = recorded.models_mut().into_iter().find(|(_, other, _)| *other == model) {
            revision.clone_from(pinned);
        }
    }
    for ((_, sources), (_, earlier)) in run.data.lists_mut().into_iter().zip(recorded.data.lists()) {
        for (source, earlier) in sources.iter_mut().zip(earlier).filter(|(source, earlier)| source.path == earlier.path)
        {
            source.revision = source.revision.take().filter(|name| name != "main").or_else(|| earlier.revision.clone());
        }
    }
    for (reward, earlier) in run.rewards.iter_mut().zip(&recorded.rewards) {
        if reward.label.is_none() && earlier.label.as_ref() == Some(&reward.name) {
            reward.label.clone_from(&earlier.label);
        }
    }
    if let (Some(agent), Some(earlier)) = (&mut run.agent, &recorded.agent) {
        agent.max_context = agent.max_context.or(earlier.max_context);
    }
    run.data.template_date = run.data.template_date.take().or_else(|| recorded.data.template_date.clone());
    let has_same_ranks = run.devices.ranks.unwrap_or(1) == recorded.devices.ranks.unwrap_or(1);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // The run's own config.ron states the threads that were chosen, which suit only as many ranks.
    let were_chosen = run.settled.iter().any(|name| name == THREADS);
    run.devices.threads.take_if(|threads| were_chosen && Some(*threads) == recorded.devices.threads);
    reopen_reduction(run, &recorded);
    note_open_settings(run);
    run.devices.threads =
        run.devices.threads.or(recorded.devices.threads.filter(|&threads| threads <= cores && has_same_ranks));
    run.train.recompute = run.train.recompute.or(recorded.train.recompute);
    // Another number of ranks rounds differently anyway, and may have more room or less.
    if gradient_slices(run) == gradient_slices(&recorded) {
        run.train.reduce_once = run.train.reduce_once.or(recorded.train.reduce_once);
    }
    for ((_, size), (_, settled)) in sizes(run).into_iter().zip(sizes(&mut recorded)) {
        *size = size.or(*settled);
    }
    if run.checkpoint.keep_schedule {
        let warmup = recorded.critic.as_ref().map_or(0, |critic| critic.warmup_steps);
        keep_schedule(&mut run.policy.optimizer, &recorded.policy.optimizer, recorded.steps.saturating_sub(warmup));
        if let Some(critic) = &recorded.critic {
            keep_schedule(&mut run.critic.get_or_insert_default().optimizer, &critic.optimizer, recorded.steps);
        }
    }
}

/// Leaves `train.reduce_once` open again if it only repeats what start-up chose for `recorded`.
fn reopen_reduction(run: &mut Run, recorded: &Run) {
    if run.settled.iter().any(|name| name == REDUCE_ONCE) && run.train.reduce_once == recorded.train.reduce_once {
        run.train.reduce_once = None;
    }
}

fn keep_schedule(optimizer: &mut Optimizer, recorded: &Optimizer, steps: u64) {
    optimizer.lr = recorded.lr;
    optimizer.schedule = recorded.schedule.clone();
    let schedule = &mut optimizer.schedule;
    if *schedule != Default::default() {
        schedule.decay_steps =
            schedule.decay_steps.or(Some(steps).filter(|&end| end > schedule.warmup_steps.unwrap_or(0)));
    }
}

/// Opens again the shapes that start-up chose for `recorded`, since they no longer suit. The user's own stay.
pub fn reopen_inherited_shapes(run: &mut Run, recorded: &Run) {
    reopen_reduction(run, recorded);
    let chosen = run.settled.clone();
    let was_chosen = |name: &str| chosen.iter().any(|one| one == name);
    run.train.recompute.take_if(|recompute| was_chosen(RECOMPUTE) && Some(*recompute) == recorded.train.recompute);
    for ((name, size), (_, settled)) in sizes(run).into_iter().zip(sizes(&mut recorded.clone())) {
        size.take_if(|size| was_chosen(name) && Some(*size) == *settled);
    }
}

/// Whether a resumed run may have `difference`. Where an input lies may change, because its contents are compared.
pub fn may_change(difference: &Difference, fingerprints: &Fingerprints) -> bool {
    MAY_CHANGE_ENDINGS.iter().any(|ending| difference.path.ends_with(ending))
        || MAY_CHANGE
            .iter()
            .copied()
            .chain(fingerprints.keys().map(String::as_str))
            .any(|setting| difference.is_within(setting))
}

/// The settings in which `run` differs from `recorded`, but for those that are not the user's to choose on resume.
pub fn differences(recorded: &Run, run: &Run) -> Result<Vec<Difference>> {
    let mut all = recorded.differences(run)?;
    all.retain(|difference| !difference.is_within("checkpoint.resume") && !difference.is_within("settled"));
    // A run that stored no date has none to keep.
    all.retain(|difference| !difference.is_within("data.template_date") || recorded.data.template_date.is_some());
    Ok(all)
}

/// The settings that name an input whose contents have changed, or that only one side has.
pub fn drifted<'a>(recorded: &'a Fingerprints, current: &'a Fingerprints) -> Vec<&'a str> {
    let mut names: Vec<_> = recorded
        .keys()
        .chain(current.keys())
        .filter(|&name| !is_same_input(name, recorded, current))
        .map(String::as_str)
        .collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// Whether the input `name` has the same checksum in both.
///
/// A checksum of code goes on after a `+` if the code imports more once it is called.
///
/// A run that recorded only the first part, with the same files, began before the rest was taken, and has nothing to
/// compare it with.
fn is_same_input(name: &str, recorded: &Fingerprints, current: &Fingerprints) -> bool {
    let before = recorded.get(name).map(String::as_str);
    let now = current.get(name).map(String::as_str);
    before == now || (name.ends_with(CODE_SUFFIX) && before == now.and_then(|checksum| checksum.split('+').next()))
}
