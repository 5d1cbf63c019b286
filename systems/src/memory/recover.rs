//! What happens when an allocation fails although the plan said that it fits.
//!
//! The budget is lowered, so that placement evicts more. Then work goes on in one of two ways:
//!
//! - A transfer, or a stage that [may be repeated](tidepool_api::world::Retry), is simply placed again, with all that was
//!   queued behind it. What had finished stays finished and no shape changes, so no result does, and other ranks need
//!   not know.
//! - For any other stage, the batch's queued work is dropped with all that it had made, and is made again in smaller
//!   shapes. That is safe only until the batch's first update, because nothing before it changes the model.

use anyhow::{Result, bail};
use bevy_ecs::prelude::{Component, Entity, World};
use tidepool_api::config::ByteSize;
use tidepool_api::device::Shortage;
use tidepool_api::world::{Budget, Job, JobProgress, Metrics, OWN_RANK_LOG, PartOf, Redo, Saved};

use super::placement::ConfiguredBudget;
use super::queue::{drop_jobs, next_job, resume, rewind_jobs};
use crate::distributed::ranks::peers::Peers;
use crate::pipeline::experience::{Advantaged, Experience, Prompts, Samples, Updates};
use crate::pipeline::mini_batches::TrainingSettings;
use crate::pipeline::rollout::{CacheHalvings, RolloutPlugin};
use crate::pipeline::score::RewardModelSamples;
use crate::pipeline::scoring::Scorer;
use crate::pipeline::train::ModelUpdate;

pub(crate) const ADVICE: &str = "lower `devices.memory`, or free the memory that something else has taken";
const MOST_RETRIES: u32 = 3;

/// On a round or a batch: how often it has been redone.
#[derive(Component)]
struct Retries(u32);

/// On a device: how often it has tried again without finishing a stage.
#[derive(Component, Clone, Copy)]
struct Repeats {
    /// The job that was next, and how many of its stages had finished.
    position: Option<(Entity, usize)>,
    count: u32,
}

/// Has `device` go on after `shortage`, or fails if it cannot.
pub(crate) fn recover(world: &mut World, device: Entity, shortage: &Shortage) -> Result<()> {
    if shortage.may_repeat && count_repeat(world, device) <= MOST_RETRIES {
        return evict_and_repeat(world, device, shortage);
    }
    match shortage.job.and_then(|job| batch_to_retry(world, job)) {
        Some(batch) => redo_batch(world, device, batch, shortage),
        None => bail!("{}; {ADVICE}", shortage.error),
    }
}

/// How often `device` has now run short at this point of its queue.
fn count_repeat(world: &mut World, device: Entity) -> u32 {
    let num_finished = |progress: &JobProgress| progress.dropped + progress.finished;
    let position = next_job(world, device).and_then(|job| Some((job, num_finished(world.get(job)?))));
    let earlier = world.get::<Repeats>(device).filter(|repeats| repeats.position == position);
    let count = earlier.map_or(0, |repeats| repeats.count) + 1;
    world.entity_mut(device).insert(Repeats { position, count });
    count
}

fn evict_and_repeat(world: &mut World, device: Entity, shortage: &Shortage) -> Result<()> {
    let budget = resume_with_less(world, device, shortage)?;
    rewind_jobs(world, device);
    let job = next_job(world, device);
    let failed = match shortage.job.and_then(|job| world.get::<Job>(job)) {
        Some(job) => format!("a stage of `{}`", job.phase),
        None => "a transfer".into(),
    };
    let place = world.get_resource::<Peers>().map(|peers| format!(" on rank {}", peers.rank())).unwrap_or_default();
    tracing::warn!(
        target: OWN_RANK_LOG,
        "{}; retrying {failed}{place} with {budget} for tensors, which changes no result",
        shortage.error
    );
    count_retry(world, job);
    Ok(())
}

fn redo_batch(world: &mut World, device: Entity, batch: Entity, shortage: &Shortage) -> Result<()> {
    let budget = resume_with_less(world, device, shortage)?;
    drop_jobs(world, device, |world, job| batch_of(world, job) == Some(batch));
    let shapes = redo_in_halves(world, batch);
    tracing::warn!(
        "{}; retrying the batch with a budget of {budget} and {shapes}, so `config.ron` no longer repeats this run to the bit",
        shortage.error
    );
    let retries = world.get::<Retries>(batch).map_or(0, |retries| retries.0);
    world.entity_mut(batch).insert(Retries(retries + 1));
    count_retry(world, Some(batch));
    Ok(())
}

