//! Warns of settings that are valid, but that cannot do what they seem to.

use tidepool_config::{Eval, Precision, Resume, Run};

/// `run` has its algorithm and precision resolved.
pub fn warn(run: &Run) {
    let mut with_defaults = run.algorithm.clone();
    with_defaults.policy_loss.iter_mut().for_each(|part| part.args = Default::default());
    let tunes_policy_loss = tidepool_algorithm::Objective::resolve(&mut with_defaults).is_ok()
        && with_defaults.policy_loss != run.algorithm.policy_loss;
    let names_master_weights = run.devices.pin.iter().chain(&run.devices.offload).any(|kind| kind == "master_weights");
    for (applies, warning) in [
        (
            run.data.eval.is_empty() && Eval::default() != run.eval,
            "`data.eval` names no file, so nothing is evaluated and the `eval` settings have no effect",
        ),
        (
            run.rollout.completions_per_prompt == 1,
            "with one completion per prompt there is no group to compare with: the reward is the advantage",
        ),
        (
            run.rollout.top_k == Some(1),
            "with `rollout.top_k: 1` a group's completions are all the same, so none has an advantage",
        ),
        (
            tunes_policy_loss && run.train.updates_per_step == 1,
            "with one update in a step every ratio is 1, so the policy loss's arguments have no effect; see `train.updates_per_step`",
        ),
        (
            names_master_weights && (run.policy.precision == Precision::F32 || run.policy.lora.is_some()),
            "in F32, and under LoRA, there are no separate master weights, so naming `master_weights` has no effect",
        ),
        (
            !run.checkpoint.load_optimizer && !matches!(run.checkpoint.resume, Resume::Branch(_)),
            "`checkpoint.load_optimizer` applies only to a branch (`--from`); a resumed run always takes its optimizer",
        ),
        (
            run.checkpoint.keep_best == 0
                && (run.checkpoint.best_is_lowest || run.checkpoint.best_metric != "eval/reward"),
            "with `checkpoint.keep_best: 0` no checkpoint is chosen by a metric",
        ),
    ] {
        if applies {
            tracing::warn!("{warning}");
        }
    }
}
