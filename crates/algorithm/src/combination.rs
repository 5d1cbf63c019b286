//! Refuses parts that cannot work together, or of which one would silently do nothing.

use anyhow::Result;
use tidepool_config::{OldLogprobs, Run, setting_error};

use crate::{AggregationMode, Exclusions, GroupFilter, Need, Objective, Schema};

/// What a loss can be given.
const LOSS_NEEDS: [Need; 8] = [
    Need::Advantages,
    Need::SampledLogprobs,
    Need::OldLogprobs,
    Need::ReferenceLogprobs,
    Need::TeacherLogprobs,
    Need::Entropies,
    Need::ExpertRows,
    Need::Pairs,
];

/// A partial round holds all the prompts that dynamic sampling may need.
const MOST_RESERVE_PROMPTS: usize = 1 << 17;

const CORRECTION_SETTING: &str = "algorithm.importance_sampling";

impl Objective {
    /// Whether its parts suit the partial rollouts of `run`, once those have given it their default correction.
    pub fn suits_partial_rollouts(&self, run: &Run) -> bool {
        with_partial_rollouts(self, run).iter().all(|&(applies, setting, _)| !applies || setting == CORRECTION_SETTING)
    }
}

pub(crate) fn check(objective: &Objective, run: &Run) -> Result<()> {
    let faults = [between_parts(objective, run), with_data(objective, run), with_partial_rollouts(objective, run)];
    match faults.into_iter().flatten().find(|(applies, ..)| *applies) {
        Some((_, path, message)) => Err(setting_error!(path, "{message} (in the algorithm `{}`)", run.algorithm.name)),
        None => Ok(()),
    }
}

/// Whether it applies, the setting to blame, and the message.
type Fault = (bool, &'static str, &'static str);

fn between_parts(objective: &Objective, run: &Run) -> Vec<Fault> {
    let loss = &objective.loss;
    let has_advantage = objective.advantage.is_some();
    let loss_needs = loss.needs();
    let mixes = objective.strategy.expert_rows(1).is_some();
    let reads_rewards =
        objective.advantage.as_ref().is_some_and(|advantage| advantage.needs().contains(&Need::Rewards));
    let modes = [Some(loss.aggregation), objective.value_loss.map(|loss| loss.aggregation)];
    let has_constant = modes.into_iter().flatten().any(|rule| rule.mode == AggregationMode::SeqMeanTokenSumNorm);
    let compares_with_sampler = loss.correction.is_some() || objective.exclusions.mismatch_above.is_some();
    vec![
        (
            loss_needs.iter().any(|need| !LOSS_NEEDS.contains(need)),
            "algorithm.policy_loss",
            "a term of the loss needs something that only an advantage function can have",
        ),
        (
            loss_needs.contains(&Need::Advantages) && !has_advantage,
            "algorithm.advantage",
            "is `none`, but the policy loss needs advantages",
        ),
        (
            has_advantage && !loss_needs.contains(&Need::Advantages),
            "algorithm.advantage",
            r#"the policy loss takes no advantages; set this to `(name: "none")`"#,
        ),
        (
            objective.kl_penalty.is_some() && !reads_rewards,
            "algorithm.kl_penalty",
            "changes rewards, which the advantage function does not read; use `kl_loss`",
        ),
        (
            loss.kl.as_ref().is_some_and(|kl| kl.coefficient().target_and_horizon.is_some()),
            "algorithm.kl_loss",
            "only a `kl_penalty` can be adaptive",
        ),
        (
            loss_needs.contains(&Need::ExpertRows) != mixes,
            "algorithm.sample_strategy",
            "the strategy `mix` goes together with the policy loss `mix` or `mix_chord`; use both or neither",
        ),
        (
            compares_with_sampler && objective.old_logprobs == OldLogprobs::Sampler,
            "algorithm.old_logprobs",
            "must be `Trainer` for `importance_sampling` or `seq_logprob_error_threshold`, which compare the two",
        ),
        (
            run.algorithm.loss_scale_factor.is_some() && !has_constant && !mixes,
            "algorithm.loss_scale_factor",
            "applies only to the mode `seq-mean-token-sum-norm`",
        ),
        (
            objective.filter != GroupFilter::All && objective.group_size == 1,
            "rollout.completions_per_prompt",
            "must be at least 2, or the group filter has nothing to compare",
        ),
        (
            objective.changes_rewards() && !objective.needs(Need::Rewards),
            "algorithm.reward_shaping",
            "no part reads rewards, so scaling or shaping them has no effect",
        ),
    ]
}

