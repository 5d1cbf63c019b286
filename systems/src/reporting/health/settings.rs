//! What the health plugin knows of the run's algorithm.

use bevy_ecs::prelude::Resource;

/// Keeps [`Health`](super::Health) up to date, and logs each of its findings as a warning.
#[derive(Resource, Debug, Clone)]
pub struct HealthPlugin {
    /// Whether the policy learns from rewards. In distillation they are only measured.
    pub learns_from_rewards: bool,
    /// Whether a completion is compared with its group, so that a group of equal rewards teaches nothing.
    pub compares_groups: bool,
    /// Whether the run is a new branch, to which the history in its checkpoint does not apply.
    pub is_new_branch: bool,
}
