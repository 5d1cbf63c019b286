//! A step is an entity that stays open while anything is part of it.

use std::time::Instant;

use bevy_ecs::prelude::*;

use crate::Metrics;

/// The step in progress. Step 0 loads the models, and each later one trains on one batch.
#[derive(Component, Debug)]
#[require(Metrics)]
#[non_exhaustive]
pub struct Step {
    /// Its number.
    pub number: u64,
    /// Whether the run ends with it.
    pub is_last: bool,
    /// When it opened.
    pub opened: Instant,
}

impl Step {
    /// A step that opens now.
    pub fn new(number: u64, is_last: bool) -> Self {
        Self { number, is_last, opened: Instant::now() }
    }
}

/// Added to a step when the parts that it opened with are gone. Evaluation and saving start from here.
#[derive(Component, Debug)]
pub struct Trained;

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
