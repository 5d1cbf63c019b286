//! The job protocol: ordered stages, each with its needs and a payload that names its kernel.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bevy_ecs::prelude::*;

use crate::{Deferred, Metrics, Placement};

/// Work for one device. Jobs run in the order in which they were made, and the entity goes when its last stage ends.
#[derive(Component, Debug)]
#[require(JobProgress)]
#[non_exhaustive]
pub struct Job {
    /// A label for people and logs: the job's time is logged as `timing/<phase>_s`. It decides nothing.
    pub phase: &'static str,
    /// How often such a job comes up, which tells a plan what its time counts towards.
    pub cadence: Cadence,
    /// Whether it may be dropped and made again in smaller shapes, after an allocation in it has failed.
    pub redo: Redo,
    /// The device that runs the job.
    pub device: Entity,
    /// The entity that receives its stages' outputs.
    pub subject: Option<Entity>,
    /// The stages, in order. Add to them only in the tick that makes the job.
    ///
    /// A long job holds only some at a time: one stage stands for those that are [`Deferred`], and those that have ended
    /// are dropped.
    pub stages: Vec<Stage>,
    ticket: u64,
}

impl Job {
    /// A job that runs `stages` on `device`, after every job made for that device before it.
    pub fn new(phase: &'static str, device: Entity, stages: impl IntoIterator<Item = Stage>) -> Self {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        Self {
            phase,
            cadence: Cadence::default(),
            redo: Redo::default(),
            device,
            subject: None,
            stages: stages.into_iter().collect(),
            ticket: TICKETS.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// Has the stages' outputs inserted on `subject`.
    #[must_use]
    pub fn about(mut self, subject: Entity) -> Self {
        self.subject = Some(subject);
        self
    }

    /// Says how often such a job comes up, if that is not in every step.
    #[must_use]
    pub fn cadence(mut self, cadence: Cadence) -> Self {
        self.cadence = cadence;
        self
    }

    /// Says whether the job may be redone with its batch.
    #[must_use]
    pub fn redo(mut self, redo: Redo) -> Self {
        self.redo = redo;
        self
    }

    /// The job's place in the queue. Lower runs first.
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// About how many stages it has, counting those that are deferred and not those that were dropped.
    pub fn num_stages(&self, progress: &JobProgress) -> usize {
        let deferred = self.stages[progress.placements.len()..].iter().filter_map(Deferred::of);
        self.stages.len() + deferred.map(|deferred| deferred.num_stages() - 1).sum::<usize>()
    }

    /// Frees the stages that have ended, with their payloads and placements.
    pub fn drop_finished_stages(&mut self, progress: &mut JobProgress) {
        let count = std::mem::take(&mut progress.finished);
        self.stages.drain(..count);
        progress.placements.drain(..count);
        progress.dispatched -= count;
        progress.dropped += count;
    }
}

/// How often a job comes up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cadence {
    /// In every training step.
    #[default]
    EveryStep,
    /// In every round of generation. A round may serve several steps, and may run while the step before it trains.
    EveryRound,
    /// In each evaluation, which is no part of a step's time.
    Evaluation,
    /// Once in a run, as loading and export do.
    Once,
}

/// Whether a job about an experience batch may be redone, when one of its stages has run out of memory and cannot simply
/// be [retried](Retry).
///
/// To redo a batch is to drop all its queued jobs, and to have the systems that made them make them again in smaller
/// shapes. A job that changes a [`Saved`](crate::Saved) resource is never redone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Redo {
    /// Nothing that this job or an earlier one of the batch has done would be wrong to do twice.
    #[default]
    WithBatch,
    /// The run fails instead. This suits a job that comes after the batch has changed a model.
    Never,
}

/// How far a job has come.
#[derive(Component, Debug, Default)]
pub struct JobProgress {
    /// A placement for each stage, from the first, whose needs will be met.
    pub placements: Vec<Placement>,
    /// How many stages have been sent to the device.
    pub dispatched: usize,
    /// How many stages have ended.
    pub finished: usize,
    /// How many ended stages have been dropped from the job. The other fields do not count them.
    pub dropped: usize,
    /// The resource for lack of which the next stage cannot be placed.
    pub waiting_for: Option<Entity>,
    /// The metrics of the stages that have ended. They reach the step only when the whole job has.
    pub metrics: Metrics,
}

/// The unit of placement, such as one layer's forward pass or one shard's update.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Stage {
    /// The only resources that its kernel can reach.
    pub needs: Vec<ResourceUse>,
    /// The arithmetic and the scratch memory that the stage is expected to take.
    pub cost: Cost,
    /// Plain data for the kernel that is registered for its type.
    pub payload: Payload,
    /// Whether it may be run again after an allocation in it has failed.
    pub retry: Retry,
    /// How many like stages it stands for. Only in a plan is that more than 1.
    pub repeats: u64,
    /// What stands for its kernel's output in a plan, where no kernel runs.
    pub simulated_output: Option<SimulatedOutput>,
}

