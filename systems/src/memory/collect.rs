//! Brings what devices have done into the world.

use anyhow::{Context, Result};
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Entity, IntoScheduleConfigs, IntoSystem, QueryState, World};
use tidepool_api::device::OutOfMemory;
use tidepool_api::device::{Backend, Interrupted, Report, StageOutcome};
use tidepool_api::world::{
    Access, CleanCopy, InFlight, Job, JobProgress, Metrics, Movement, PartOf, Residency, Simulated, StageEnded,
    TickSystems, Transfer, TransferEnded, record_failure,
};

use super::recover;
use crate::checkpoint::stop;
use crate::distributed::ranks::peers::{PartialJob, PartialMetrics};

/// Applies devices' reports to resources, jobs and steps.
#[derive(Debug, Default)]
pub struct CollectPlugin;

impl Plugin for CollectPlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, collect_reports.pipe(record_failure).in_set(TickSystems::Collect));
    }
}

fn collect_reports(world: &mut World, devices: &mut QueryState<(Entity, &mut Backend)>) -> Result<()> {
    let reports: Vec<_> = devices.iter_mut(world).map(|(device, mut backend)| (device, backend.0.reports())).collect();
    for (device, report) in reports.into_iter().flat_map(|(device, all)| all.into_iter().map(move |one| (device, one)))
    {
        match report {
            Report::Moved(Err(error)) if error.is::<OutOfMemory>() => anyhow::bail!("{error}; {}", recover::ADVICE),
            Report::Moved(outcome) => {
                let (transfer, span) = outcome?;
                world.trigger(TransferEnded { device, transfer, span });
                finish_transfer(world, device, transfer);
            }
            Report::Stage(job, Ok(outcome)) => finish_stage(world, job, outcome)?,
            Report::Stage(_, Err(error)) if error.is::<Interrupted>() => stop::halt_interrupted(world, device)?,
            Report::Stage(job, Err(error)) => return Err(error.context(failure_of(world, job))),
            Report::Shortage(shortage) => {
                let failure = shortage.job.map_or("a transfer failed".into(), |job| failure_of(world, job));
                recover::recover(world, device, &shortage).context(failure)?;
            }
        }
    }
    Ok(())
}

fn failure_of(world: &World, job: Entity) -> String {
    format!("`{}` failed", world.get::<Job>(job).map_or("a job", |job| job.phase))
}

fn finish_transfer(world: &mut World, device: Entity, transfer: Transfer) {
    let Ok(mut resource) = world.get_entity_mut(transfer.resource) else { return };
    match (transfer.movement, resource.get::<CleanCopy>().copied()) {
        (Movement::Store(tier), _) | (Movement::Drop, Some(CleanCopy(tier))) => {
            resource.insert((Residency::Offloaded(tier), CleanCopy(tier)))
        }
        (Movement::Drop, None) => resource.insert(Residency::Unplaced),
        (Movement::Load(_), _) => resource.insert(Residency::Resident(device)),
        (Movement::Stream, _) => return,
        (Movement::Forget, _) => resource.remove::<CleanCopy>(),
    };
}

fn finish_stage(world: &mut World, entity: Entity, mut outcome: StageOutcome) -> Result<()> {
    let is_simulated = world.contains_resource::<Simulated>();
    let mut owner = world.get_entity_mut(entity).ok().context("a job was despawned while it ran")?;
    let (job, mut progress) = owner.get_components_mut::<(&Job, &mut JobProgress)>()?;
    let &Job { phase, device, subject, .. } = job;
    let stage = &job.stages[progress.finished];
    let needs = stage.needs.clone();
    let simulated_output = stage.simulated_output.clone().filter(|_| is_simulated);
    progress.finished += 1;
    let is_first = progress.dropped + progress.finished == 1;
    let is_last = progress.finished == job.stages.len();
    let ended = StageEnded {
        device,
        phase,
        is_first,
        is_last,
        span: outcome.span.clone(),
        allocated_bytes: outcome.allocated_bytes,
        reserved_bytes: outcome.reserved_bytes,
    };
    let metrics = &mut progress.metrics;
    metrics.merge(std::mem::take(&mut outcome.metrics));
    metrics.add(format!("timing/{phase}_s"), outcome.elapsed.as_secs_f64());
    if let Some(bytes) = outcome.peak_bytes {
        metrics.raise("memory/peak_bytes", bytes as f64);
        metrics.raise(format!("memory/{phase}_peak_bytes"), bytes as f64);
        metrics.add("memory/moved_bytes", 0.0);
    }
    if let Some(bytes) = outcome.peak_reserved_bytes {
        metrics.raise("memory/peak_reserved_bytes", bytes as f64);
        metrics.raise(format!("memory/{phase}_peak_reserved_bytes"), bytes as f64);
    }
    metrics.add("timing/transfer_wait_s", outcome.waited.as_secs_f64());
    let finished_metrics = is_last.then(|| std::mem::take(&mut progress.metrics));

    world.get_mut::<InFlight>(device).into_iter().for_each(|mut in_flight| in_flight.0 -= 1);
    for need in needs {
        match (need.access, world.get_entity_mut(need.resource)) {
            (Access::Create, Ok(mut resource)) => drop(resource.insert(Residency::Resident(device))),
            (Access::Consume, Ok(resource)) => resource.despawn(),
            _ => {}
        }
    }
    world.trigger(ended);
    if let Some(mut subject) = subject.and_then(|subject| world.get_entity_mut(subject).ok()) {
        outcome.deliver(&mut subject);
        if let Some(output) = simulated_output {
            output.deliver(&mut subject);
        }
    }
    if let Some(mut job_metrics) = finished_metrics {
        let is_partial = world.get::<PartialJob>(entity).is_some();
        if let Some(&PartOf(step)) = world.get(entity)
            && let Ok(mut step) = world.get_entity_mut(step)
        {
            if is_partial {
                let measured = job_metrics.take_measured();
                step.entry::<PartialMetrics>()
                    .or_default()
                    .get_mut()
                    .0
                    .merge(std::mem::replace(&mut job_metrics, measured));
            }
            step.get_mut::<Metrics>()
                .into_iter()
                .for_each(|mut metrics| metrics.merge(std::mem::take(&mut job_metrics)));
        }
        world.despawn(entity);
    }
    Ok(())
}
