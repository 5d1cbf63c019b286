//! The plugins that bring prompts and rewards into a real run.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use tidepool_config::{Data, setting_error, unknown_name};
use tidepool_data::{Order, PromptStream, Tokenizer};
use tidepool_model::WeightSource;
use tidepool_systems::{EvaluatePlugin, Reference, RewardModelInput, RewardPlugin, Role};

use crate::Plan;
use crate::split::Split;
use crate::workload::Workload;

/// By section. This downloads the weights if need be.
pub(crate) fn open_origins(
    Workload { models, run, .. }: &Workload,
) -> Result<BTreeMap<&'static str, Arc<WeightSource>>> {
    let mut origins = BTreeMap::new();
    for member in models.all() {
        origins.insert(member.section, Arc::new(member.open_origin(run.seed)?));
    }
    origins.extend(models.policy.open_reference(run.seed)?.map(|origin| (Reference::NAME, Arc::new(origin))));
    Ok(origins)
}

pub(crate) fn stream(
    workload: &Workload,
    split: &Split,
    order: Order,
    limit: Option<usize>,
) -> Result<Arc<PromptStream>> {
    let (tokenizer, limit) = (workload.models.require_tokenizer()?, limit.expect("it has been settled"));
    let stream = PromptStream::new(split.dataset.clone(), tokenizer, order, limit, workload.run.data.overlong)?;
    stream.check(&split.suspect_rows).map(|()| Arc::new(stream))
}

pub(crate) fn evaluate_plugin(workload: &Workload) -> Result<Option<EvaluatePlugin>> {
    let (Some(split), settings) = (&workload.held_out, &workload.run.eval) else { return Ok(None) };
    let stream = stream(workload, split, Order::File, settings.max_prompt_tokens)?;
    // Every evaluation reads all the rows, so one that cannot be used is found before it can cost any steps.
    stream.all()?;
    Ok(Some(EvaluatePlugin { stream, before_training: settings.before_training, every_steps: settings.every_steps }))
}

pub(crate) fn reward_plugin(workload: &Workload, plan: &Plan) -> Result<RewardPlugin> {
    let Workload { run, rewards, models, .. } = workload;
    let plugin = RewardPlugin {
        rewards: rewards.clone(),
        tokenizer: models.require_tokenizer()?,
        judge: judge(workload, plan)?,
        max_failed_episodes: run.environment.as_ref().map_or(0.0, |environment| environment.max_failure_rate),
        accuracy_of: run.eval.accuracy_of.clone(),
        pass_threshold: run.eval.pass_threshold,
        total_steps: run.steps,
        epochs_per_step: run.groups_per_step() as f64 / workload.training.dataset.len() as f64,
        data_start_step: run.data.start_step,
        failure_note: None,
    };
    let known = plugin.part_names(run.environment.is_some());
    if let Some(name) = run.eval.accuracy_of.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(setting_error!("eval.accuracy_of", "{}", unknown_name("reward", name, &known)));
    }
    Ok(plugin)
}

fn judge(workload: &Workload, plan: &Plan) -> Result<Option<RewardModelInput>> {
    let max_tokens = workload.judged_tokens(1, plan.shapes.context(workload));
    let (Some(member), Some(settings), Some(max_tokens)) =
        (&workload.models.reward_model, &workload.run.reward_model, max_tokens)
    else {
        return Ok(None);
    };
    let mut data = Data::default();
    data.template_date.clone_from(&workload.run.data.template_date);
    let tokenizer = Arc::new(Tokenizer::load(&member.source, &data)?);
    let architecture = &member.network.architecture;
    if tokenizer.vocabulary_size() as i64 > architecture.vocab_size {
        return Err(setting_error!("reward_model.model", "its tokenizer has more tokens than it embeds"));
    }
    for split in [&workload.training].into_iter().chain(&workload.held_out).filter(|split| split.generates()) {
        split
            .sample
            .iter()
            .try_for_each(|prompt| tokenizer.encode_scored(tokenizer.prompt_of(&prompt.example), "").map(drop))?;
    }
    let pad_token_id = architecture.pad_token_id.and_then(|id| id.try_into().ok());
    Ok(Some(RewardModelInput { tokenizer, pad_token_id, max_tokens, weight: settings.weight }))
}