fn with_data(objective: &Objective, run: &Run) -> Vec<Fault> {
    let is_offline = objective.schema != Schema::Rollouts;
    let mixes = objective.strategy.expert_rows(1).is_some();
    let has_rewards = run.has_rewards();
    let needs_rollouts = [Need::Rewards, Need::SampledLogprobs].into_iter().any(|need| objective.needs(need))
        || objective.exclusions != Exclusions::default()
        || objective.old_logprobs == OldLogprobs::Sampler
        || mixes;
    vec![
        (
            is_offline && needs_rollouts,
            "algorithm.name",
            "trains on given responses, but one of the chosen parts needs rollouts",
        ),
        (
            objective.needs(Need::Pairs) && objective.schema != Schema::Preferences,
            "algorithm.policy_loss",
            "needs pairs of chosen and rejected responses; use the algorithm `dpo`",
        ),
        (
            !objective.needs(Need::Pairs) && objective.schema == Schema::Preferences,
            "algorithm.policy_loss",
            "would train on rejected responses as on chosen ones; use one that takes pairs",
        ),
        (
            objective.needs(Need::Rewards) && !has_rewards,
            "rewards",
            r#"needs at least one reward, as in `rewards: [(name: "exact_match")]`, or a `reward_model`"#,
        ),
        (
            !is_offline && !has_rewards && run.data.has_eval(),
            "data.eval",
            "there is no reward to evaluate completions by; add one, or remove these files",
        ),
        (
            objective.needs(Need::TeacherLogprobs) && run.teacher.is_none(),
            "teacher",
            r#"is required, as in `teacher: (model: "Qwen/Qwen3-8B")`"#,
        ),
        (
            run.has_episodes()
                && objective.needs(Need::Turns)
                && matches!(objective.filter, GroupFilter::BestOfGroup { .. }),
            "algorithm.group_filter",
            "would keep single turns of episodes, which the advantage function compares whole",
        ),
        (mixes && run.data.expert.is_empty(), "data.expert", "needs at least one file of demonstrations to mix in"),
        (!mixes && !run.data.expert.is_empty(), "data.expert", "is read only by the sample strategy `mix`"),
    ]
}

fn with_partial_rollouts(objective: &Objective, run: &Run) -> Vec<Fault> {
    if run.rollout.partial.is_none() {
        return Vec::new();
    }
    let carries_groups_over = run.rollout.extra_groups() > 0;
    let has_ratio_from_sampler =
        objective.old_logprobs == OldLogprobs::Sampler && objective.loss.policy.needs().contains(&Need::OldLogprobs);
    let is_corrected = objective.loss.correction.is_some() || has_ratio_from_sampler;
    let drops_stale_groups =
        run.algorithm.sample_strategy.as_ref().is_some_and(|part| part.name == "staleness_control");
    let dynamic_sampling = match objective.filter {
        GroupFilter::DynamicSampling { batch_multiplier, max_gen_batches } => Some((batch_multiplier, max_gen_batches)),
        _ => None,
    };
    let most_prompts = dynamic_sampling.map_or(0, |(_, rounds)| rounds.saturating_mul(run.rollout.prompts_per_step));
    vec![
        (
            dynamic_sampling.is_some_and(|(batch_multiplier, _)| batch_multiplier != 1.0),
            "algorithm.group_filter.args.batch_multiplier",
            "`rollout.partial.extra_prompts` decides how many groups a partial round starts; remove this",
        ),
        (
            most_prompts > MOST_RESERVE_PROMPTS,
            "algorithm.group_filter.args.max_gen_batches",
            "a partial round reads this many times `rollout.prompts_per_step` rows, which must be at most 131072",
        ),
        (!objective.schema.is_generated(), "rollout.partial", "nothing is generated for training; remove this"),
        (
            objective.needs(Need::GreedyBaselines),
            "rollout.partial",
            "a greedy baseline is of one version of the weights, and a partial group is of several; remove this",
        ),
        (
            carries_groups_over && !is_corrected,
            CORRECTION_SETTING,
            "`rollout.partial` trains on stale tokens, and nothing would correct for that; \
             name `tis` here, or use a loss with a ratio and set `algorithm.old_logprobs: Sampler`",
        ),
        (
            carries_groups_over && objective.exclusions.mismatch_above.is_some(),
            "algorithm.seq_logprob_error_threshold",
            "would leave out the longest completions, which `rollout.partial` makes stale; remove one of the two",
        ),
        (
            drops_stale_groups,
            "algorithm.sample_strategy",
            "`staleness_control` would drop the longest completions; set `rollout.partial.max_staleness` instead",
        ),
        (
            !carries_groups_over && dynamic_sampling.is_none(),
            "rollout.partial.extra_prompts",
            "with 0 every round is whole, so the setting has an effect only with `dynamic_sampling`",
        ),
    ]
}
