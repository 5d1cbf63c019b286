//! What the world and a device say to each other.

use std::time::Duration;

use anyhow::Result;
use bevy_ecs::prelude::{Component, Entity, EntityWorldMut};
use tidepool_world::{Metrics, Span, Stage, Transfer};

use crate::Kernels;
use crate::context::Output;

/// What carries out a device entity's commands.
#[derive(Component)]
pub struct Backend(pub Box<dyn Executor>);

/// A real or a simulated device. It takes its commands in sequence.
pub trait Executor: Send + Sync {
    /// Queues a command.
    fn send(&mut self, command: DeviceCommand, kernels: &Kernels) -> Result<()>;

    /// What has happened since the last call, in order.
    fn reports(&mut self) -> Vec<Report>;

    /// From now on, fails every stage that [may be interrupted](StageCommand::is_interruptible) with
    /// [`Interrupted`](crate::Interrupted).
    fn interrupt(&mut self) {}
}

/// What the world tells a device to do.
#[derive(Debug)]
pub enum DeviceCommand {
    /// Starts a transfer, once the earlier ones have ended. Later stages do not wait for it unless they say so.
    Move(Transfer),
    /// Runs a stage.
    Run(StageCommand),
    /// After a failed stage or a [`Shortage`], a device ignores every command until this one. It then counts transfers
    /// from 0 again.
    Resume,
}

/// A stage to run.
#[derive(Debug)]
pub struct StageCommand {
    /// The job that the stage belongs to.
    pub job: Entity,
    /// The stage's payload, needs and cost.
    pub stage: Stage,
    /// The footprint of each of the stage's needs, in their order.
    pub need_bytes: Vec<u64>,
    /// How many transfers must have ended first.
    pub awaited: u64,
    /// Whether the stage is its job's last. The device then catches up, so that the job's time and peak are true.
    pub ends_job: bool,
    /// Whether the last whole step would still be intact if this stage and all that follow were dropped.
    pub is_interruptible: bool,
}

/// What a device tells the world.
pub enum Report {
    /// A stage of this job has ended. If it failed, every transfer that had been started has been reported too.
    Stage(Entity, Result<StageOutcome>),
    /// A transfer has ended. An error here, which may also be that of a thread's start, ends the run.
    Moved(Result<(Transfer, Span)>),
    /// A stage or a transfer ran out of memory. Every transfer that had been started before it has been reported.
    Shortage(Shortage),
}

/// An allocation that failed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shortage {
    /// The job whose stage failed, or `None` if a transfer did.
    pub job: Option<Entity>,
    /// What the device was trying to hold beyond the resources that it still has: what the stage or the transfer would
    /// have added, and the tensors that were on their way out.
    pub wanted_bytes: u64,
    /// Whether the stage or the transfer can be done again with nothing lost and nothing applied twice.
    pub may_repeat: bool,
    /// What the allocator said.
    pub error: anyhow::Error,
}

/// What a stage that succeeded gives the world.
#[derive(Default)]
#[non_exhaustive]
pub struct StageOutcome {
    /// How long the device computed.
    pub elapsed: Duration,
    /// When the stage began and ended.
    pub span: Span,
    /// What the allocator had out afterwards, if no transfer was under way.
    pub allocated_bytes: Option<u64>,
    /// What a GPU's allocator had reserved afterwards.
    pub reserved_bytes: Option<u64>,
    /// How long the stage waited for transfers. The waits of a GPU's kernels are known only at the end of their job.
    pub waited: Duration,
    /// At the end of a job, the most that the device's tensors held during it.
    pub peak_bytes: Option<u64>,
    /// At the end of a job, the most that a GPU's allocator had reserved during it.
    pub peak_reserved_bytes: Option<u64>,
    /// The kernel's metrics.
    pub metrics: Metrics,
    pub(crate) outputs: Vec<Output>,
}

impl StageOutcome {
    /// Inserts the kernel's outputs on `subject`.
    pub fn deliver(&mut self, subject: &mut EntityWorldMut<'_>) {
        self.outputs.drain(..).for_each(|output| output(subject));
    }
}
