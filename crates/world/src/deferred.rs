//! Stages that are made only when their device is about to need them.
//!
//! A step can have thousands of micro-batches, and each has hundreds of stages with resources of their own. Making them
//! all at once would take gigabytes, and the device would wait meanwhile.

use std::ops::Range;
use std::sync::Arc;

use bevy_ecs::prelude::Commands;

use crate::Stage;

/// A job gets this many stages of a series at once, which is all of a short one.
const FIRST_STAGES: usize = 256;

/// The payload of a stage that stands for the rest of a series of like parts, such as micro-batches. It never runs.
#[derive(Clone)]
pub struct Deferred {
    make_part: Arc<dyn Fn(&mut Commands, usize) -> Vec<Stage> + Send + Sync>,
    /// The indices of the parts that have not been made.
    parts: Range<usize>,
    stages_per_part: usize,
}

impl Deferred {
    /// The stages of `count` parts. If they are many, the last stands for those that `make_part` has yet to give.
    pub fn series(
        commands: &mut Commands,
        count: usize,
        make_part: impl Fn(&mut Commands, usize) -> Vec<Stage> + Send + Sync + 'static,
    ) -> Vec<Stage> {
        let all = Self { make_part: Arc::new(make_part), parts: 0..count, stages_per_part: 0 };
        all.make(commands, FIRST_STAGES)
    }

    /// What `stage` stands for, unless it is an ordinary one.
    pub fn of(stage: &Stage) -> Option<&Self> {
        stage.payload.value().downcast_ref()
    }

    /// Makes whole parts until they have `wanted` stages. If any part is left, a last stage stands for the rest.
    pub fn make(mut self, commands: &mut Commands, wanted: usize) -> Vec<Stage> {
        let mut stages = Vec::new();
        while let Some(index) = self.parts.next() {
            let part = (self.make_part)(commands, index);
            self.stages_per_part = part.len();
            stages.extend(part);
            if stages.len() >= wanted.max(1) && !self.parts.is_empty() {
                stages.push(Stage::new(self));
                break;
            }
        }
        stages
    }

    /// The number of stages in the latest part that was made, which is at least one.
    pub fn stages_per_part(&self) -> usize {
        self.stages_per_part
    }

    /// About how many stages are still to be made.
    pub fn num_stages(&self) -> usize {
        self.parts.len() * self.stages_per_part
    }
}
