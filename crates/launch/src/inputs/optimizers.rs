//! The optimizer of each model that a task trains.

use anyhow::Result;
use tidepool_config::{Optimizer, OptimizerKind, Part, Run};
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
                stateless.groups.clear();
                Ok(Self { policy: Some(resolve(&stateless, &models.policy)?), critic: None })
            }
        }
    }
}

/// Writes the arguments that `run` leaves open for its update rules into it, so that a later default cannot change a
/// run that has begun. A rule that cannot be built is left as it is, for [`ModelOptimizers::resolve`] to report.
pub fn fill_in_optimizer_args(run: &mut Run, library: &Library) {
    let full_args = |part: Part| library.optimizers.build(&part, "").map_or(part.args, |(_, built)| built.args);
    let of_critic = run.critic.as_mut().map(|critic| &mut critic.optimizer);
    for optimizer in [&mut run.policy.optimizer].into_iter().chain(of_critic) {
        // The built-in rules have settings of their own.
        if !optimizer.kind.is_built_in() {
            optimizer.args = full_args(optimizer.part());
        }
        for index in 0..optimizer.groups.len() {
            let part = optimizer.part_of(&optimizer.groups[index]);
            // A group with the optimizer's own rule goes on inheriting from it.
            if part.name != optimizer.kind.name() {
                optimizer.groups[index].args = full_args(part);
            }
        }
    }
}
