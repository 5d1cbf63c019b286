//! The checks on each model's section.

use super::{MAX_BATCH_TOKENS, count, micro_batch, number, require};
use crate::{Lora, Run};

const MAX_RANK: u64 = 1 << 14;

impl Run {
    pub(super) fn validate_models(&self) -> anyhow::Result<()> {
        for (section, model, revision) in self.clone().models_mut() {
            require(
                !model.trim().is_empty() || (section == "critic" && model.is_empty()),
                &format!("{section}.model"),
                &format!(r#"is required: a hub id or a folder, as in `{section}: (model: "Qwen/Qwen3-0.6B")`"#),
            )?;
            require(
                revision.as_deref() != Some(""),
                &format!("{section}.revision"),
                "is empty; name one or leave it out",
            )?;
        }
        self.policy.optimizer.validate("policy.optimizer")?;
        self.policy.lora.iter().try_for_each(|lora| lora.validate("policy.lora"))?;
        if let Some(critic) = &self.critic {
            critic.optimizer.validate("critic.optimizer")?;
            critic.lora.iter().try_for_each(|lora| lora.validate("critic.lora"))?;
            number("critic.cliprange_value", critic.cliprange_value, "0 (no clipping) or more", |range| range >= 0.0)?;
            number("critic.loss_scale", critic.loss_scale, "above 0", |scale| scale > 0.0)?;
            self.validate_updates("critic", critic.updates_per_step, critic.epochs)?;
            micro_batch("critic.", critic.micro_batch_tokens, critic.micro_batch_rows)?;
            micro_batch("critic.score_", critic.score_micro_batch_tokens, critic.score_micro_batch_rows)?;
        }
        if let Some(model) = &self.reward_model {
            number("reward_model.weight", model.weight, "a finite number", |_| true)?;
            count("reward_model.max_tokens", model.max_tokens, MAX_BATCH_TOKENS)?;
            micro_batch("reward_model.", model.micro_batch_tokens, model.micro_batch_rows)?;
        }
        Ok(())
    }
}

impl Lora {
    fn validate(&self, path: &str) -> anyhow::Result<()> {
        count(&format!("{path}.rank"), self.rank, MAX_RANK)?;
        self.alpha.map_or(Ok(()), |alpha| number(&format!("{path}.alpha"), alpha, "above 0", |alpha| alpha > 0.0))
    }
}
