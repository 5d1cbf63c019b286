//! A job: ordered stages for one device, and how far they have come.

use std::sync::atomic::{AtomicU64, Ordering};

use bevy_ecs::prelude::*;

use crate::{Deferred, Metrics, Placement, Stage};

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
    /// A long job holds only some at a time: one stage stands for those that are [`Deferred`], and those that have
    /// ended are dropped.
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

/// Whether a job about an experience batch may be redone, when one of its stages has run out of memory and cannot
/// simply be [retried](crate::Retry).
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
