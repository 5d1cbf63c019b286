//! From a preset and its overrides to the functions that a run uses.

use std::sync::Arc;

use anyhow::Result;
use tidepool_config::{Algorithm, Part, Registry, setting_error, unknown_name};

use crate::entropy::entropy_losses;
use crate::kl::kl_losses;
use crate::policy_loss::policy_losses;
use crate::{AdvantageFn, AggregationMode, Loss, advantage_fns};

/// An algorithm's default choice of each part.
struct Preset {
    name: &'static str,
    advantage: &'static str,
    policy_loss: &'static str,
    kl_loss: &'static str,
    entropy_loss: &'static str,
    loss_agg_mode: &'static str,
}

const PRESETS: [Preset; 1] = [Preset {
    name: "grpo",
    advantage: "grpo",
    policy_loss: "ppo",
    kl_loss: "k2",
    entropy_loss: "default",
    loss_agg_mode: "token-mean",
}];

/// What a run optimises.
#[derive(Clone)]
#[non_exhaustive]
pub struct Objective {
    /// From rewards to advantages.
    pub advantage: Arc<dyn AdvantageFn>,
    /// From advantages to gradients.
    pub loss: Arc<Loss>,
}

impl Objective {
    /// Builds what `algorithm` asks for, and fills in every choice and argument that it left to the preset.
    pub fn resolve(algorithm: &mut Algorithm) -> Result<Self> {
        let Some(preset) = PRESETS.iter().find(|preset| preset.name == algorithm.name) else {
            let names = PRESETS.map(|preset| preset.name);
            return Err(setting_error!("algorithm.name", "{}", unknown_name("algorithm", &algorithm.name, &names)));
        };
        let advantage = build(&advantage_fns(), "advantage", &mut algorithm.advantage, preset.advantage)?;
        let mut terms = vec![build(&policy_losses(), "policy_loss", &mut algorithm.policy_loss, preset.policy_loss)?];
        terms.extend(build(&kl_losses(), "kl_loss", &mut algorithm.kl_loss, preset.kl_loss)?);
        terms.extend(build(&entropy_losses(), "entropy_loss", &mut algorithm.entropy_loss, preset.entropy_loss)?);
        let mode = AggregationMode::named(algorithm.loss_agg_mode.get_or_insert_with(|| preset.loss_agg_mode.into()))?;
        Ok(Self { advantage: advantage.into(), loss: Arc::new(Loss { terms, mode }) })
    }
}

fn build<T>(registry: &Registry<T>, field: &str, choice: &mut Option<Part>, preset: &str) -> Result<T> {
    let part = choice.get_or_insert_default();
    if part.name.is_empty() {
        part.name = preset.into();
    }
    let built;
    (built, *part) = registry.build(part, &format!("algorithm.{field}"))?;
    Ok(built)
}
