//! A step is an entity that stays open while anything is part of it.

use std::ops::RangeInclusive;
use std::time::Instant;

use bevy_ecs::prelude::*;

use crate::Metrics;

/// The step in progress. The first loads the models, and each later one trains on one batch.
#[derive(Component, Debug)]
#[require(Metrics)]
#[non_exhaustive]
pub struct Step {
    /// The step's number. Training starts with step 1.
    pub number: u64,
    /// Whether the process starts with it. It is then step 0, or the step that a checkpoint ends with.
    pub is_first: bool,
    /// Whether the run ends with it. To end the run early, set this when the step has just become [`Evaluated`].
    pub is_last: bool,
    /// When the step opened.
    pub opened: Instant,
}

impl Step {
    /// Step `number` of `all`, opening now.
    pub fn new(number: u64, all: &RangeInclusive<u64>) -> Self {
        Self { number, is_first: number == *all.start(), is_last: number == *all.end(), opened: Instant::now() }
    }
}

/// Added to a step when the parts that it opened with are gone. A plugin that changes saved tensors starts from here.
///
/// The step that a checkpoint ends with does not get it again on resume.
#[derive(Component, Debug)]
pub struct Trained;

/// Added to a [`Trained`] step when it has no parts left. A checkpoint holds the run as it is at this moment.
///
/// What starts from here, such as evaluation and export, must not change a saved tensor, and is done again on resume.
#[derive(Component, Debug)]
pub struct Whole;

/// Added to a [`Whole`] step when it has no parts left, so its metrics include any evaluation.
/// It is added again on resume.
#[derive(Component, Debug)]
pub struct Evaluated;

/// Added to a step when its metrics are final. It is despawned in the next tick.
#[derive(Component, Debug)]
pub struct Finished;

/// Makes a step wait until this entity is despawned. A job's metrics go to the step that it is part of.
#[derive(Component, Debug, Clone, Copy)]
#[relationship(relationship_target = Parts)]
pub struct PartOf(pub Entity);

/// What a step is waiting for.
#[derive(Component, Debug)]
#[relationship_target(relationship = PartOf)]
pub struct Parts(Vec<Entity>);
