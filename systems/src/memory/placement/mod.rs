//! The one system that moves anything. It meets each stage's needs within its device's budget.
//!
//! It plans a device's queue as soon as the stages exist, against a [`Ledger`] of how memory will stand when the
//! earlier ones have run. So what moves depends on the queue and not on how fast it runs, and a simulated run moves
//! what a real one does. [`choose`] decides what moves, and [`overlap`] how early. A long queue is made and planned a
//! [`window`] at a time.

mod choose;
pub(crate) mod eviction;
pub(crate) mod ledger;
mod overlap;
mod window;

use std::collections::HashMap;

use anyhow::{Result, bail};
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::config::{ByteSize, input_error};
use tidepool_api::world::{
    Access, Budget, Claim, Device, Footprint, InFlight, Job, JobProgress, Metrics, Pinning, Placement, Residency,
    Stage, TickSystems, Tier, record_failure,
};

use self::choose::{Queue, ResourceFacts};
use self::eviction::Eviction;
use self::ledger::Ledger;

/// Gives every stage a [`Placement`].
#[derive(Debug, Default)]
pub struct PlacementPlugin;

impl Plugin for PlacementPlugin {
    fn build(&self, app: &mut App) {
        let systems = (drop_empty_jobs, place_stages.pipe(record_failure), detect_deadlock.pipe(record_failure));
        app.register_required_components::<Device, Ledger>()
            .init_resource::<Eviction>()
            // Plugins pin and claim the new stages' resources before those are placed.
            .add_systems(Update, window::make_deferred_stages.after(TickSystems::Save).before(TickSystems::Claim))
            .add_systems(Update, systems.chain().in_set(TickSystems::Place));
    }
}

/// On a device whose budget was lowered after an allocation failed: the bytes that it had at first.
///
/// A stage that cannot run within the lowered budget may still have this much.
#[derive(Component)]
pub(crate) struct ConfiguredBudget(pub u64);

fn drop_empty_jobs(mut commands: Commands, jobs: Query<(Entity, &Job)>) {
    for (entity, _) in jobs.iter().filter(|(_, job)| job.stages.is_empty()) {
        commands.entity(entity).despawn();
    }
}

fn place_stages(
    mut devices: Query<(Entity, &Budget, &mut Ledger, Option<&ConfiguredBudget>)>,
    mut jobs: Query<(&Job, &mut JobProgress)>,
    resources: Query<(&Footprint, Option<&Claim>, Option<&Pinning>)>,
    eviction: Res<Eviction>,
) -> Result<()> {
    let facts = |resource| {
        let (footprint, claim, pinning) = resources.get(resource).ok()?;
        Some(ResourceFacts {
            kind: footprint.kind,
            bytes: footprint.bytes,
            claim: claim.copied(),
            pinning: pinning.copied(),
        })
    };
    for (device, budget, mut ledger, configured) in &mut devices {
        let unplaced = |(job, progress): &(&Job, Mut<JobProgress>)| {
            job.device == device && progress.placements.len() < job.stages.len()
        };
        let mut queue: Vec<_> = jobs.iter_mut().filter(unplaced).collect();
        queue.sort_by_key(|(job, _)| job.ticket());
        let window = window::num_placeable(unplaced_stages(&queue));
        let most_stages = window.unwrap_or(usize::MAX);
        let (owners, stages) =
            runnable_stages(&mut queue, most_stages, &ledger, |resource| resources.contains(resource));
        if stages.is_empty() {
            continue;
        }
        let runnable = Queue {
            later_stages: window.map_or(Vec::new(), |_| unplaced_stages(&queue).skip(stages.len()).collect()),
            phases: owners.iter().map(|&owner| queue[owner].0.phase).collect(),
            stages,
            policy: &*eviction.0,
            ceiling_bytes: configured.map_or(budget.device_bytes, |configured| configured.0),
        };
        let placements = choose::place(&mut ledger, &runnable, *budget, &facts).map_err(|shortage| {
            input_error!(
                "the stage `{}` of `{}` needs {} at once, but the budget is {}; raise `devices.memory`",
                runnable.stages[shortage.stage].payload.name(),
                runnable.phases[shortage.stage],
                ByteSize(shortage.needed_bytes),
                ByteSize(runnable.ceiling_bytes)
            )
        })?;
        for (owner, placement) in owners.into_iter().zip(placements) {
            let (job, progress) = &mut queue[owner];
            let repeats = job.stages[progress.placements.len()].repeats;
            count_moves(&mut progress.metrics, &placement, repeats as f64);
            progress.placements.push(placement);
        }
    }
    Ok(())
}

