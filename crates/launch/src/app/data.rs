//! Opens what a real run reads and a simulation does without: weights, prompts and rewards.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use tidepool_algorithm::Need;
use tidepool_config::{Data, setting_error, unknown_name};
use tidepool_dataset::{PromptStream, RowOrder};
use tidepool_model::WeightSource;
use tidepool_systems::{EvaluatePlugin, PromptsPlugin, Reference, RewardModelInput, RewardPlugin, Role};
use tidepool_tokenizer::Tokenizer;

use crate::inputs::{DataSplit, Inputs, LengthLimits, episode_part};
use crate::resolved::ResolvedRun;

/// Where each model's first weights come from, by the name of its role.
pub type WeightSources = BTreeMap<&'static str, Arc<WeightSource>>;

/// Opens the weight files of every model, downloading them if need be.
pub fn open_weight_sources(Inputs { models, run, .. }: &Inputs) -> Result<WeightSources> {
    let mut weight_sources = BTreeMap::new();
    for model in models.all() {
        weight_sources.insert(model.section, Arc::new(model.open_weights(run.seed)?));
    }
    weight_sources.extend(models.policy.open_reference(run.seed)?.map(|source| (Reference::NAME, Arc::new(source))));
    Ok(weight_sources)
}

pub fn prompts_plugin(inputs: &Inputs) -> Result<PromptsPlugin> {
    let run = &inputs.run;
    let order = if run.data.shuffle { RowOrder::Shuffled { seed: run.seed } } else { RowOrder::File };
    let training = stream(inputs, &inputs.training, order, inputs.training.limit())?;
    let expert_limit =
        LengthLimits::of_expert(run).prompt_tokens.or(run.agent.as_ref().and_then(|agent| agent.max_context));
    let expert = inputs.expert.as_ref().map(|split| stream(inputs, split, order, expert_limit)).transpose()?;
    Ok(PromptsPlugin { training, expert })
}

fn stream(inputs: &Inputs, split: &DataSplit, order: RowOrder, limit: Option<usize>) -> Result<Arc<PromptStream>> {
    let tokenizer = inputs.models.require_tokenizer()?;
    let limit = limit.expect("a resolved run has its limits");
    let stream = PromptStream::new(split.dataset.clone(), tokenizer, order, limit, inputs.run.data.overlong)?;
    stream.check(&split.suspect_rows).map(|()| Arc::new(stream))
}

pub fn evaluate_plugin(inputs: &Inputs) -> Result<Option<EvaluatePlugin>> {
    let Some(split) = &inputs.held_out else { return Ok(None) };
    let settings = &inputs.run.eval;
    let stream = stream(inputs, split, RowOrder::File, split.limit())?;
    // Every evaluation reads all the rows, so one that cannot be used is found before it can cost any steps.
    stream.all()?;
    Ok(Some(EvaluatePlugin { stream, before_training: settings.before_training, every_steps: settings.every_steps }))
}

pub fn reward_plugin(resolved: &ResolvedRun) -> Result<RewardPlugin> {
    let inputs = resolved.inputs();
    let Inputs { run, rewards, models, .. } = inputs;
    let environment_rate = run.environment.as_ref().map(|environment| environment.max_failure_rate);
    let plugin = RewardPlugin {
        rewards: rewards.clone(),
        tokenizer: models.require_tokenizer()?,
        reward_model: reward_model_input(resolved)?,
        episode_part: episode_part(run),
        are_rewards_learned: inputs.objective.needs(Need::Rewards),
        max_failed_episodes: environment_rate.or(run.agent.as_ref().map(|agent| agent.max_failure_rate)).unwrap_or(0.0),
        accuracy_of: run.eval.accuracy_of.clone(),
        pass_threshold: run.eval.pass_threshold,
        total_steps: inputs.last_step(),
        epochs_per_step: run.groups_per_step() as f64 / inputs.training.dataset.len() as f64,
        data_start_step: run.data.start_step,
    };
    let known = plugin.part_names();
    if let Some(name) = run.eval.accuracy_of.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(setting_error!("eval.accuracy_of", "{}", unknown_name("reward", name, &known)));
    }
    Ok(plugin)
}

/// How completions are put to the reward model, if the run has one.
fn reward_model_input(resolved: &ResolvedRun) -> Result<Option<RewardModelInput>> {
    let inputs = resolved.inputs();
    let max_tokens = inputs.reward_model_tokens(1, resolved.context());
    let (Some(model), Some(settings), Some(max_tokens)) =
        (&inputs.models.reward_model, &inputs.run.reward_model, max_tokens)
    else {
        return Ok(None);
    };
    let mut data = Data::default();
    data.template_date.clone_from(&inputs.run.data.template_date);
    let tokenizer = Arc::new(Tokenizer::load(&model.source, &data)?);
    let architecture = &model.network.architecture;
    let vocab_size = architecture.outline.vocab_size;
    let too_many_tokens = || setting_error!("reward_model.model", "its tokenizer has more tokens than it embeds");
    // An added token may lack an embedding if prompts do without it, as Gemma's token for images does.
    if tokenizer.ordinary_vocabulary_size() as i64 > vocab_size {
        return Err(too_many_tokens());
    }
    let splits = [&inputs.training].into_iter().chain(&inputs.held_out).filter(|split| split.generates());
    for prompt in splits.flat_map(|split| split.sample.iter()) {
        let ids = tokenizer.encode_scored(prompt.example.prompt_for(&tokenizer), "")?;
        if ids.into_iter().any(|id| i64::from(id) >= vocab_size) {
            return Err(too_many_tokens());
        }
    }
    let pad_token_id = architecture.outline.pad_token_id.and_then(|id| id.try_into().ok());
    Ok(Some(RewardModelInput { tokenizer, vocab_size, pad_token_id, max_tokens, weight: settings.weight }))
}
