//! The optimizer of each model that a task trains.

use anyhow::Result;
use tidepool_config::{Optimizer, OptimizerKind, Run};
use tidepool_train::ResolvedOptimizer;

use super::task::Task;
use crate::library::Library;
use crate::models::{Models, RunModel};

/// The optimizers that the models' plugins are given.
#[derive(Clone)]
pub struct ModelOptimizers {
    /// The policy's optimizer. `None` if the policy only generates.
    pub policy: Option<ResolvedOptimizer>,
    pub critic: Option<ResolvedOptimizer>,
}

impl ModelOptimizers {
    /// The optimizers for `task`. The algorithm's defaults must have been filled into `run`.
    pub fn resolve(run: &Run, task: Task, models: &Models, library: &Library) -> Result<Self> {
        let resolve = |settings: &Optimizer, model: &RunModel| {
            let path = format!("{}.optimizer", model.section);
            ResolvedOptimizer::new(settings, &path, &model.network, &library.optimizers)
        };
        match task {
            Task::Train | Task::SelfTest => {
                let critic = run.critic.as_ref().zip(models.critic.as_ref());
                Ok(Self {
                    policy: Some(resolve(&run.policy.optimizer, &models.policy)?),
                    critic: critic.map(|(critic, model)| resolve(&critic.optimizer, model)).transpose()?,
                })
            }
            Task::Evaluate if run.has_rewards() => Ok(Self { policy: None, critic: None }),
            Task::Evaluate => {
                // Only a model that could be trained measures a loss. Plain SGD has no state to make room for.
                let mut stateless = run.policy.optimizer.clone();
                stateless.kind = OptimizerKind::SGD;
                Ok(Self { policy: Some(resolve(&stateless, &models.policy)?), critic: None })
            }
        }
    }
}
