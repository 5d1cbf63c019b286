//! Checks a config and gathers all that it names but the weights, cheapest first, so that a mistake shows early.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use tidepool_algorithm::{GroupFilter, Need, Objective};
use tidepool_collective::Mesh;
use tidepool_config::{OldLogprobs, Part, Run, Schema, setting_error, unknown_name};
use tidepool_data::{Dataset, Environment, Rewards};
use tidepool_model::Network;
use tidepool_rollout::{Sampling, StopStrings};
use tidepool_systems::{ENVIRONMENT, RewardModel, Role};
use tidepool_world::ResourceKind;

use crate::Library;
use crate::hardware::{Hardware, Target};
use crate::library::Change;
use crate::models::Models;
use crate::ranks::check_grid;
use crate::split::{Limits, Split};

/// Room for a reward model's own chat template.
const TEMPLATE_TOKENS: usize = 64;

/// How the name of a checksum of the user's code ends.
pub const CODE: &str = ".args.file";

/// What a run has to do, and what with.
pub struct Workload {
    /// With every default filled in, but for the shapes.
    pub run: Run,
    pub objective: Objective,
    pub rewards: Arc<Rewards>,
    pub environment: Option<Arc<dyn Environment>>,
    /// Those that the config names.
    pub plugins: Vec<Change>,
    /// Whether the policy is only evaluated, and so has no optimizer and is not exported.
    pub is_frozen: bool,
    pub hardware: Hardware,
    pub models: Models,
    pub training: Split,
    pub held_out: Option<Split>,
    pub expert: Option<Split>,
}

impl Workload {
    pub fn gather(mut run: Run, library: &Library, target: Target<'_>) -> Result<Self> {
        run.validate()?;
        crate::models::locate(&mut run)?;
        let plugins = library.build_plugins(&mut run.plugins)?;
        // A plugin may have kinds of its own, which only the plan can tell.
        if plugins.is_empty() {
            check_kinds(&run, &[])?;
        }
        if run.sync.lag() > 0 && run.algorithm.old_logprobs != Some(OldLogprobs::Sampler) {
            // Stale completions come from another policy than the one that ratios start from.
            run.algorithm.importance_sampling.get_or_insert_with(|| Part::named("tis"));
        }
        let objective = Objective::resolve(&mut run, &library.algorithms)?;
        if run.has_remote_engine() && objective.schema != Schema::Rollouts {
            let setting = if run.vllm.is_some() { "vllm" } else { "devices.generation_ranks" };
            return Err(setting_error!(setting, "this algorithm trains on given responses; remove it"));
        }
        let rewards = Arc::new(Rewards::build(&library.rewards, &mut run.rewards)?);
        check_best_metric(&run, &objective, &rewards)?;
        let environment = build_environment(&mut run, library)?;
        let (training, held_out, expert) = open_data(&mut run, objective.schema)?;
        let prompts = [&training].into_iter().chain(&held_out).filter(|dataset| dataset.schema() == Schema::Rollouts);
        start_user_code(&run, &objective, &rewards, environment.as_deref(), &Vec::from_iter(prompts))?;
        if run.has_open_length() && objective.schema != Schema::Rollouts {
            run.epochs = Some(1.0);
        }
        run.fix_length();
        if let Some(epochs) = run.epochs.take() {
            if matches!(objective.filter, GroupFilter::DynamicSampling { .. }) {
                tracing::warn!(
                    "`epochs` counts the groups that are trained on, and dynamic sampling reads more prompts than that"
                );
            }
            let steps = (epochs * training.len() as f64 / run.groups_per_step() as f64).ceil() as u64;
            run.steps = run.data.start_step.saturating_add(steps);
            run.validate()?;
        }
        if let Some(path) = &run.data.chat_template
            && let Err(error) = std::fs::read(path)
        {
            return Err(setting_error!(
                "data.chat_template",
                "cannot read {}: {error}; give the path of a Jinja file",
                path.display()
            ));
        }
        let hardware = Hardware::find(&mut run, target)?;
        let tools = environment.as_ref().map(|environment| environment.tools()).unwrap_or_default();
        let models = Models::gather(&mut run, &objective, &hardware, tools)?;
        check_grid(hardware.mesh.grid, &run, &models)?;
        let vocabulary = models.policy.network.vocabulary;
        if let Some(id) = run.rollout.stop_token_ids.iter().find(|&&id| i64::from(id) >= vocabulary) {
            return Err(setting_error!(
                "rollout.stop_token_ids",
                "{id} is not a token; this model's ids are below {vocabulary}"
            ));
        }
        let (new_tokens, prompt_tokens) = (run.rollout.max_new_tokens, run.data.max_prompt_tokens);
        let split = |dataset, prompt, response| Split::new(dataset, &models, &run, Limits { prompt, response });
        let mut training =
            split(training, ("data.max_prompt_tokens", prompt_tokens), ("rollout.max_new_tokens", new_tokens))?;
        let held_out_limit = ("eval.max_new_tokens", run.eval.max_new_tokens.unwrap_or(new_tokens));
        let held_out = held_out
            .map(|dataset| split(dataset, ("eval.max_prompt_tokens", run.eval.max_prompt_tokens), held_out_limit))
            .transpose()?;
        // A demonstration may be as long as a rollout with its prompt.
        let expert_limit = ("data.max_prompt_tokens", prompt_tokens.map(|tokens| tokens + new_tokens));
        let expert = expert.map(|dataset| split(dataset, expert_limit, ("data.expert", 0))).transpose()?;
        expert.iter().for_each(|expert| training.make_room_for(expert));
        Ok(Self {
            run,
            objective,
            rewards,
            environment,
            plugins,
            is_frozen: false,
            hardware,
            models,
            training,
            held_out,
            expert,
        })
    }

