//! Checks a config and gathers all that it names but the weights, cheapest first, so that a mistake shows early.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use tidepool_algorithm::{GroupFilter, Objective, RouteShape};
use tidepool_collective::Mesh;
use tidepool_config::{OldLogprobs, Part, Run, Schema, setting_error};
use tidepool_model::Network;
use tidepool_reward::{Agent, Environment, Rewards};
use tidepool_rollout::{Sampling, StopStrings};
use tidepool_servers::{EngineConnector, VllmConnector, build_engine};
use tidepool_train::route_shape;

use super::checks::{check_balance_loss, check_best_metric, check_chat_template, check_kinds, check_stop_ids};
use super::data_split::{DataSplit, LengthLimits};
use super::datasets::Datasets;
use super::optimizers::{ModelOptimizers, fill_in_optimizer_args};
use super::task::Task;
use super::user_code::{build_environment, start_agent, start_user_code};
use crate::hardware::{Hardware, Target};
use crate::library::{Library, PluginEdit};
use crate::models::{Images, Models, check_grid, locate_models};

/// Room for a reward model's own chat template.
const TEMPLATE_TOKENS: usize = 64;
/// The default of `agent.max_context`. A run is sized for sequences this long, so it is not the model's own limit.
const USUAL_AGENT_CONTEXT: usize = 4096;

/// What a run has to do, and what with. A copy shares the data and the models, so the planner can vary one cheaply.
#[derive(Clone)]
pub struct Inputs {
    pub task: Task,
    /// The config, with every default filled in but for the shapes.
    pub run: Run,
    pub objective: Objective,
    pub optimizers: ModelOptimizers,
    pub rewards: Arc<Rewards>,
    pub environment: Option<Arc<dyn Environment>>,
    pub agent: Option<Arc<dyn Agent>>,
    /// The way to vLLM or to a plugin's engine, if one generates.
    pub engine: Option<Arc<dyn EngineConnector>>,
    /// The plugins that the config names.
    pub config_plugins: Vec<PluginEdit>,
    /// What the program does to the plugins of the real run.
    pub program_plugins: Vec<PluginEdit>,
    pub hardware: Hardware,
    pub models: Arc<Models>,
    pub training: DataSplit,
    pub held_out: Option<DataSplit>,
    /// The demonstrations that an algorithm mixes into its batches.
    pub expert: Option<DataSplit>,
}

impl Inputs {
    /// Checks `run`, and builds or opens all that it names, with the parts in `library`.
    pub fn gather(mut run: Run, task: Task, library: &Library, target: Target<'_>) -> Result<Self> {
        run.validate()?;
        locate_models(&mut run)?;
        let config_plugins = library.build_plugins(&mut run.plugins)?;
        // A program's plugins are written for its training runs, and may export a model or report to a service.
        let program_plugins = match task {
            Task::Train => library.program_plugins.clone(),
            Task::SelfTest | Task::Evaluate => Vec::new(),
        };
        // A plugin may have kinds of resource of its own, which only the plan can tell.
        if config_plugins.is_empty() {
            check_kinds(&run, &[])?;
        }
        let objective = resolve_objective(&mut run, library)?;
        let rewards = Arc::new(Rewards::build(&library.rewards, &mut run.rewards)?);
        check_best_metric(&run, &objective, &rewards)?;
        let environment = build_environment(&mut run, library)?;
        let agent = start_agent(&mut run, library)?;
        let engine = engine_connector(&mut run, library)?;

        let datasets = Datasets::open(&mut run, task, objective.schema, library, agent.as_deref())?;
        start_user_code(&run, &objective, &rewards, environment.as_deref(), &datasets.prompts())?;
        if task != Task::Evaluate {
            count_steps(&mut run, &objective, datasets.training.len())?;
        }
        check_chat_template(&run)?;

        let images = expected_images(&run, &datasets)?;
        let asked_precision = run.policy.precision;
        let mut hardware = Hardware::find(&mut run, target)?;
        let tools = environment.as_ref().map(|environment| environment.tools()).unwrap_or_default();
        let models = hardware.open_models(&mut run, asked_precision, |run, hardware| {
            Models::gather(run, task, &objective, hardware, library, tools.clone(), images)
        })?;
        check_grid(hardware.mesh.grid, &run, &models)?;
        fill_in_optimizer_args(&mut run, library);
        let optimizers = ModelOptimizers::resolve(&run, task, &models, library)?;
        check_balance_loss(&run, &objective, &models.policy.network.architecture)?;
        check_stop_ids(&run, models.policy.network.vocabulary)?;
        settle_agent_context(&mut run, models.max_positions())?;

        let split = |dataset, limits| DataSplit::new(dataset, &models, &run, limits);
        let mut training = split(datasets.training, LengthLimits::of_training(&run))?;
        let held_out = datasets.held_out.map(|rows| split(rows, LengthLimits::of_held_out(&run))).transpose()?;
        let expert = datasets.expert.map(|rows| split(rows, LengthLimits::of_expert(&run))).transpose()?;
        if let Some(expert) = &expert {
            training.make_room_for(expert);
        }
        Ok(Self {
            task,
            run,
            objective,
            optimizers,
            rewards,
            environment,
            agent,
            engine,
            config_plugins,
            program_plugins,
            hardware,
            models: Arc::new(models),
            training,
            held_out,
            expert,
        })
    }

