//! Lets a run that began under other defaults keep them, when it is resumed with a config that leaves them open.

use tidepool_config::{Optimizer, Run};

const STEPS: u64 = 100;
const COMPLETIONS_PER_PROMPT: usize = 2;
const LR: f64 = 1e-6;
const KL_LOSS: &str = "k2";
const KL_COEFFICIENT: f64 = 0.001;

/// Gives each setting that `run` leaves open the value that `recorded` has, if that is a default of format 1's time.
///
/// Any other value was the user's choice, so taking it out of the config is a change like any other.
pub fn keep_former_defaults(run: &mut Run, recorded: &Run) {
    if run.algorithm.name != recorded.algorithm.name {
        return;
    }
    if recorded.policy.load_vision_tower == Some(false) {
        run.policy.load_vision_tower.get_or_insert(false);
    }
    if recorded.data.image_column.as_deref() == Some("") {
        run.data.image_column.get_or_insert_default();
    }
    if recorded.steps == STEPS {
        run.fix_length();
    }
    if recorded.rollout.completions_per_prompt == Some(COMPLETIONS_PER_PROMPT) {
        run.rollout.completions_per_prompt.get_or_insert(COMPLETIONS_PER_PROMPT);
    }
    let kl_coefficient = &recorded.to_json()["algorithm"]["kl_loss"]["args"]["kl_coef"];
    if let Some(kl_loss) = recorded.algorithm.kl_loss.as_ref().filter(|part| part.name == KL_LOSS)
        && *kl_coefficient == KL_COEFFICIENT
    {
        run.algorithm.kl_loss.get_or_insert_with(|| kl_loss.clone());
    }

    let had_default_lr = |optimizer: &Optimizer| optimizer.lr == Some(LR);
    if had_default_lr(&recorded.policy.optimizer) {
        run.policy.optimizer.lr.get_or_insert(LR);
    }
    if recorded.critic.as_ref().is_some_and(|critic| had_default_lr(&critic.optimizer)) {
        run.critic.get_or_insert_default().optimizer.lr.get_or_insert(LR);
    }
}
