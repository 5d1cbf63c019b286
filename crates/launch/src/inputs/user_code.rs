//! Starts the code that a config names: its rewards and its environment.

use std::sync::Arc;

use anyhow::Result;
use tidepool_algorithm::{Need, Objective};
use tidepool_config::{Run, setting_error};
use tidepool_dataset::Dataset;
use tidepool_reward::{Environment, Rewards};

use crate::library::Library;

/// How the name of a fingerprint ends if it is that of a reward's or an environment's code.
pub const CODE_SUFFIX: &str = ".args.file";

/// Builds the config's environment, if it has one, and fills in the defaults of its settings.
pub fn build_environment(run: &mut Run, library: &Library) -> Result<Option<Arc<dyn Environment>>> {
    let Some(settings) = &mut run.environment else { return Ok(None) };
    let (environment, part) = library.environments.build(&settings.part(), "environment")?;
    settings.args = part.args;
    Ok(Some(environment.into()))
}

/// Loads the rewards and the environment, and checks them against the `prompts` that they will get.
pub fn start_user_code(
    run: &Run,
    objective: &Objective,
    rewards: &Rewards,
    environment: Option<&dyn Environment>,
    prompts: &[&Dataset],
) -> Result<()> {
    if let Some(environment) = environment {
        if prompts.is_empty() {
            return Err(setting_error!(
                "environment",
                "this algorithm generates nothing, and there is no `data.eval`; remove it"
            ));
        }
        prompts
            .iter()
            .try_for_each(|rows| environment.start(&rows.get(0)?))
            .map_err(|error| setting_error!("environment", "{error:#}"))?;
    }
    rewards.start(prompts)?;
    if run.reward_model.is_some() || environment.is_some_and(|environment| environment.gives_rewards()) {
        return Ok(());
    }
    if run.rewards.is_empty() && environment.is_some() && (objective.needs(Need::Rewards) || run.data.has_eval()) {
        return Err(setting_error!("rewards", "needs at least one reward, since the environment gives none"));
    }
    prompts.iter().try_for_each(|rows| rewards.require_coverage(rows))
}
