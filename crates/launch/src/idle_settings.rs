//! Warns of settings that are valid, but that cannot do what they seem to.

use tidepool_algorithm::{GroupFilter, Need};
use tidepool_config::{Decay, Eval, OldLogprobs, Optimizer, Part, Precision, Resume, Rollout, Run, Schema};

use crate::inputs::Inputs;
use crate::library::Library;

/// The losses whose arguments all say what happens when the ratio leaves 1.
const CLIPPING_LOSSES: [&str; 5] = ["ppo", "gspo", "cispo", "sapo", "sppo"];

/// Logs a warning for each setting of `inputs` that has no effect, or not the one that its name suggests.
pub fn warn(inputs: &Inputs, library: &Library) {
    for (applies, warning) in of_algorithm(inputs, library).into_iter().chain(of_run(inputs)) {
        if applies {
            tracing::warn!("{warning}");
        }
    }
}

/// Each warning about the algorithm and its training, with whether it applies.
fn of_algorithm(
    Inputs { run, objective, models, training, .. }: &Inputs,
    library: &Library,
) -> Vec<(bool, &'static str)> {
    let clipping_loss = run.algorithm.policy_loss.as_ref().filter(|part| CLIPPING_LOSSES.contains(&&*part.name));
    let tunes_clipping = clipping_loss.is_some_and(|part| {
        usual_policy_loss(run, library).is_some_and(|usual| usual != *part)
            && !part.to_string().contains("disable_ppo_ratio: true")
    });
    let best_kept = if let GroupFilter::BestOfGroup { keep, .. } = objective.filter { Some(keep) } else { None };
    let mut last_ids =
        training.sample.iter().flat_map(|row| &row.transcripts).filter_map(|transcript| transcript.ids.last());
    let learns_to_stop = models
        .tokenizer
        .as_ref()
        .is_none_or(|tokenizer| last_ids.any(|id| tokenizer.end_of_sequence_ids().contains(id)));
    let has_one_update =
        run.train.updates_per_step * run.train.epochs == 1 && objective.old_logprobs == OldLogprobs::Trainer;
    let critic = run.critic.as_ref().filter(|_| models.critic.is_some());
    let generates = training.generates();
    let samples_from_experts = generates && models.policy.network.architecture.expert_counts.is_some();
    let ends_at_zero = |Optimizer { schedule, .. }: &Optimizer| {
        schedule.decay != Decay::Constant
            && schedule.min_lr_ratio == 0.0
            && schedule
                .decay_steps
                .is_some_and(|end| end.saturating_add(critic.map_or(0, |critic| critic.warmup_steps)) < run.steps)
    };
    vec![
        (
            objective.group_size == 1 && objective.needs(Need::Groups),
            "with one completion per prompt there is no group to compare with: the reward is the advantage",
        ),
        (
            run.rollout.top_k == Some(1) && objective.needs(Need::Groups),
            "with `rollout.top_k: 1` a group's completions are all the same, so none has an advantage",
        ),
        (
            best_kept == Some(1) && objective.needs(Need::Groups),
            "`best_of_group` leaves one completion, with no group to compare with: the reward is the advantage",
        ),
        (best_kept >= Some(objective.group_size), "`best_of_group` keeps the whole group; lower `keep`"),
        (
            !generates
                && run.train.prompts_per_step.is_some()
                && run.rollout.prompts_per_step != Rollout::default().prompts_per_step,
            "this algorithm takes `train.prompts_per_step` rows in a step, so `rollout.prompts_per_step` has no effect",
        ),
        (
            critic.is_some_and(|critic| critic.shuffle_seed.is_some() && !critic.shuffle.unwrap_or(run.train.shuffle)),
            "`critic.shuffle_seed` has no effect without `critic.shuffle`",
        ),
        (
            objective.schema != Schema::Text && !generates && !learns_to_stop,
            "no response ends with an end-of-sequence token, so the model will not learn to stop; \
             check the chat template",
        ),
        (
            (tunes_clipping || run.algorithm.name == "dapo") && has_one_update,
            "with one update in a step every ratio is 1, so nothing is clipped; \
             see `train.updates_per_step` and `train.epochs`",
        ),
        (
            run.sync.lag() > 0
                && objective.old_logprobs == OldLogprobs::Trainer
                && run.algorithm.importance_sampling.as_ref().is_none_or(|part| part.name == "none"),
            "`sync` makes completions stale, and nothing corrects for that; see `algorithm.importance_sampling`",
        ),
        (
            run.critic.is_some() && critic.is_none(),
            "this algorithm has no critic, so the `critic` settings have no effect",
        ),
        (
            // A branch records its reference even if it has no use for it.
            run.policy.reference.is_some()
                && !objective.needs(Need::ReferenceLogprobs)
                && run.checkpoint.resume.named().is_none(),
            "this algorithm has no reference model, so `policy.reference` has no effect; see `algorithm.kl_loss`",
        ),
        (
            run.teacher.is_some() && models.teacher.is_none(),
            "this algorithm has no teacher, so the `teacher` settings have no effect",
        ),
        (
            critic.is_some_and(|critic| critic.warmup_steps >= run.steps.max(1)),
            "`critic.warmup_steps` covers the whole run, so the policy is not trained",
        ),
        (
            critic.is_some_and(|critic| critic.evaluate && !run.data.has_eval()),
            "`critic.evaluate` has no effect without `data.eval`",
        ),
        (
            !generates && run.has_rewards() && !run.data.has_eval(),
            "this algorithm trains on given responses, so rewards are used only on `data.eval`, which is empty",
        ),
        (
            !generates && objective.group_size > 1,
            "this algorithm generates nothing to train on, so `rollout.completions_per_prompt` has no effect",
        ),
        (
            run.train.shuffle
                && run.train.updates_per_step == 1
                && critic.is_none_or(|critic| critic.updates_per_step.unwrap_or(1) == 1),
            "with one update in an epoch, `train.shuffle` has no effect; `data.shuffle` orders the prompts",
        ),
        (
            run.train.shuffle_seed.is_some()
                && !run.train.shuffle
                && critic.is_none_or(|critic| critic.shuffle != Some(true)),
            "`train.shuffle_seed` has no effect without `train.shuffle`",
        ),
        (
            !run.train.replay_routes && !samples_from_experts,
            "nothing is sampled from a mixture of experts, so `train.replay_routes` has no effect",
        ),
        (
            run.train.replay_routes && samples_from_experts && run.has_server(),
            "a server does not say which experts it chose, so the trainer's router chooses anew; \
             see `algorithm.importance_sampling`, and set `train.replay_routes: false`",
        ),
        (
            ends_at_zero(&run.policy.optimizer),
            "the policy's learning rate reaches 0 before the run ends; see `schedule.decay_steps`",
        ),
        (
            [&run.policy.optimizer]
                .into_iter()
                .chain(critic.map(|critic| &critic.optimizer))
                .any(|one| one.schedule.decay == Decay::Constant && one.schedule.min_lr_ratio > 0.0),
            "`schedule.min_lr_ratio` has no effect while `schedule.decay` is `Constant`",
        ),
    ]
}

