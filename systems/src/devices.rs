//! Connects device entities to their threads: sends placed stages, and collects what comes back.

use anyhow::{Context, Result};
use bevy_app::{App, Plugin, Startup, Update};
use bevy_ecs::prelude::{
    Commands, Entity, IntoScheduleConfigs, IntoSystem, Name, On, Query, QueryState, Remove, Res, Resource, World,
};
use tidepool_device::{DeviceThread, Kernels, StageReport};
use tidepool_world::{
    Access, Device, Host, InFlight, Job, Metrics, PartOf, Residency, TickSystems, Waker, record_failure,
};

/// Runs jobs on one device and on the host.
#[derive(Resource, Debug, Clone)]
pub struct DevicesPlugin {
    /// Where tensors live.
    pub device: tch::Device,
    /// The CPU threads of each operation.
    pub threads: usize,
}

impl Plugin for DevicesPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .init_resource::<Kernels>()
            .add_observer(free_despawned_resource)
            .add_systems(Startup, start_devices.pipe(record_failure))
            .add_systems(Update, collect_reports.pipe(record_failure).in_set(TickSystems::Collect))
            .add_systems(Update, dispatch_stages.pipe(record_failure).in_set(TickSystems::Dispatch));
    }
}

fn start_devices(mut commands: Commands, settings: Res<DevicesPlugin>, waker: Res<Waker>) -> Result<()> {
    let name = Name::new(format!("{:?}", settings.device).to_lowercase());
    commands.spawn((
        name,
        Device::default(),
        DeviceThread::for_tensors(settings.device, settings.threads, waker.clone())?,
    ));
    commands.spawn((Name::new("host"), Host, DeviceThread::for_host(waker.clone())?));
    Ok(())
}

fn dispatch_stages(
    mut jobs: Query<(Entity, &mut Job)>,
    mut devices: Query<(&DeviceThread, &mut InFlight)>,
    kernels: Res<Kernels>,
) -> Result<()> {
    let mut ready: Vec<_> = jobs.iter_mut().filter(|(_, job)| job.dispatched < job.placed).collect();
    ready.sort_by_key(|(_, job)| job.ticket());
    for (entity, mut job) in ready {
        let (thread, mut in_flight) = devices
            .get_mut(job.device)
            .ok()
            .with_context(|| format!("the `{}` job's device does not exist", job.phase))?;
        while job.dispatched < job.placed {
            thread.send(entity, &job.stages[job.dispatched], job.dispatched + 1 == job.stages.len(), &kernels)?;
            job.dispatched += 1;
            in_flight.0 += 1;
        }
    }
    Ok(())
}

fn collect_reports(world: &mut World, devices: &mut QueryState<(&DeviceThread, &mut InFlight)>) -> Result<()> {
    let mut reports = Vec::new();
    for (thread, mut in_flight) in devices.iter_mut(world) {
        reports.extend(thread.reports().inspect(|_| in_flight.0 -= 1));
    }
    reports.into_iter().try_for_each(|report| finish_stage(world, report))
}

fn finish_stage(world: &mut World, StageReport { job: entity, outcome, .. }: StageReport) -> Result<()> {
    let mut job = world.get_mut::<Job>(entity).context("a job was despawned while it ran")?;
    let (stage, phase, device, subject) = (job.stages[job.finished].clone(), job.phase, job.device, job.subject);
    let mut outcome = outcome.with_context(|| format!("`{phase}` failed"))?;
    job.finished += 1;
    let is_done = job.finished == job.stages.len();

    for need in &stage.needs {
        let Ok(mut resource) = world.get_entity_mut(need.resource) else { continue };
        match need.access {
            Access::Create => drop(resource.insert(Residency::Resident(device))),
            Access::Consume => {
                // The device has freed it already.
                resource.insert(Residency::Unplaced);
                resource.despawn();
            }
            _ => {}
        }
    }
    if let Some(mut subject) = subject.and_then(|subject| world.get_entity_mut(subject).ok()) {
        outcome.deliver(&mut subject);
    }
    if let Some(&PartOf(step)) = world.get(entity)
        && let Some(mut metrics) = world.get_mut::<Metrics>(step)
    {
        metrics.add(format!("timing/{phase}_s"), outcome.elapsed.as_secs_f64());
        metrics.merge(outcome.metrics);
    }
    if is_done {
        world.despawn(entity);
    }
    Ok(())
}

fn free_despawned_resource(
    removed: On<Remove<Residency>>,
    resources: Query<&Residency>,
    devices: Query<&DeviceThread>,
) {
    if let Ok(&(Residency::Reserved(device) | Residency::Resident(device))) = resources.get(removed.entity)
        && let Ok(thread) = devices.get(device)
    {
        thread.free(removed.entity);
    }
}
