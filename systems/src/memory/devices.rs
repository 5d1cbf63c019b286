//! Spawns the devices, and sends them their placed stages.

use anyhow::Result;
use bevy_app::{App, Plugin, Startup, Update};
use bevy_ecs::prelude::*;
use tidepool_api::device::{
    Backend, DeviceCommand, DeviceThread, Executor, Kernels, SimulatedDevice, Speed, SpillFolder, StageCommand,
};
use tidepool_api::world::{
    Budget, Device, Footprint, Host, InFlight, Job, JobProgress, MidUpdate, ReservedLimit, Saved, Simulated, Step,
    TickSystems, Uninterruptible, Waker, record_failure,
};

use super::placement::ledger::Ledger;

/// Runs jobs on one device and on the host.
#[derive(Resource, Debug, Clone)]
pub struct DevicesPlugin {
    /// The device's name.
    pub name: String,
    /// What the device may hold.
    pub budget: Budget,
    /// The real device. None in a plan, whose simulated device only counts bytes and time.
    pub real: Option<RealDevice>,
    /// How fast the simulated device is taken to be.
    pub simulated_speed: Speed,
}

/// A device that computes.
#[derive(Debug, Clone)]
pub struct RealDevice {
    /// Where tensors live.
    pub device: tch::Device,
    /// The CPU threads of each operation.
    pub threads: usize,
    /// On a GPU, the most that the allocator may reserve.
    pub reserved_limit_bytes: Option<u64>,
    /// The folder of the disk tier.
    pub spill_folder: SpillFolder,
}

impl Plugin for DevicesPlugin {
    fn build(&self, app: &mut App) {
        if self.real.is_none() {
            app.insert_resource(Simulated);
        }
        app.insert_resource(self.clone())
            .init_resource::<Kernels>()
            .add_observer(free_despawned_resource)
            .add_systems(Startup, start_devices.pipe(record_failure))
            .add_systems(Update, dispatch_stages.pipe(record_failure).in_set(TickSystems::Dispatch));
    }
}

fn start_devices(mut commands: Commands, settings: Res<DevicesPlugin>, waker: Res<Waker>) -> Result<()> {
    let reserved_limit = settings.real.as_ref().and_then(|real| Some((real.device, real.reserved_limit_bytes?)));
    if let Some((gpu, bytes)) = reserved_limit {
        tidepool_api::device::limit_reserved_memory(gpu, bytes)?;
    }
    let [device, host]: [Box<dyn Executor>; 2] = match settings.real.clone() {
        Some(RealDevice { device, threads, spill_folder, .. }) => [
            Box::new(DeviceThread::for_tensors(device, threads, spill_folder.clone(), waker.clone())?),
            Box::new(DeviceThread::for_host(spill_folder, waker.clone())?),
        ],
        None => [settings.budget, Budget::default()]
            .map(|budget| Box::new(SimulatedDevice::new(budget, settings.simulated_speed, waker.clone())) as _),
    };
    if settings.real.as_ref().is_some_and(|real| !real.device.is_cuda()) {
        tidepool_api::device::limit_cpu_cache(settings.budget.device_bytes);
    }
    let mut entity =
        commands.spawn((Name::new(settings.name.clone()), Device::default(), settings.budget, Backend(device)));
    if let Some((_, bytes)) = reserved_limit {
        entity.insert(ReservedLimit(bytes));
    }
    commands.spawn((Name::new("host"), Host, Backend(host)));
    Ok(())
}

fn dispatch_stages(
    mut commands: Commands,
    mut jobs: Query<(Entity, &Job, &mut JobProgress)>,
    mut devices: Query<(&mut Backend, &mut InFlight)>,
    footprints: Query<&Footprint>,
    kernels: Res<Kernels>,
    saved: Query<(), With<Saved>>,
    uninterruptible: Query<(), With<Uninterruptible>>,
    mid_update: Option<Res<MidUpdate>>,
    steps: Query<&Step>,
) -> Result<()> {
    // The first step changes nothing that could not be loaded again.
    let mut is_mid_update = mid_update.is_some();
    let is_loading = steps.iter().any(|step| step.is_first);
    let mut ready: Vec<_> =
        jobs.iter_mut().filter(|(.., progress)| progress.dispatched < progress.placements.len()).collect();
    ready.sort_by_key(|(_, job, _)| job.ticket());
    for (entity, job, mut progress) in ready {
        let (mut backend, mut in_flight) = devices.get_mut(job.device)?;
        for (index, placement) in progress.placements.iter().enumerate().skip(progress.dispatched) {
            let stage = job.stages[index].clone();
            let need_bytes =
                stage.needs.iter().map(|need| Ok(footprints.get(need.resource)?.bytes)).collect::<Result<_>>()?;
            if !is_mid_update
                && !is_loading
                && stage.needs.iter().any(|need| need.access.changes() && saved.contains(need.resource))
            {
                is_mid_update = true;
                commands.insert_resource(MidUpdate);
            }
            let run = StageCommand {
                is_interruptible: !is_mid_update && !uninterruptible.contains(entity),
                job: entity,
                stage,
                need_bytes,
                awaited: placement.awaited,
                ends_job: index + 1 == job.stages.len(),
            };
            let [before, after] = [&placement.before, &placement.after]
                .map(|transfers| transfers.iter().copied().map(DeviceCommand::Move));
            before
                .chain([DeviceCommand::Run(run)])
                .chain(after)
                .try_for_each(|order| backend.0.send(order, &kernels))?;
            in_flight.0 += 1;
        }
        progress.dispatched = progress.placements.len();
    }
    Ok(())
}

fn free_despawned_resource(
    removed: On<Remove<Footprint>>,
    mut devices: Query<(&mut Ledger, &mut Backend)>,
    kernels: Res<Kernels>,
) {
    for (mut ledger, mut backend) in &mut devices {
        for transfer in ledger.release(removed.entity) {
            // A device that has stopped holds nothing.
            let _ = backend.0.send(DeviceCommand::Move(transfer), &kernels);
        }
    }
}
