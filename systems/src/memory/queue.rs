//! Drops or rewinds work that a device has been given.

use anyhow::Result;
use bevy_ecs::prelude::{Entity, Mut, World};
use tidepool_api::device::{Backend, DeviceCommand, Kernels};
use tidepool_api::world::{Access, CleanCopy, Footprint, InFlight, Job, JobProgress, Residency};

use super::placement::ledger::Ledger;
use super::placement::unplace;

/// Restarts `device`, with a ledger of what it really holds. Returns the bytes on it.
pub(crate) fn resume(world: &mut World, device: Entity) -> Result<u64> {
    let mut ledger = Ledger::default();
    let mut held_bytes = 0;
    for (resource, footprint, &residency, copy) in
        world.query::<(Entity, &Footprint, &Residency, Option<&CleanCopy>)>().iter(world)
    {
        let is_on_device = residency == Residency::Resident(device);
        ledger.adopt(resource, footprint.bytes, is_on_device, copy.map(|copy| copy.0));
        held_bytes += if is_on_device { footprint.bytes } else { 0 };
    }
    world.entity_mut(device).insert((ledger, InFlight(0)));
    world.resource_scope(|world, kernels: Mut<Kernels>| {
        world.get_mut::<Backend>(device).expect("a device has one").0.send(DeviceCommand::Resume, &kernels)
    })?;
    Ok(held_bytes)
}

/// The oldest job in `device`'s queue.
pub(crate) fn next_job(world: &mut World, device: Entity) -> Option<Entity> {
    let mut jobs = world.query::<(Entity, &Job)>();
    let queued = jobs.iter(world).filter(|(_, job)| job.device == device);
    queued.min_by_key(|(_, job)| job.ticket()).map(|(entity, _)| entity)
}

/// Has every stage of a resumed `device` that has not finished be placed again.
pub(crate) fn rewind_jobs(world: &mut World, device: Entity) {
    for (job, mut progress) in world.query::<(&Job, &mut JobProgress)>().iter_mut(world) {
        if job.device == device {
            unplace(&mut progress);
        }
    }
}

/// Abandons the jobs of an idle or resumed `device` that are `unwanted`. The rest are placed again.
pub(crate) fn drop_jobs(world: &mut World, device: Entity, unwanted: impl Fn(&World, Entity) -> bool) {
    let mut jobs = world.query::<(Entity, &Job)>();
    let queued: Vec<_> = jobs.iter(world).filter(|(_, job)| job.device == device).map(|(entity, _)| entity).collect();
    for job in queued {
        if unwanted(world, job) {
            abandon(world, job);
        } else {
            world.entity_mut(job).insert(JobProgress::default());
        }
    }
}

/// Despawns a job, and every resource that it would have consumed.
fn abandon(world: &mut World, entity: Entity) {
    let job = world.entity_mut(entity).take::<Job>().expect("it was queried as a job");
    for need in job.stages.iter().flat_map(|stage| &stage.needs).filter(|need| need.access == Access::Consume) {
        let _ = world.try_despawn(need.resource);
    }
    world.despawn(entity);
}