impl Stage {
    /// A stage with no needs yet.
    pub fn new<P: Any + Send + Sync>(payload: P) -> Self {
        let payload = Payload { type_name: std::any::type_name::<P>(), value: Arc::new(payload) };
        Self {
            needs: Vec::new(),
            cost: Cost::default(),
            payload,
            retry: Retry::Never,
            repeats: 1,
            simulated_output: None,
        }
    }

    /// Declares how the stage uses `resources`.
    #[must_use]
    pub fn needs(mut self, access: Access, resources: impl IntoIterator<Item = Entity>) -> Self {
        self.needs.extend(resources.into_iter().map(|resource| ResourceUse { resource, access }));
        self
    }

    /// Sets the estimate of its arithmetic, and of the memory that it holds only while it runs.
    #[must_use]
    pub fn costs(mut self, flops: u64, scratch_bytes: u64) -> Self {
        self.cost = Cost { flops, scratch_bytes, ..self.cost };
        self
    }

    /// Sets the estimate of the bytes that it reads, if it goes over its needs more than once.
    #[must_use]
    pub fn rereads(mut self, bytes: u64) -> Self {
        self.cost.reread_bytes = bytes;
        self
    }

    /// Has the stage stand for `count` times as many stages of a real run.
    #[must_use]
    pub fn repeated(mut self, count: u64) -> Self {
        self.repeats = self.repeats.saturating_mul(count);
        self
    }

    /// Says when it may be run again after an allocation in it has failed.
    #[must_use]
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = retry;
        self
    }

    /// Has a plan insert what `make` returns on the job's subject, in place of the kernel's output. A real run never
    /// calls `make`.
    #[must_use]
    pub fn simulated_output<B: Bundle>(mut self, make: impl Fn() -> B + Send + Sync + 'static) -> Self {
        self.simulated_output = Some(SimulatedOutput(Arc::new(move |subject| {
            subject.insert(make());
        })));
        self
    }
}

/// What a stage yields in a plan. See [`Stage::simulated_output`].
#[derive(Clone)]
pub struct SimulatedOutput(Arc<dyn Fn(&mut EntityWorldMut<'_>) + Send + Sync>);

impl SimulatedOutput {
    /// Inserts the output on the job's `subject`.
    pub fn deliver(&self, subject: &mut EntityWorldMut<'_>) {
        self.0(subject);
    }
}

impl fmt::Debug for SimulatedOutput {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SimulatedOutput")
    }
}

/// When a stage that ran out of memory may be run again, once other resources have been evicted.
///
/// Other ranks know nothing of a retry. So a stage that may be retried allocates nothing after it starts a collective.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retry {
    /// The kernel may have had an effect that must not happen twice.
    Never,
    /// Only if the kernel had not yet asked to change a resource. This suits one that creates resources, and one that
    /// allocates all it needs before it updates them in place.
    BeforeWriting,
    /// At any point, because running the kernel twice has the same effect as running it once.
    Always,
}

/// A stage's use of one resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResourceUse {
    /// An entity with a [`Footprint`](crate::Footprint).
    pub resource: Entity,
    /// What the stage does with it.
    pub access: Access,
}

/// What a stage does with a resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Gives it its first contents.
    Create,
    /// Leaves it unchanged.
    Read,
    /// Changes it in place.
    Write,
    /// Has its bytes sent to a sink after the stage, from the tier where it lies. Later stages may read it meanwhile.
    Stream,
    /// Uses it for the last time. Its memory is freed and its entity despawned.
    Consume,
}

impl Access {
    /// Whether the resource is afterwards not what it was.
    pub fn changes(self) -> bool {
        !matches!(self, Self::Read | Self::Stream)
    }
}

/// An estimate of what a stage takes, beyond its needs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Floating-point operations.
    pub flops: u64,
    /// Memory held only while the stage runs.
    pub scratch_bytes: u64,
    /// The bytes that it reads beyond going over its needs once.
    pub reread_bytes: u64,
}

/// A stage's plain data.
#[derive(Debug, Clone)]
pub struct Payload {
    type_name: &'static str,
    value: Arc<dyn Any + Send + Sync>,
}

impl Payload {
    /// The payload's value, to be downcast.
    pub fn value(&self) -> &(dyn Any + Send + Sync) {
        &*self.value
    }

    /// The name of its type, without the module.
    pub fn name(&self) -> &'static str {
        self.type_name.rsplit("::").next().unwrap_or(self.type_name)
    }
}
