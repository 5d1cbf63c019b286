//! Decodes and scores completions, on the host's thread.

use std::sync::Arc;

use anyhow::{Context, Result};
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Added, Commands, Entity, IntoScheduleConfigs, Or, Query, Single, With};
use tidepool_algorithm::{Need, Sample};
use tidepool_data::{Attempt, EncodedPrompt, Rewards, Score, Tokenizer};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_rollout::Completion;
use tidepool_world::{AdvanceSystems, Host, Job, PartOf, Stage};

use crate::experience::{Completions, Experience, Prompts, Rewarded, Samples, Scored, Usage, Verdict};
use crate::score::ToJudge;
use crate::{RewardModel, Role};

/// Turns [`Completions`] into [`Rewarded`].
#[derive(Clone)]
pub struct RewardPlugin {
    /// The reward functions.
    pub rewards: Arc<Rewards>,
    /// Turns ids into the text that they see.
    pub tokenizer: Arc<Tokenizer>,
    /// The reward model, which scores a round before they do.
    pub judge: Option<Judge>,
}

/// How a reward model reads a completion.
#[derive(Clone)]
pub struct Judge {
    /// Its own tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// It is read at the last token that is not this one, as in transformers.
    pub pad_token_id: Option<u32>,
    /// A longer input loses its start.
    pub max_tokens: usize,
    /// The factor on its score.
    pub weight: f64,
}

struct Round {
    usage: Usage,
    prompts: Prompts,
    completions: Completions,
    judged: Option<Scored>,
}

impl Plugin for RewardPlugin {
    fn build(&self, app: &mut App) {
        let plugin = self.clone();
        app.register_kernel(move |round: &Round, context| match (&plugin.judge, &round.judged) {
            (Some(judge), None) => plugin.encode_for(judge, round, context),
            _ => plugin.reward(round, context),
        })
        .add_systems(Update, request_rewards.in_set(AdvanceSystems::Reward));
    }
}

fn request_rewards(
    mut commands: Commands,
    rounds: Query<
        (Entity, &Experience, &Prompts, &Completions, Option<&Scored>, &PartOf),
        Or<(Added<Completions>, Added<Scored>)>,
    >,
    host: Single<Entity, With<Host>>,
) {
    for (round, experience, prompts, completions, judged, &step) in &rounds {
        let (prompts, completions, judged) = (prompts.clone(), completions.clone(), judged.cloned());
        let stage = Stage::new(Round { usage: experience.usage, prompts, completions, judged });
        commands.spawn((Job::new(experience.phase("reward"), *host, [stage]).about(round), step));
    }
}

impl Round {
    fn attempts(&self) -> impl Iterator<Item = (&EncodedPrompt, &Completion)> {
        self.prompts
            .0
            .iter()
            .zip(&self.completions.0)
            .flat_map(|(prompt, group)| group.iter().map(move |one| (prompt, one)))
    }
}

impl RewardPlugin {
    fn encode_for(&self, judge: &Judge, round: &Round, context: &mut StageContext<'_>) -> Result<()> {
        let mut samples = Vec::new();
        for (EncodedPrompt { example, .. }, completion) in round.attempts() {
            let text = self.tokenizer.decode(&completion.ids)?;
            let mut ids =
                judge.tokenizer.encode_scored(&example.prompt, &text).with_context(|| example.origin.clone())?;
            ids.truncate(ids.iter().rposition(|&id| Some(id) != judge.pad_token_id).unwrap_or(0) + 1);
            anyhow::ensure!(!ids.is_empty(), "{}: the reward model's tokenizer gives no token", example.origin);
            if round.usage == Usage::Training {
                context.metrics().average(
                    "sample/reward_model_truncated_fraction",
                    (ids.len() > judge.max_tokens).into(),
                    1.0,
                );
            }
            samples.push(Sample::new(ids.split_off(ids.len().saturating_sub(judge.max_tokens)), vec![0]));
        }
        context.output(ToJudge(Samples::new([samples])));
        Ok(())
    }

    fn reward(&self, round: &Round, context: &mut StageContext<'_>) -> Result<()> {
        let texts = round
            .attempts()
            .map(|(_, completion)| self.tokenizer.decode(&completion.ids))
            .collect::<Result<Vec<_>>>()?;
        let attempts = round
            .attempts()
            .zip(&texts)
            .map(|((prompt, completion), text)| Attempt::new(&prompt.example, text, &completion.ids));
        let (mut scores, mut names) =
            (self.rewards.score(&attempts.collect::<Vec<_>>())?, self.rewards.names().to_vec());
        if let Some((judge, Scored(columns))) = self.judge.as_ref().zip(round.judged.as_ref()) {
            names.push(RewardModel::NAME.into());
            for (Score { total, parts }, &value) in scores.iter_mut().zip(&columns[&Need::Rewards]) {
                let part = Some(f64::from(value)).filter(|value| value.is_finite());
                *total = total.zip(part).map(|(total, part)| total + judge.weight * part);
                parts.push(part);
            }
        }
        log_scores(&scores, &names, round.usage, context);
        let mut verdicts = texts.into_iter().zip(scores).map(|(text, score)| Verdict { text, score });
        context.output(Rewarded(
            round.completions.0.iter().map(|group| verdicts.by_ref().take(group.len()).collect()).collect(),
        ));
        Ok(())
    }
}

fn log_scores(scores: &[Score], names: &[String], usage: Usage, context: &mut StageContext<'_>) {
    let (total_key, prefix) = match usage {
        _ if names.is_empty() => return,
        Usage::Evaluation => ("eval/reward", "eval"),
        Usage::Baseline => ("baseline/reward", "baseline"),
        _ => ("train/reward", "rewards"),
    };
    let part_keys: Vec<_> = names.iter().map(|name| format!("{prefix}/{name}")).collect();
    for score in scores {
        let parts = part_keys.iter().map(String::as_str).zip(score.parts.iter().copied());
        for (key, value) in [(total_key, score.total)].into_iter().chain(parts) {
            context.metrics().average(key, value.unwrap_or(0.0), f64::from(value.is_some()));
        }
    }
    let unscored = scores.iter().filter(|score| score.total.is_none()).count();
    if unscored > 0 {
        tracing::warn!("{unscored} of {} completions got no finite reward, and are left out", scores.len());
    }
}
