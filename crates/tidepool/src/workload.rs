//! Checks a config and gathers all that it names but the weights, cheapest first, so that a mistake shows early.

use std::sync::Arc;

use anyhow::Result;
use tidepool_algorithm::{Library, Objective};
use tidepool_config::{Run, Schema, setting_error, unknown_name};
use tidepool_data::{Dataset, Rewards, builtin_rewards};
use tidepool_model::Network;
use tidepool_rollout::Sampling;
use tidepool_systems::{RewardModel, Role};
use tidepool_world::ResourceKind;

use crate::hardware::Hardware;
use crate::models::Models;
use crate::split::{Limits, Split};

/// Room for a reward model's own chat template.
const TEMPLATE_TOKENS: usize = 64;

/// What a run has to do, and what with.
pub struct Workload {
    /// With every default filled in, but for the shapes.
    pub run: Run,
    pub objective: Objective,
    pub rewards: Arc<Rewards>,
    pub hardware: Hardware,
    pub models: Models,
    pub training: Split,
    pub held_out: Option<Split>,
    pub expert: Option<Split>,
}

impl Workload {
    /// With `card`, for that kind of GPU in place of this machine's device.
    pub fn gather(mut run: Run, library: &Library, card: Option<&str>) -> Result<Self> {
        run.validate()?;
        check_kinds(&run)?;
        let objective = Objective::resolve(&mut run, library)?;
        let rewards = Arc::new(Rewards::build(&builtin_rewards(), &mut run.rewards)?);
        check_best_metric(&run, &objective, &rewards)?;
        let open = |schema, files: &[String], path| {
            let dataset = Dataset::open_as(schema, files, &run.data, path)?;
            if schema == Schema::Rollouts { rewards.check(&dataset).map(|()| dataset) } else { Ok(dataset) }
        };
        let open_if_named =
            |schema, files: &[String], path| (!files.is_empty()).then(|| open(schema, files, path)).transpose();
        let training = open(objective.schema, &run.data.train, "data.train")?;
        let held_out = open_if_named(
            if has_rewards(&run) { Schema::Rollouts } else { objective.schema },
            &run.data.eval,
            "data.eval",
        )?;
        let expert = open_if_named(Schema::Demonstrations, &run.data.expert, "data.expert")?;
        if let Some(epochs) = run.epochs.take() {
            run.steps = (epochs * training.len() as f64 / run.groups_per_step() as f64).ceil() as u64;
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
        let hardware = match card {
            Some(name) => Hardware::of_card(&mut run, name)?,
            None => Hardware::find(&mut run)?,
        };

        let models = Models::gather(&mut run, &objective, &hardware)?;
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
        Ok(Self { run, objective, rewards, hardware, models, training, held_out, expert })
    }

    /// What the policy computes.
    pub fn network(&self) -> &Arc<Network> {
        &self.models.policy.network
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

    /// How training batches are sampled.
    pub fn sampling(&self, stop_ids: Vec<u32>) -> Sampling {
        let rollout = &self.run.rollout;
        Sampling {
            temperature: rollout.temperature,
            top_k: rollout.top_k,
            top_p: rollout.top_p,
            max_new_tokens: rollout.max_new_tokens,
            stop_ids,
        }
    }

    fn longest_stretched(&self, factor: usize, context: usize) -> usize {
        let splits = [&self.training].into_iter().chain(&self.held_out);
        splits.map(|split| split.longest_prompt(factor, context) + split.max_new_tokens).max().unwrap_or(0)
    }
}

pub fn has_rewards(run: &Run) -> bool {
    !run.rewards.is_empty() || run.reward_model.is_some()
}

fn check_kinds(run: &Run) -> Result<()> {
    let known: Vec<_> = ResourceKind::BUILT_IN.iter().map(|kind| kind.0).collect();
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
    names.push(if has_rewards(run) { "reward" } else { "loss" });
    names.extend((objective.schema == Schema::Preferences && !has_rewards(run)).then_some("accuracy"));
    let (name, known) = (&run.checkpoint.best_metric, Vec::from_iter(names.iter().map(|name| format!("eval/{name}"))));
    if run.checkpoint.keep_best == 0 {
        Ok(())
    } else if run.data.eval.is_empty() {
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