    /// What the policy computes.
    pub fn network(&self) -> &Arc<Network> {
        &self.models.policy.network
    }

    /// The part of that which `rank` computes.
    pub fn network_of(&self, rank: usize) -> Arc<Network> {
        self.network().split(&Mesh::new(self.hardware.mesh.grid, rank).tensor)
    }

    /// The part that the first generating rank computes.
    pub fn generating_network(&self) -> Arc<Network> {
        let grid = self.hardware.mesh.grid;
        self.network_of(if grid.generators > 0 { grid.trainers } else { 0 })
    }

    /// The longest prompt of the samples, with its longest completion.
    pub fn longest_sequence(&self) -> usize {
        self.longest_stretched(1, usize::MAX)
    }

    /// The longest input of the reward model, when prompts may be `factor` times as long as the samples' within `context`.
    pub fn judged_tokens(&self, factor: usize, context: usize) -> Option<usize> {
        let (settings, member) = self.run.reward_model.as_ref().zip(self.models.reward_model.as_ref())?;
        // Its tokenizer may split the same text more finely.
        let usual = 2 * self.longest_stretched(factor, context) + TEMPLATE_TOKENS;
        Some(settings.max_tokens.unwrap_or(usual).min(member.network.architecture.max_positions))
    }

    /// The ids that end a completion.
    pub fn stop_ids(&self) -> Vec<u32> {
        let ends = self.models.tokenizer.iter().flat_map(|tokenizer| tokenizer.end_of_sequence_ids());
        BTreeSet::from_iter(ends.chain(&self.run.rollout.stop_token_ids).copied()).into_iter().collect()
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

    fn stop_strings(&self) -> Option<StopStrings> {
        self.models.stop_strings(&self.run.rollout.stop)
    }

    /// The longest sequence when prompts may be `factor` times as long as the samples', within `context`.
    pub fn longest_stretched(&self, factor: usize, context: usize) -> usize {
        let splits = [&self.training].into_iter().chain(&self.held_out);
        splits.map(|split| split.longest_prompt(factor, context) + split.max_new_tokens).max().unwrap_or(0)
    }
}

pub fn build_environment(run: &mut Run, library: &Library) -> Result<Option<Arc<dyn Environment>>> {
    let Some(settings) = &mut run.environment else { return Ok(None) };
    let (environment, part) = library.environments.build(&settings.part(), "environment")?;
    settings.args = part.args;
    Ok(Some(environment.into()))
}

/// The training rows, the held-out ones and the demonstrations.
pub fn open_data(run: &mut Run, schema: Schema) -> Result<(Dataset, Option<Dataset>, Option<Dataset>)> {
    let (data, held_out_schema) = (run.data.clone(), if run.has_rewards() { Schema::Rollouts } else { schema });
    if data.eval_fraction > 0.0 && held_out_schema != schema {
        let remedy = "remove the rewards to measure their loss, or name prompts in `data.eval`";
        return Err(setting_error!(
            "data.eval_fraction",
            "would hold out given responses, which rewards cannot score; {remedy}"
        ));
    }
    let is_only_evaluated = run.steps == 0 && data.train == data.eval;
    let [mut training, held_out, expert] = run.data.lists_mut();
    if is_only_evaluated {
        training.0 = held_out.0;
    }
    let open = |schema, (setting, sources): (_, &mut Vec<_>)| {
        (!sources.is_empty()).then(|| Dataset::open(schema, sources, &data, setting)).transpose()
    };
    let (mut training, mut held_out) =
        (Dataset::open(schema, training.1, &data, training.0)?, open(held_out_schema, held_out)?);
    if data.eval_fraction > 0.0 {
        let [kept, taken] = training.split(data.eval_fraction)?;
        (training, held_out) = (kept, held_out.into_iter().chain([taken]).reduce(Dataset::followed_by));
    }
    Ok((training, held_out, open(Schema::Demonstrations, expert)?))
}

/// Loads the rewards and the environment, and checks them against the `prompts` that they will get.
fn start_user_code(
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

pub fn check_kinds(run: &Run, others: &[ResourceKind]) -> Result<()> {
    let known = Vec::from_iter(BTreeSet::from_iter(ResourceKind::BUILT_IN.iter().chain(others).map(|kind| kind.0)));
    for (path, kinds) in [("devices.pin", &run.devices.pin), ("devices.offload", &run.devices.offload)] {
        if let Some(kind) = kinds.iter().find(|kind| !known.contains(&kind.as_str())) {
            return Err(setting_error!(path, "{}", unknown_name("kind of resource", kind, &known)));
        }
    }
    match run.devices.pin.iter().find(|kind| run.devices.offload.contains(kind)) {
        Some(kind) => Err(setting_error!("devices.offload", "`{kind}` is also in `devices.pin`; remove it from one")),
        None => Ok(()),
    }
}

fn check_best_metric(run: &Run, objective: &Objective, rewards: &Rewards) -> Result<()> {
    let mut names: Vec<&str> =
        rewards.names().iter().map(AsRef::as_ref).chain(run.reward_model.as_ref().map(|_| RewardModel::NAME)).collect();
    names.extend(run.environment.as_ref().map(|_| ENVIRONMENT));
    names.push(if run.has_rewards() { "reward" } else { "loss" });
    names.extend((objective.schema == Schema::Preferences && !run.has_rewards()).then_some("accuracy"));
    let (name, known) = (&run.checkpoint.best_metric, Vec::from_iter(names.iter().map(|name| format!("eval/{name}"))));
    if run.checkpoint.keep_best == 0 {
        Ok(())
    } else if !run.data.has_eval() {
        Err(setting_error!(
            "checkpoint.keep_best",
            "needs evaluations to choose by; name held-out files in `data.eval`"
        ))
    } else if !known.contains(name) {
        Err(setting_error!(
            "checkpoint.best_metric",
            "{}",
            unknown_name("metric", name, &Vec::from_iter(known.iter().map(String::as_str)))
        ))
    } else if name == "eval/loss" && !run.checkpoint.best_is_lowest {
        Err(setting_error!(
            "checkpoint.best_is_lowest",
            "must be true for a loss, or the worst checkpoints would be kept"
        ))
    } else {
        Ok(())
    }
}
