//! Starts the code that a config names: its rewards, its environment and its agent.

use std::sync::Arc;

use anyhow::Result;
use tidepool_algorithm::{Need, Objective};
use tidepool_config::{Run, setting_error};
use tidepool_dataset::Dataset;
use tidepool_reward::{Agent, Environment, Rewards};
use tidepool_systems::{AGENT, ENVIRONMENT};

use crate::library::Library;

/// How the name of a fingerprint ends if it is that of the user's code.
pub const CODE_SUFFIX: &str = ".args.file";

/// The name of the part of a score that comes from an episode itself, if the run has episodes.
pub fn episode_part(run: &Run) -> Option<&'static str> {
    run.environment.as_ref().map(|_| ENVIRONMENT).or(run.agent.as_ref().map(|_| AGENT))
}

/// Builds the config's environment, if it has one, and fills in the defaults of its settings.
pub fn build_environment(run: &mut Run, library: &Library) -> Result<Option<Arc<dyn Environment>>> {
    let Some(settings) = &mut run.environment else { return Ok(None) };
    let is_named = |names: Vec<&str>| names.contains(&settings.name.as_str());
    if is_named(library.agents.names()) && !is_named(library.environments.names()) {
        return Err(setting_error!("environment.name", "`{}` plays whole episodes; name it in `agent`", settings.name));
    }
    let (environment, part) = library.environments.build(&settings.part(), "environment")?;
    settings.args = part.args;
    Ok(Some(environment.into()))
}

/// Builds and loads the config's agent, if it has one, and fills in the defaults of its settings.
pub fn start_agent(run: &mut Run, library: &Library) -> Result<Option<Arc<dyn Agent>>> {
    let Some(settings) = &mut run.agent else { return Ok(None) };
    let (agent, part) = library.agents.build(&settings.part(), "agent")?;
    settings.args = part.args;
    agent.start().map_err(|error| setting_error!("agent", "{error:#}"))?;
    Ok(Some(agent.into()))
}

/// Loads the rewards and the environment, and checks them against the `prompts` that they will get.
pub fn start_user_code(
    run: &Run,
    objective: &Objective,
    rewards: &Rewards,
    environment: Option<&dyn Environment>,
    prompts: &[&Dataset],
) -> Result<()> {
    if prompts.is_empty() && run.has_episodes() {
        let setting = if run.agent.is_some() { "agent" } else { "environment" };
        return Err(setting_error!(
            setting,
            "this algorithm generates nothing, and there is no `data.eval`; remove it"
        ));
    }
    if let Some(environment) = environment {
        prompts
            .iter()
            .try_for_each(|rows| environment.start(&rows.get(0)?))
            .map_err(|error| setting_error!("environment", "{error:#}"))?;
    }
    if run.agent.is_some() && rewards.names().iter().any(|name| name == AGENT) {
        return Err(setting_error!(
            "rewards",
            "the agent's own reward is called `{AGENT}`; give this one another `label`"
        ));
    }
    rewards.start(prompts)?;
    let are_episodes_rewarded = run.agent.is_some() || environment.is_some_and(Environment::gives_rewards);
    if run.reward_model.is_some() || are_episodes_rewarded {
        return Ok(());
    }
    if run.rewards.is_empty() && environment.is_some() && (objective.needs(Need::Rewards) || run.data.has_eval()) {
        return Err(setting_error!("rewards", "needs at least one reward, since the environment gives none"));
    }
    prompts.iter().try_for_each(|rows| rewards.require_coverage(rows))
}