/// Restarts `device` under seven eighths of what it had tried to hold. Returns that budget.
fn resume_with_less(world: &mut World, device: Entity, shortage: &Shortage) -> Result<ByteSize> {
    let tried_bytes = resume(world, device)? + shortage.wanted_bytes;
    let mut device = world.entity_mut(device);
    let budget = *device.get::<Budget>().expect("a device has one");
    let lowered_bytes = budget.device_bytes.min(tried_bytes) / 8 * 7;
    device.insert_if_new(ConfiguredBudget(budget.device_bytes));
    device.insert(Budget { device_bytes: lowered_bytes, ..budget });
    Ok(ByteSize(lowered_bytes))
}

/// Counts a retry in the step that `part` belongs to.
fn count_retry(world: &mut World, part: Option<Entity>) {
    if let Some(&PartOf(step)) = part.and_then(|part| world.get(part))
        && let Some(mut metrics) = world.get_mut::<Metrics>(step)
    {
        metrics.add("memory/retries", 1.0);
    }
}

/// The round or batch that a job works on.
fn batch_of(world: &World, job: Entity) -> Option<Entity> {
    let subject = world.get::<Job>(job)?.subject?;
    let batch = world.get::<ModelUpdate>(subject).map_or(subject, |update| update.batch);
    world.get::<Experience>(batch).map(|_| batch)
}

/// The round or batch of the job that has `failed`, if it may be redone.
fn batch_to_retry(world: &World, failed: Entity) -> Option<Entity> {
    let job = world.get::<Job>(failed)?;
    let batch = batch_of(world, failed)?;
    let mut needs = job.stages.iter().flat_map(|stage| &stage.needs);
    let changes_saved_state = needs.any(|need| need.access.changes() && world.get::<Saved>(need.resource).is_some());
    let has_retries_left = world.get::<Retries>(batch).is_none_or(|retries| retries.0 < MOST_RETRIES);
    // Other ranks would be left in a collective.
    let is_only_rank = !world.contains_resource::<Peers>();
    (job.redo == Redo::WithBatch && !changes_saved_state && has_retries_left && is_only_rank).then_some(batch)
}

/// Halves the shapes of the round's or batch's phase, and has that phase start again. Returns what they now are.
fn redo_in_halves(world: &mut World, batch: Entity) -> String {
    let halve = |size: &mut usize| {
        *size = size.div_ceil(2);
        *size
    };
    if world.get::<Samples>(batch).is_none() && world.get::<RewardModelSamples>(batch).is_none() {
        add_again::<Prompts>(world, batch);
        world.get_resource_or_init::<CacheHalvings>().0 += 1;
        let limits = &mut world.resource_mut::<RolloutPlugin>().into_inner().limits;
        halve(&mut limits.prompt_tokens_per_pass);
        return format!("half the KV cache with `rollout.decode_slots: {}`", halve(&mut limits.decode_slots));
    }
    let updates: Vec<_> = world
        .query::<(Entity, &ModelUpdate)>()
        .iter(world)
        .filter(|(_, one)| one.batch == batch)
        .map(|(one, _)| one)
        .collect();
    for update in updates {
        world.despawn(update);
    }
    // The batch starts again from the latest state that it had reached.
    if world.entity_mut(batch).take::<Updates>().is_some() {
        add_again::<Advantaged>(world, batch);
    } else {
        add_again::<Samples>(world, batch);
        add_again::<RewardModelSamples>(world, batch);
    }
    let mut models = world.query::<(&mut Scorer, Option<&mut TrainingSettings>)>();
    let halved = models.iter_mut(world).flat_map(|(mut scorer, training)| {
        halve(&mut scorer.limits.tokens);
        training.map(|mut training| {
            training.pass.keep_logits = false;
            halve(&mut training.limits.tokens)
        })
    });
    format!("`train.micro_batch_tokens: {}`", halved.max().unwrap_or(0))
}

/// Makes the systems that wait for a `C` see it as new.
fn add_again<C: Component>(world: &mut World, batch: Entity) {
    if let Some(component) = world.entity_mut(batch).take::<C>() {
        world.entity_mut(batch).insert(component);
    }
}