/// Takes back the placements of a job's unfinished stages, which its device has dropped, so that they are placed again.
pub(crate) fn unplace(progress: &mut JobProgress) {
    for placement in progress.placements.split_off(progress.finished) {
        count_moves(&mut progress.metrics, &placement, -1.0);
    }
    progress.dispatched = progress.finished;
}

/// Adds the bytes that `placement` copies to `metrics`, `times` times. -1 takes them off again.
fn count_moves(metrics: &mut Metrics, placement: &Placement, times: f64) {
    for transfer in placement.before.iter().chain(&placement.after) {
        let Some(tier) = transfer.tier() else { continue };
        let tier_key = if tier == Tier::Host { "memory/moved_host_bytes" } else { "memory/moved_disk_bytes" };
        metrics.add("memory/moved_bytes", times * transfer.bytes as f64);
        metrics.add(tier_key, times * transfer.bytes as f64);
    }
}

fn unplaced_stages<'a>(queue: &[(&'a Job, Mut<JobProgress>)]) -> impl Iterator<Item = &'a Stage> {
    queue.iter().flat_map(|(job, progress)| &job.stages[progress.placements.len()..])
}

/// The queue's stages, and the index of each one's job, up to the first that needs something which will not exist.
fn runnable_stages<'a>(
    queue: &mut [(&'a Job, Mut<JobProgress>)],
    most_stages: usize,
    ledger: &Ledger,
    is_resource: impl Fn(Entity) -> bool,
) -> (Vec<usize>, Vec<&'a Stage>) {
    let mut owners = Vec::new();
    let mut stages = Vec::new();
    let mut exists = HashMap::new();
    for (owner, (job, progress)) in queue.iter_mut().enumerate() {
        for stage in &job.stages[progress.placements.len()..] {
            if stages.len() == most_stages {
                return (owners, stages);
            }
            let unmet = stage.needs.iter().find(|need| {
                let will_exist = exists.get(&need.resource).copied().unwrap_or_else(|| ledger.contains(need.resource));
                !is_resource(need.resource) || will_exist == (need.access == Access::Create)
            });
            progress.waiting_for = unmet.map(|need| need.resource);
            if unmet.is_some() {
                return (owners, stages);
            }
            exists.extend(stage.needs.iter().map(|need| (need.resource, need.access != Access::Consume)));
            owners.push(owner);
            stages.push(stage);
        }
    }
    (owners, stages)
}

fn detect_deadlock(
    jobs: Query<(&Job, &JobProgress)>,
    devices: Query<&InFlight>,
    resources: Query<(NameOrEntity, &Residency)>,
) -> Result<()> {
    if let Some((job, _)) = jobs.iter().find(|(job, _)| !devices.contains(job.device)) {
        bail!("the `{}` job's device does not exist", job.phase);
    }
    let is_placed = |progress: &JobProgress| progress.dispatched < progress.placements.len();
    if devices.iter().any(|in_flight| in_flight.0 > 0) || jobs.iter().any(|(_, progress)| is_placed(progress)) {
        return Ok(());
    }
    let waiting = jobs.iter().find_map(|(job, progress)| Some((job, progress.placements.len(), progress.waiting_for?)));
    let Some((job, index, resource)) = waiting else { return Ok(()) };
    let stage = format!("the stage `{}` of the `{}` job cannot run", job.stages[index].payload.name(), job.phase);
    match resources.get(resource) {
        Ok((name, Residency::Unplaced)) => bail!("{stage}: no earlier stage creates `{name}`"),
        Ok((name, _)) => bail!("{stage}: `{name}` is created twice, or is on another device"),
        Err(_) => bail!("{stage}: it needs {resource}, which has been consumed or has no `Footprint`"),
    }
}
