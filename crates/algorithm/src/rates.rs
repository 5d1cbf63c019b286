//! The learning rates of a run that names none. They suit AdamW on models of 1B to 8B parameters.

use tidepool_config::{Lora, Optimizer, Run, Schema};

/// Adapters start at zero and are few, so they need a higher rate than whole weights to move the model as far.
const FACTOR_FOR_ADAPTERS: f64 = 10.0;
/// The value head starts at random, and the critic has to keep up with the policy.
const CRITIC: f64 = 1e-5;

/// The rate for whole weights that learn from data of `schema`.
fn of_policy(schema: Schema) -> f64 {
    match schema {
        Schema::Rollouts => Optimizer::USUAL_LR,
        Schema::Preferences => 5e-7,
        _ => 1e-5,
    }
}

/// Gives the policy, and any critic, the rate that `run` leaves open.
pub(crate) fn fill_in(run: &mut Run, schema: Schema) {
    run.policy.optimizer.lr.get_or_insert(scaled(of_policy(schema), run.policy.lora.as_ref()));
    if let Some(critic) = &mut run.critic {
        critic.optimizer.lr.get_or_insert(scaled(CRITIC, critic.lora.as_ref()));
    }
}

fn scaled(rate: f64, lora: Option<&Lora>) -> f64 {
    // Rounded, so that the stored config says `1e-5` rather than `9.999999999999999e-6`.
    lora.map_or(rate, |_| (rate * FACTOR_FOR_ADAPTERS * 1e9).round() / 1e9)
}