    /// These inputs under the changed settings `run`, whose data and algorithm are the same. The models are opened again.
    pub fn with_models_of(&self, mut run: Run, library: &Library) -> Result<Self> {
        let hardware = self.hardware.for_settings(&run);
        let models =
            Models::gather(&mut run, self.task, &self.objective, &hardware, library, Vec::new(), Images::Never)?;
        check_grid(hardware.mesh.grid, &run, &models)?;
        let optimizers = ModelOptimizers::resolve(&run, self.task, &models, library)?;
        Ok(Self { run, hardware, optimizers, models: Arc::new(models), ..self.clone() })
    }

    /// These inputs with completions of up to `max_new_tokens`.
    #[must_use]
    pub fn with_new_tokens(mut self, max_new_tokens: usize) -> Self {
        match &mut self.run.agent {
            Some(agent) => agent.max_context = Some(max_new_tokens + 1),
            None => self.run.rollout.max_new_tokens = max_new_tokens,
        }
        let follows_training = self.agent.is_some() || self.run.eval.max_new_tokens.is_none();
        let held_out = self.held_out.iter_mut().filter(|_| follows_training);
        for split in held_out.chain([&mut self.training]).filter(|split| split.generates()) {
            split.max_new_tokens = max_new_tokens;
        }
        self
    }

    /// The number of the last step. Step 0 only loads and evaluates, so an evaluation ends with it.
    pub fn last_step(&self) -> u64 {
        match self.task {
            Task::Train | Task::SelfTest => self.run.steps,
            Task::Evaluate => 0,
        }
    }

    /// The temperature at which the trainer takes log-probabilities. It is the sampler's, so that the two compare.
    pub fn training_temperature(&self) -> f64 {
        // Given responses were not sampled at any temperature.
        if self.training.generates() { self.run.rollout.temperature } else { 1.0 }
    }

    /// What the policy computes.
    pub fn network(&self) -> &Arc<Network> {
        &self.models.policy.network
    }

    /// The part of the policy that `rank` computes.
    pub fn network_of(&self, rank: usize) -> Arc<Network> {
        self.network().split(&Mesh::new(self.hardware.mesh.grid, rank).tensor)
    }

    /// The part of the policy that the first generating rank computes.
    pub fn generating_network(&self) -> Arc<Network> {
        let grid = self.hardware.mesh.grid;
        self.network_of(if grid.generators > 0 { grid.trainers } else { 0 })
    }

    /// The longest prompt of the samples, with its longest completion.
    pub fn longest_sequence(&self) -> usize {
        self.longest_stretched(1, usize::MAX)
    }

    /// The longest input of the reward model, when prompts may be `factor` times as long as the samples' within
    /// `context`.
    pub fn reward_model_tokens(&self, factor: usize, context: usize) -> Option<usize> {
        let (settings, model) = self.run.reward_model.as_ref().zip(self.models.reward_model.as_ref())?;
        // Its tokenizer may split the same text more finely.
        let usual = 2 * self.longest_stretched(factor, context) + TEMPLATE_TOKENS;
        Some(settings.max_tokens.unwrap_or(usual).min(model.network.architecture.max_positions))
    }

    /// The ids that end a completion.
    pub fn stop_ids(&self) -> Vec<u32> {
        let ends = self.models.tokenizer.iter().flat_map(|tokenizer| tokenizer.end_of_sequence_ids());
        BTreeSet::from_iter(ends.chain(&self.run.rollout.stop_token_ids).copied()).into_iter().collect()
    }

    /// What is recorded of each token's route through the policy's experts, for the trainer to replay.
    ///
    /// None if there are no experts, if replay is off, or if a server generates, since none reports its routes.
    pub fn replayed_routes(&self) -> Option<RouteShape> {
        route_shape(self.network()).filter(|_| self.run.train.replay_routes && !self.run.has_server())
    }

    /// How training batches are sampled.
    pub fn sampling(&self) -> Sampling {
        let rollout = &self.run.rollout;
        Sampling {
            temperature: rollout.temperature,
            top_k: rollout.top_k,
            top_p: rollout.top_p,
            min_p: rollout.min_p,
            max_new_tokens: rollout.max_new_tokens,
            stop_ids: self.stop_ids(),
            stop_strings: self.stop_strings(),
            alternatives: 0,
        }
    }