/// The policy loss of `run`, with the arguments that it has if the config gives none.
fn usual_policy_loss(run: &Run, library: &Library) -> Option<Part> {
    let (kind, _) = library.algorithms.presets.build(&Part::named(&run.algorithm.name), "algorithm").ok()?;
    let name = &run.algorithm.policy_loss.as_ref()?.name;
    let of_preset = kind.preset().parts.policy_loss.clone().filter(|part| part.name == *name);
    let (_, usual) = library.algorithms.policy_losses.build(&of_preset.unwrap_or(Part::named(name)), "").ok()?;
    Some(usual)
}

/// Each warning about devices, evaluation and checkpoints, with whether it applies.
fn of_run(Inputs { run, objective, models, .. }: &Inputs) -> Vec<(bool, &'static str)> {
    let Run { devices, checkpoint, .. } = run;
    let names_master_weights = devices.pin.iter().chain(&devices.offload).any(|kind| kind == "master_weights");
    let sets_decode_slots =
        run.rollout.decode_slots.is_some() && !run.settled.iter().any(|name| name == "rollout.decode_slots");
    let trainers = devices.ranks.unwrap_or(1).saturating_sub(devices.generation_ranks);
    vec![
        (
            devices.shard_weights && trainers == devices.tensor_parallel,
            "no two ranks would hold the same weights, so `devices.shard_weights` has no effect",
        ),
        (
            run.train.reduce_once.is_some() && trainers == devices.tensor_parallel,
            "no two ranks would sum their gradients, so `train.reduce_once` has no effect",
        ),
        (
            run.rollout.engine.is_some() && sets_decode_slots,
            "`rollout.engine` batches as it sees fit, so `rollout.decode_slots` has no effect",
        ),
        (
            run.vllm.is_some() && sets_decode_slots,
            "vLLM batches as it sees fit, so `rollout.decode_slots` has no effect; see its `--max-num-seqs`",
        ),
        (
            !run.data.has_eval() && Eval::default() != run.eval,
            "`data.eval` names no file, so nothing is evaluated and the `eval` settings have no effect",
        ),
        (
            run.policy.reference_quantization.is_some() && !objective.needs(Need::ReferenceLogprobs),
            "the algorithm uses no reference model, so `policy.reference_quantization` has no effect",
        ),
        (
            names_master_weights
                && (run.policy.precision == Precision::F32
                    || models.trained().all(|model| model.network.lora.is_some())),
            "in F32, and under LoRA, there are no separate master weights, so naming `master_weights` has no effect",
        ),
        (
            !checkpoint.load_optimizer && !matches!(checkpoint.resume, Resume::Branch(_)),
            "`checkpoint.load_optimizer` applies only to a branch (`--from`); a resumed run always takes its optimizer",
        ),
        (
            checkpoint.keep_best == 0 && (checkpoint.best_is_lowest || checkpoint.best_metric != "eval/reward"),
            "with `checkpoint.keep_best: 0` no checkpoint is chosen by a metric",
        ),
    ]
}
