//! The optimizer of each model that a task trains.

use tidepool_config::{Optimizer, OptimizerKind, Run};

use super::task::Task;

/// The optimizers that the models' plugins are given.
#[derive(Clone)]
pub struct Optimizers {
    /// The policy's optimizer. `None` if the policy only generates.
    pub policy: Option<Optimizer>,
    pub critic: Option<Optimizer>,
}

impl Optimizers {
    /// The optimizers for `task`. The algorithm's defaults must have been filled into `run`.
    pub fn of(run: &Run, task: Task) -> Self {
        match task {
            Task::Train | Task::SelfTest => Self {
                policy: Some(run.policy.optimizer.clone()),
                critic: run.critic.as_ref().map(|critic| critic.optimizer.clone()),
            },
            Task::Evaluate if run.has_rewards() => Self { policy: None, critic: None },
            Task::Evaluate => {
                // Only a model that could be trained measures a loss. Plain SGD has no state to make room for.
                let mut stateless = run.policy.optimizer.clone();
                stateless.kind = OptimizerKind::Sgd;
                Self { policy: Some(stateless), critic: None }
            }
        }
    }
}
