//! What happens when an allocation fails although the plan said that it fits.
//!
//! The batch's queued work is dropped with all that it had made, and is made again in smaller shapes under a lower
//! budget. That is safe only until the batch's first update, because nothing before it changes the model.

use anyhow::Result;
use bevy_ecs::prelude::{Component, Entity, World};
use tidepool_config::ByteSize;
use tidepool_world::{Access, Budget, Footprint, Job, Metrics, PartOf, Progress};

use crate::experience::{Advantaged, Experience, Prompts, Samples, Updates};
use crate::placement::LoweredFrom;
use crate::queue::{drop_jobs, resume};
use crate::ranks::Peers;
use crate::score::ToJudge;
use crate::{ModelUpdate, RolloutPlugin, Scorer, Trainee};

pub(crate) const ADVICE: &str = "lower `devices.memory`, or free the memory that something else has taken";
const MOST_RETRIES: u32 = 3;

/// How often a batch has been retried.
#[derive(Component)]
struct Retries(u32);

pub(crate) fn retry_smaller(world: &mut World, failed: Entity, error: anyhow::Error) -> Result<()> {
    let device = world.get::<Job>(failed).map(|job| job.device);
    let (Some(device), Some(batch)) = (device, batch_to_retry(world, failed)) else {
        anyhow::bail!("{error}; {ADVICE}");
    };
    let tried_bytes = resume(world, device)? + added_bytes(world, failed);
    drop_jobs(world, device, |world, job| batch_of(world, job) == Some(batch));

    let mut device = world.entity_mut(device);
    let mut budget = *device.get::<Budget>().expect("a device has one");
    device.insert_if_new(LoweredFrom(budget.device_bytes));
    budget.device_bytes = budget.device_bytes.min(tried_bytes) / 8 * 7;
    device.insert(budget);
    let budget = ByteSize(budget.device_bytes);
    let shapes = redo_in_halves(world, batch);
    tracing::warn!(
        "{error}; retrying the batch with a budget of {budget} and {shapes}, so `config.ron` no longer repeats this run to the bit"
    );

    let retries = world.get::<Retries>(batch).map_or(0, |retries| retries.0);
    world.entity_mut(batch).insert(Retries(retries + 1));
    if let Some(&PartOf(step)) = world.get(batch)
        && let Some(mut metrics) = world.get_mut::<Metrics>(step)
    {
        metrics.add("memory/retries", 1.0);
    }
    Ok(())
}

/// The experience batch that a job works on.
fn batch_of(world: &World, job: Entity) -> Option<Entity> {
    let subject = world.get::<Job>(job)?.subject?;
    let batch = world.get::<ModelUpdate>(subject).map_or(subject, |update| update.batch);
    world.get::<Experience>(batch).map(|_| batch)
}

fn batch_to_retry(world: &World, failed: Entity) -> Option<Entity> {
    let (job, batch) = (world.get::<Job>(failed)?, batch_of(world, failed)?);
    let is_past_an_update =
        job.phase.ends_with("update") || world.get::<ModelUpdate>(job.subject?).is_some_and(|update| update.index > 0);
    let has_retries_left = world.get::<Retries>(batch).is_none_or(|retries| retries.0 < MOST_RETRIES);
    // Other ranks would be left in a collective.
    (!is_past_an_update && has_retries_left && !world.contains_resource::<Peers>()).then_some(batch)
}

/// What the job's failed stage would have added to the device.
fn added_bytes(world: &World, failed: Entity) -> u64 {
    let (job, progress) = world.entity(failed).components::<(&Job, &Progress)>();
    let stage = &job.stages[progress.finished];
    let created = stage.needs.iter().filter(|need| need.access == Access::Create);
    stage.cost.scratch_bytes
        + created.filter_map(|need| world.get::<Footprint>(need.resource)).map(|one| one.bytes).sum::<u64>()
}

/// Halves the shapes of the batch's phase, and has that phase start again. Returns what they now are.
fn redo_in_halves(world: &mut World, batch: Entity) -> String {
    let halve = |size: &mut usize| {
        *size = size.div_ceil(2);
        *size
    };
    if world.get::<Samples>(batch).is_none() && world.get::<ToJudge>(batch).is_none() {
        add_again::<Prompts>(world, batch);
        let limits = &mut world.resource_mut::<RolloutPlugin>().into_inner().limits;
        halve(&mut limits.prompt_tokens_per_pass);
        return format!("`rollout.decode_slots: {}`", halve(&mut limits.decode_slots));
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
    // The latest of its states is taken up again.
    if world.entity_mut(batch).take::<Updates>().is_some() {
        add_again::<Advantaged>(world, batch);
    } else {
        add_again::<Samples>(world, batch);
        add_again::<ToJudge>(world, batch);
    }
    let mut models = world.query::<(&mut Scorer, Option<&mut Trainee>)>();
    let halved = models.iter_mut(world).flat_map(|(mut scorer, trainee)| {
        halve(&mut scorer.cut.tokens);
        trainee.map(|mut trainee| {
            trainee.pass.keep_logits = false;
            halve(&mut trainee.cut.tokens)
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
