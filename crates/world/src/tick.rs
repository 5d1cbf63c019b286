//! The order of a tick, and the runner that ticks only when something has happened.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use bevy_ecs::schedule::SingleThreadedExecutor;

use crate::failure::healthy;
use crate::waker::{self, Waker, Wakeups};
use crate::{Failure, Halted, Job, PartOf, RunEnded, Simulated, Stop, Stopped};

/// The parts of a tick, in order. All are in the `Update` schedule.
#[derive(SystemSet, Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TickSystems {
    /// Brings what devices have finished into the world.
    Collect,
    /// Moves the algorithm on and makes jobs. See [`AdvanceSystems`].
    Advance,
    /// Starts and finishes checkpoints, and restores from one.
    Save,
    /// States and releases claims on resources, for what follows the jobs that exist.
    Claim,
    /// Decides what moves, so that each stage has its needs within the budget.
    Place,
    /// Sends placed stages to their devices.
    Dispatch,
    /// Publishes the state of the run, and prints progress.
    Report,
}

/// The parts of [`TickSystems::Advance`], in order. Each sees what the earlier ones spawned in the same tick.
#[derive(SystemSet, Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AdvanceSystems {
    /// Opens and finishes steps.
    Step,
    /// Notes the state of a step that has just become whole.
    Snapshot,
    /// Loads models, and counts their updates.
    Models,
    /// Reads the prompts that rounds ask for, and starts evaluations.
    Prompt,
    /// Generates the completions of each round's prompts.
    Generate,
    /// Gives completions their rewards.
    Reward,
    /// Starts rounds, puts their rewarded groups in the experience buffer, and takes a step's batch from it.
    Gather,
    /// Runs the forward passes that advantages depend on.
    Score,
    /// Turns rewards into advantages.
    Advantage,
    /// Cuts a batch into updates and micro-batches.
    Split,
    /// Makes the jobs that score for the loss, compute gradients and update the weights.
    Train,
    /// Logs and exports, while finished rounds and batches still exist.
    Record,
    /// Despawns finished rounds and batches.
    Retire,
}

/// Sets up the tick. Every other plugin needs it.
#[derive(Debug, Default)]
pub struct WorldPlugin;

impl Plugin for WorldPlugin {
    fn build(&self, app: &mut App) {
        use {AdvanceSystems::*, TickSystems::*};

        let (waker, wakeups) = waker::channel();
        app.insert_resource(Stop::new(waker.clone()));
        app.insert_resource(waker).insert_resource(wakeups).init_resource::<Failure>();
        app.edit_schedule(Update, |schedule| {
            schedule.set_executor(SingleThreadedExecutor::new());
        });
        app.configure_sets(
            Update,
            (Collect, Advance, Save, Claim, Place, Dispatch, Report).chain().distributive_run_if(healthy),
        );
        app.configure_sets(Update, Advance.run_if(not(resource_exists::<Halted>)));
        let advance =
            (Step, Snapshot, Models, Prompt, Generate, Reward, Gather, Score, Advantage, Split, Train, Record, Retire);
        app.configure_sets(Update, advance.chain().distributive_run_if(healthy).in_set(Advance));
        // A job can appear, or a part end, after the systems that act on that have run in this tick.
        app.add_observer(|_: On<Add<Job>>, waker: Res<Waker>| waker.wake());
        app.add_observer(|_: On<Remove<PartOf>>, waker: Res<Waker>| waker.wake());
    }
}

/// Ticks until the run ends or fails. Between ticks the thread sleeps until a [`Waker`] is used.
pub fn run(app: &mut App) -> anyhow::Result<()> {
    let outcome = tick_until_the_end(app);
    let error = outcome.as_ref().err();
    let is_stopped = error.is_some_and(|error| error.is::<Stopped>());
    let is_code_failure = error.is_some_and(|error| error.is::<crate::CodeFailure>());
    app.world_mut().trigger(RunEnded { message: error.map(|error| format!("{error:#}")), is_stopped, is_code_failure });
    outcome
}

fn tick_until_the_end(app: &mut App) -> anyhow::Result<()> {
    app.finish();
    app.cleanup();
    let wakeups = app.world().resource::<Wakeups>().clone();
    loop {
        app.update();
        if let Some(error) = app.world_mut().resource_mut::<Failure>().take() {
            return Err(error);
        }
        if let Some(exit) = app.should_exit() {
            anyhow::ensure!(exit.is_success(), "a plugin stopped the run with an error");
            return Ok(());
        }
        // Nothing else could ever wake a simulation.
        anyhow::ensure!(
            wakeups.is_due() || !app.world().contains_resource::<Simulated>(),
            "a plugin waits for a kernel's output in a plan, where no kernel runs; give its stage a `simulated_output`, or have it look for the `Simulated` resource"
        );
        wakeups.wait()?;
    }
}
