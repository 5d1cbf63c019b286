//! Decides which stages may run. A resource stays on the device that created it.

use std::collections::HashSet;

use anyhow::{Result, bail};
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_world::{Access, InFlight, Job, Need, Residency, TickSystems, record_failure};

/// Places each device's stages in order, for as long as their needs are met.
#[derive(Debug, Default)]
pub struct PlacementPlugin;

impl Plugin for PlacementPlugin {
    fn build(&self, app: &mut App) {
        let systems = (drop_empty_jobs, place_stages, detect_deadlock.pipe(record_failure));
        app.add_systems(Update, systems.chain().in_set(TickSystems::Place));
    }
}

fn drop_empty_jobs(mut commands: Commands, jobs: Query<(Entity, &Job)>) {
    for (entity, _) in jobs.iter().filter(|(_, job)| job.stages.is_empty()) {
        commands.entity(entity).despawn();
    }
}

fn place_stages(mut jobs: Query<&mut Job>, mut resources: Query<&mut Residency>) {
    let mut queue: Vec<_> = jobs.iter_mut().filter(|job| job.placed < job.stages.len()).collect();
    queue.sort_by_key(|job| job.ticket());
    let mut blocked_devices = HashSet::new();
    for mut job in queue {
        let device = job.device;
        while job.placed < job.stages.len() && !blocked_devices.contains(&device) {
            let needs = &job.stages[job.placed].needs;
            let unmet = needs
                .iter()
                .find(|need| !is_met(need, resources.get(need.resource).ok(), device))
                .map(|need| need.resource);
            if unmet.is_some() {
                blocked_devices.insert(device);
            } else {
                for created in needs.iter().filter(|need| need.access == Access::Create) {
                    *resources.get_mut(created.resource).expect("its need is met") = Residency::Reserved(device);
                }
                job.placed += 1;
            }
            job.waiting_for = unmet;
        }
    }
}

/// A reservation is enough to read, because the stage that creates the resource is ahead in the same queue.
fn is_met(need: &Need, residency: Option<&Residency>, device: Entity) -> bool {
    match residency {
        Some(Residency::Unplaced) => need.access == Access::Create,
        Some(&(Residency::Reserved(holder) | Residency::Resident(holder))) => {
            holder == device && need.access != Access::Create
        }
        _ => false,
    }
}

fn detect_deadlock(
    jobs: Query<&Job>,
    devices: Query<&InFlight>,
    resources: Query<(NameOrEntity, &Residency)>,
) -> Result<()> {
    if devices.iter().any(|in_flight| in_flight.0 > 0) || jobs.iter().any(|job| job.dispatched < job.placed) {
        return Ok(());
    }
    let Some((job, resource)) = jobs.iter().find_map(|job| Some((job, job.waiting_for?))) else { return Ok(()) };
    let stage = format!("the stage `{}` of the `{}` job cannot run", job.stages[job.placed].payload.name(), job.phase);
    match resources.get(resource) {
        Ok((name, Residency::Unplaced)) => bail!("{stage}: no earlier stage creates `{name}`"),
        Ok((name, _)) => bail!("{stage}: `{name}` is created twice, or is on another device"),
        Err(_) => bail!("{stage}: it needs {resource}, which has been consumed or has no `Footprint`"),
    }
}