    /// The way of sampling that the engine is sized for. An agent's calls may ask for any.
    pub fn costliest_sampling(&self) -> Sampling {
        if self.agent.is_some() { Sampling::costliest(self.training.max_new_tokens) } else { self.sampling() }
    }

    fn stop_strings(&self) -> Option<StopStrings> {
        self.models.stop_strings(&self.run.rollout.stop)
    }

    /// The longest sequence when prompts may be `factor` times as long as the samples', within `context`.
    pub fn longest_stretched(&self, factor: usize, context: usize) -> usize {
        let splits = [&self.training].into_iter().chain(&self.held_out);
        splits.map(|split| split.longest_prompt(factor, context) + split.max_new_tokens).max().unwrap_or(0)
    }
}

/// Builds the algorithm of `run`, and fills in the defaults of its parts.
fn resolve_objective(run: &mut Run, library: &Library) -> Result<Objective> {
    if run.sync.lag() > 0 && run.algorithm.old_logprobs != Some(OldLogprobs::Sampler) {
        // Stale completions come from another policy than the one that ratios start from.
        run.algorithm.importance_sampling.get_or_insert_with(|| Part::named("tis"));
    }
    let objective = Objective::resolve(run, &library.algorithms)?;
    if run.has_remote_engine() && objective.schema != Schema::Rollouts {
        let setting = if run.vllm.is_some() {
            "vllm"
        } else if run.rollout.engine.is_some() {
            "rollout.engine"
        } else {
            "devices.generation_ranks"
        };
        return Err(setting_error!(setting, "this algorithm trains on given responses; remove it"));
    }
    Ok(objective)
}

/// Whether images will reach the policy of `run`. Fails if they would also reach something that takes none.
fn expected_images(run: &Run, datasets: &Datasets) -> Result<Images> {
    let has_images = datasets.has_images();
    let takes_images = has_images || run.policy.load_vision_tower == Some(true);
    if takes_images && run.has_server() {
        let setting = if run.vllm.is_some() { "vllm" } else { "rollout.engine" };
        return Err(setting_error!(
            setting,
            "a server is sent no images; remove it, or use `devices.generation_ranks`"
        ));
    } else if takes_images && run.reward_model.is_some() {
        return Err(setting_error!(
            "reward_model",
            "it reads text alone, and the run takes images; use a `judge` reward"
        ));
    }
    let has_episodes = run.environment.is_some() || run.agent.is_some();
    let is_text_only = run.has_server() || run.reward_model.is_some();
    Ok(match (has_images, has_episodes && !is_text_only) {
        (true, _) => Images::Surely,
        (false, true) => Images::Perhaps,
        (false, false) => Images::Never,
    })
}

/// Fills in `agent.max_context`, or checks it against the models' `max_positions` and the size of the cache.
fn settle_agent_context(run: &mut Run, max_positions: usize) -> Result<()> {
    let Some(agent) = &mut run.agent else { return Ok(()) };
    let most = max_positions.min(run.rollout.kv_cache_tokens.unwrap_or(usize::MAX));
    let context = *agent.max_context.get_or_insert(most.clamp(2, USUAL_AGENT_CONTEXT));
    if context > most {
        let bound = if most == max_positions { "the model's context" } else { "`rollout.kv_cache_tokens`" };
        return Err(setting_error!("agent.max_context", "is {context}, and {bound} is {most}; lower it"));
    }
    Ok(())
}

/// Turns a length in `epochs` into `steps`. Training on given responses takes one epoch, unless the config says.
fn count_steps(run: &mut Run, objective: &Objective, num_rows: usize) -> Result<()> {
    if run.has_open_length() && objective.schema != Schema::Rollouts {
        run.epochs = Some(1.0);
    }
    run.fix_length();
    let Some(epochs) = run.epochs.take() else { return Ok(()) };
    if matches!(objective.filter, GroupFilter::DynamicSampling { .. }) {
        tracing::warn!(
            "`epochs` counts the groups that are trained on, and dynamic sampling reads more prompts than that"
        );
    }
    let steps = (epochs * num_rows as f64 / run.groups_per_step() as f64).ceil() as u64;
    run.steps = run.data.start_step.saturating_add(steps);
    run.validate()
}

/// The connector of the engine that `run` names, if that is not the built-in one.
fn engine_connector(run: &mut Run, library: &Library) -> Result<Option<Arc<dyn EngineConnector>>> {
    match (&mut run.rollout.engine, &run.vllm) {
        (Some(part), _) => Ok(Some(build_engine(&library.engines, part)?.into())),
        (None, Some(settings)) => Ok(Some(Arc::new(VllmConnector(settings.clone())))),
        (None, None) => Ok(None),
    }
}
