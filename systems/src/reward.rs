//! Decodes and scores completions, on the host's thread.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_data::{Attempt, Rewards, Tokenizer};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_world::{AdvanceSystems, Host, Job, PartOf, Stage};

use crate::experience::{Completions, Experience, Prompts, Rewarded, Usage, Verdict};

/// Turns [`Completions`] into [`Rewarded`].
#[derive(Clone)]
pub struct RewardPlugin {
    /// The rewards.
    pub rewards: Arc<Rewards>,
    /// Turns ids into the text that they see.
    pub tokenizer: Arc<Tokenizer>,
}

struct RewardBatch {
    usage: Usage,
    prompts: Prompts,
    completions: Completions,
}

impl Plugin for RewardPlugin {
    fn build(&self, app: &mut App) {
        let plugin = self.clone();
        app.register_kernel(move |batch, context| plugin.reward(batch, context))
            .add_systems(Update, request_rewards.in_set(AdvanceSystems::Reward));
    }
}

fn request_rewards(
    mut commands: Commands,
    batches: Query<(Entity, &Experience, &Prompts, &Completions, &PartOf), Added<Completions>>,
    host: Single<Entity, With<Host>>,
) {
    for (batch, experience, prompts, completions, &step) in &batches {
        let stage = Stage::new(RewardBatch {
            usage: experience.usage,
            prompts: prompts.clone(),
            completions: completions.clone(),
        });
        commands.spawn((Job::new(experience.phase("reward"), *host, [stage]).about(batch), step));
    }
}

impl RewardPlugin {
    fn reward(&self, batch: &RewardBatch, context: &mut StageContext<'_>) -> Result<()> {
        let Completions(groups) = &batch.completions;
        let pairs =
            batch.prompts.0.iter().zip(groups).flat_map(|(prompt, group)| group.iter().map(move |one| (prompt, one)));
        let texts =
            pairs.clone().map(|(_, completion)| self.tokenizer.decode(&completion.ids)).collect::<Result<Vec<_>>>()?;
        let attempts: Vec<_> = pairs
            .zip(&texts)
            .map(|((prompt, completion), text)| Attempt::new(&prompt.example, text, &completion.ids))
            .collect();
        let scores = self.rewards.score(&attempts)?;

        let (total_key, prefix) =
            if batch.usage == Usage::Training { ("train/reward", "rewards") } else { ("eval/reward", "eval") };
        let part_keys: Vec<_> = self.rewards.names().iter().map(|name| format!("{prefix}/{name}")).collect();
        for score in &scores {
            let parts = part_keys.iter().map(String::as_str).zip(score.parts.iter().copied());
            for (key, value) in [(total_key, score.total)].into_iter().chain(parts) {
                context.metrics().average(key, value.unwrap_or(0.0), f64::from(value.is_some()));
            }
        }
        let unscored = scores.iter().filter(|score| score.total.is_none()).count();
        if unscored > 0 {
            tracing::warn!("{unscored} of {} completions got no finite reward, and are left out", scores.len());
        }
        let mut verdicts = texts.into_iter().zip(scores).map(|(text, score)| Verdict { text, score });
        context.output(Rewarded(groups.iter().map(|group| verdicts.by_ref().take(group.len()).collect()).collect()));
        Ok(())
    }
}
