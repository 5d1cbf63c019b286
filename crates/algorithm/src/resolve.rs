//! From a preset and its overrides to the functions that a run uses.

use std::sync::Arc;

use anyhow::Result;
use tidepool_config::{OldLogprobs, Part, Registry, Run};

use crate::{
    AdvantageFn, Aggregation, AggregationMode, Algorithms, Exclusions, GroupFilter, Loss, Need, Objective, Schema,
    ValueLoss, combination, correction, rates, selection, shaping,
};

impl Objective {
    /// Builds what `run` asks for and fills in what it left open. Parts that cannot work together are refused.
    pub fn resolve(run: &mut Run, library: &Algorithms) -> Result<Self> {
        let (kind, _) = library.presets.build(&Part::named(&run.algorithm.name), "algorithm")?;
        let objective = Self::build(run, library, kind.preset())?;
        rates::fill_in(run, objective.schema);
        combination::check(&objective, run)?;
        kind.check(run).map(|()| objective)
    }

    fn build(run: &mut Run, library: &Algorithms, preset: &crate::Preset) -> Result<Self> {
        let leaves_groups_over = !run.groups_per_step().is_multiple_of(run.rollout.prompts_per_step);
        let carries_groups_over = run.rollout.extra_groups() > 0 && preset.schema == Schema::Rollouts;
        let length_limit = match run.agent {
            Some(_) => shaping::LengthLimit::Call(run.rollout.max_new_tokens),
            None => shaping::LengthLimit::Response(run.rollout.max_new_tokens),
        };
        let algorithm = &mut run.algorithm;
        let defaults = &preset.parts;
        macro_rules! part {
            ($field:ident, $registry:expr, $fallback:expr) => {
                build(
                    &$registry,
                    stringify!($field),
                    &mut algorithm.$field,
                    defaults.$field.clone().unwrap_or_else(|| Part::named($fallback)),
                )?
            };
        }
        let scaling = part!(reward_scaling, shaping::scalings(), "none").map(Arc::new);
        let shaping = part!(reward_shaping, shaping::shapings(length_limit), "none").map(Arc::new);
        let filter = part!(group_filter, selection::group_filters(), "none");
        let strategy = part!(sample_strategy, library.sample_strategies, "default").into();
        let kl_penalty =
            part!(kl_penalty, library.kl_fns, "none").filter(|kl| kl.coefficient().initial > 0.0).map(Arc::from);
        let advantage: Option<Arc<dyn AdvantageFn>> = part!(advantage, library.advantages, "ppo").map(Arc::from);
        let policy = part!(policy_loss, library.policy_losses, "ppo");
        // A ratio that starts from the sampler already accounts for stale tokens.
        let starts_from_sampler = algorithm.old_logprobs.or(defaults.old_logprobs) == Some(OldLogprobs::Sampler)
            && policy.needs().contains(&Need::OldLogprobs);
        let usual_correction = if carries_groups_over && !starts_from_sampler { "tis" } else { "none" };
        let correction = part!(importance_sampling, correction::corrections(), usual_correction);
        // Arguments with no name ask for a KL loss, even if the preset has none.
        let preset_has_kl = defaults.kl_loss.as_ref().is_some_and(|part| part.name != "none");
        if let Some(unnamed) = algorithm.kl_loss.as_mut().filter(|part| part.name.is_empty() && !preset_has_kl) {
            unnamed.name = "k2".into();
        }
        let kl = part!(kl_loss, library.kl_fns, "none").map(Arc::from);
        let entropy = part!(entropy_loss, library.entropy_losses, "default");

        let mode = algorithm.loss_agg_mode.get_or_insert_with(|| {
            defaults.loss_agg_mode.clone().unwrap_or_else(|| policy.default_mode().name().into())
        });
        algorithm.loss_scale_factor = algorithm.loss_scale_factor.or(defaults.loss_scale_factor);
        let aggregation = Aggregation {
            mode: AggregationMode::named(mode, "algorithm.loss_agg_mode")?,
            convention: *algorithm.loss_agg_convention.get_or_insert(defaults.loss_agg_convention.unwrap_or_default()),
            length: algorithm.loss_scale_factor.unwrap_or(run.rollout.max_new_tokens as f64),
        };
        algorithm.seq_logprob_error_threshold =
            algorithm.seq_logprob_error_threshold.or(defaults.seq_logprob_error_threshold);
        let exclusions = Exclusions {
            truncated: *algorithm.overlong_filtering.get_or_insert(defaults.overlong_filtering.unwrap_or(false)),
            mismatch_above: algorithm.seq_logprob_error_threshold,
        };
        // With stale completions, a ratio from the trainer's own weights would hide how far off-policy they are.
        let can_be_stale = leaves_groups_over
            && preset.schema == Schema::Rollouts
            && !matches!(filter, GroupFilter::DynamicSampling { .. });
        let suits_sampler =
            (can_be_stale || carries_groups_over) && correction.is_none() && exclusions.mismatch_above.is_none();
        let usual_source =
            defaults.old_logprobs.unwrap_or(if suits_sampler { OldLogprobs::Sampler } else { OldLogprobs::Trainer });
        let old_logprobs = *algorithm.old_logprobs.get_or_insert(usual_source);

        let critic = advantage
            .as_ref()
            .filter(|advantage| advantage.needs().contains(&Need::Values))
            .map(|_| run.critic.get_or_insert_default());
        let value_loss = critic.map(|critic| {
            let aggregation = Aggregation {
                mode: AggregationMode::named(&critic.loss_agg_mode, "critic.loss_agg_mode")?,
                ..aggregation
            };
            anyhow::Ok(ValueLoss { clip_range: critic.cliprange_value, scale: critic.loss_scale, aggregation })
        });
        Ok(Self {
            schema: preset.schema,
            group_size: *run.rollout.completions_per_prompt.get_or_insert(preset.completions_per_prompt),
            scaling,
            shaping,
            filter,
            strategy,
            kl_penalty,
            advantage,
            exclusions,
            loss: Arc::new(Loss { policy, correction, kl, entropy, aggregation }),
            value_loss: value_loss.transpose()?,
            old_logprobs,
        })
    }
}

/// The user's arguments win over the preset's, and those over the function's own.
fn build<T>(registry: &Registry<T>, field: &str, choice: &mut Option<Part>, preset: Part) -> Result<T> {
    let part = choice.get_or_insert_default();
    if part.name.is_empty() || part.name == preset.name {
        part.args = part.args.over(&preset.args);
        part.name = preset.name;
    }
    let built;
    (built, *part) = registry.build(part, &format!("algorithm.{field}"))?;
    Ok(built)
}
