//! Carries out a [`Stop`].
//!
//! Updates change the weights in place. Until a step's first one, the last whole step is still there, and the step in
//! progress is dropped at once. After it there is no way back, so the step goes on until it is whole.
//!
//! Among several ranks no stage is interrupted, since another rank may be waiting for it.
//! They halt where they have agreed to.

use std::time::Instant;

use anyhow::Result;
use bevy_app::{App, AppExit, Plugin, Startup, Update};
use bevy_ecs::prelude::{
    Entity, IntoScheduleConfigs, IntoSystem, MessageReader, On, Query, Remove, Res, With, Without, World,
    resource_exists,
};
use crossbeam_channel::RecvTimeoutError;
use tidepool_api::device::Backend;
use tidepool_api::world::{
    Halted, Host, InFlight, Job, MidUpdate, Stop, TickSystems, Uninterruptible, Waker, Whole, record_failure,
};

use crate::distributed::ranks::peers::{Abandoned, AgreedStop, Peers};
use crate::memory::queue::{drop_jobs, resume};

/// Ends the run on request, or at a deadline.
#[derive(Debug, Clone, Default)]
pub struct StopPlugin {
    /// When the time limit is up.
    pub deadline: Option<Instant>,
}

impl Plugin for StopPlugin {
    fn build(&self, app: &mut App) {
        let end = end_halted_run.pipe(record_failure).run_if(resource_exists::<Halted>);
        app.add_systems(Update, halt_when_possible.after(TickSystems::Collect).before(TickSystems::Advance))
            .add_systems(Update, (end, report_late_failure.pipe(record_failure)).in_set(TickSystems::Report))
            .add_observer(|_: On<Remove<Uninterruptible>>, waker: Res<Waker>| waker.wake());
        if let Some(deadline) = self.deadline {
            // The sender lives in the system, so the timer ends with the app.
            let (alive, ended) = crossbeam_channel::bounded::<()>(0);
            app.add_systems(Startup, move |stop: Res<Stop>| {
                let _alive = &alive;
                let ended = ended.clone();
                let stop = stop.clone();
                std::thread::spawn(move || {
                    if ended.recv_deadline(deadline) == Err(RecvTimeoutError::Timeout) {
                        stop.request("the time limit is up");
                    }
                });
            });
        }
    }
}

/// Halts the run after `device` has reported an interrupted stage.
pub(crate) fn halt_interrupted(world: &mut World, device: Entity) -> Result<()> {
    resume(world, device)?;
    halt(world, device);
    Ok(())
}

fn halt(world: &mut World, device: Entity) {
    drop_jobs(world, device, |world, job| world.get::<Uninterruptible>(job).is_none());
    world.insert_resource(Halted);
}

fn halt_when_possible(world: &mut World) {
    if world.contains_resource::<Halted>() || world.resource::<Stop>().requested().is_none() {
        return;
    }
    // A whole step whose device has nothing left to do is about to be logged, which is worth the wait.
    let is_whole = world.query::<&Whole>().iter(world).next().is_some();
    if world.contains_resource::<Peers>() {
        let is_drained = world.query_filtered::<&Job, Without<Uninterruptible>>().iter(world).next().is_none();
        if world
            .get_resource::<AgreedStop>()
            .is_some_and(|agreed| if *agreed == AgreedStop::Now { is_drained } else { !is_whole })
        {
            world.insert_resource(Halted);
        }
        return;
    }
    let is_abandoned = world.query::<&Abandoned>().iter(world).next().is_some();
    let may_halt = (!is_whole || is_abandoned) && !world.contains_resource::<MidUpdate>();
    let mut devices = world.query_filtered::<(Entity, &mut Backend, &InFlight), Without<Host>>();
    let Ok((device, mut backend, in_flight)) = devices.single_mut(world) else { return };
    backend.0.interrupt();
    if may_halt && in_flight.0 == 0 {
        halt(world, device);
    }
}

fn end_halted_run(stop: Res<Stop>, unfinished: Query<(), With<Uninterruptible>>) -> Result<()> {
    stop.requested().filter(|_| unfinished.is_empty()).map_or(Ok(()), Err)
}

/// A failure after the last step's update has nothing left to halt, but is still one.
fn report_late_failure(stop: Res<Stop>, exits: MessageReader<AppExit>) -> Result<()> {
    stop.requested().filter(|_| stop.is_failure() && !exits.is_empty()).map_or(Ok(()), Err)
}
