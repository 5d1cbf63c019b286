//! Supplies, on a simulated pool, what kernels would have output. Each stand-in is the case that takes the most memory.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_algorithm::Sample;
use tidepool_data::Score;
use tidepool_rollout::{Completion, FinishReason};
use tidepool_train::{FetchColumns, UpdateOutcome};
use tidepool_world::{AdvanceSystems, Job, PartOf, Step, Waker, Whole};

use crate::advantage::ComputeAdvantages;
use crate::experience::{
    Advantaged, Completions, Experience, PromptRequest, Prompts, Rewarded, Samples, Scored, Usage, Verdict,
};
use crate::score::ToJudge;
use crate::{ModelUpdate, RolloutPlugin};

/// More held-out sequences than this would only make more micro-batches of the same size.
const MOST_HELD_OUT_SAMPLES: usize = 64;

/// Takes the place of the plugins for prompts, rewards and evaluation.
#[derive(Resource, Debug, Clone)]
pub struct StandInsPlugin {
    /// The prompts of every round.
    pub training: Prompts,
    /// The demonstrations that a step mixes in, if it does.
    pub expert: Option<Prompts>,
    /// The prompts of the evaluation that follows every step, if there is one.
    pub held_out: Option<Prompts>,
    /// The longest input of the reward model, if there is one.
    pub judged_tokens: Option<usize>,
}

impl Plugin for StandInsPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .add_systems(Update, (supply_prompts, start_evaluation).in_set(AdvanceSystems::Prompt))
            .add_observer(supply_outputs);
    }
}

fn supply_prompts(
    mut commands: Commands,
    settings: Res<StandInsPlugin>,
    requests: Query<(Entity, &Experience), Added<PromptRequest>>,
    waker: Res<Waker>,
) {
    for (round, experience) in &requests {
        let expert = settings.expert.as_ref().filter(|_| experience.usage == Usage::Expert);
        commands.entity(round).insert(expert.unwrap_or(&settings.training).clone());
        waker.wake();
    }
}

fn start_evaluation(
    mut commands: Commands,
    settings: Res<StandInsPlugin>,
    whole: Single<(Entity, &Step), Added<Whole>>,
) {
    if let Some(Prompts(prompts)) = &settings.held_out {
        let count =
            if prompts[0].transcripts.is_empty() { prompts.len() } else { prompts.len().min(MOST_HELD_OUT_SAMPLES) };
        commands.spawn((
            Experience::new(whole.1.number, Usage::Evaluation),
            Prompts(prompts[..count].into()),
            PartOf(whole.0),
        ));
    }
}

fn supply_outputs(
    ended: On<Remove<Job>>,
    mut commands: Commands,
    jobs: Query<&Job>,
    rounds: Query<(&Experience, &Prompts, Option<&Completions>)>,
    updates: Query<(), With<ModelUpdate>>,
    (settings, rollout): (Res<StandInsPlugin>, Res<RolloutPlugin>),
) {
    let Ok(Job { phase, subject: Some(subject), stages, .. }) = jobs.get(ended.entity) else { return };
    let (Some(last), mut output) = (stages.last().map(|stage| stage.payload.value()), commands.entity(*subject)) else {
        return;
    };
    match rounds.get(*subject) {
        Ok((experience, Prompts(prompts), None)) => {
            let completions = longest_completions(experience.usage, prompts.len(), &rollout);
            match settings.judged_tokens {
                Some(tokens) => {
                    let inputs = (0..completions.0.iter().map(Vec::len).sum::<usize>() as u32)
                        .map(|id| Sample::new(vec![id; tokens], vec![0]));
                    output.insert((ToJudge(Samples::new([inputs.collect()])), completions))
                }
                None => output.insert((distinct_rewards(&completions), completions)),
            };
        }
        Ok((.., Some(completions))) => {
            output.insert(distinct_rewards(completions));
        }
        _ if last.is::<FetchColumns>() => {
            output.insert(Scored::default());
        }
        _ if updates.contains(*subject) && phase.ends_with("update") => {
            output.insert(UpdateOutcome { grad_norm: 0.0, applied: true });
        }
        _ => {
            if let Some(ComputeAdvantages { samples, .. }) = last.downcast_ref() {
                let mut samples = samples.all().to_vec();
                samples.iter_mut().for_each(|sample| sample.set_score(1.0));
                output.insert(Advantaged(samples.into()));
            }
        }
    }
}

/// Every completion runs to the limit, and differs from the others from its first token.
fn longest_completions(usage: Usage, groups: usize, rollout: &RolloutPlugin) -> Completions {
    let (groups, members, length) = match usage {
        Usage::Training => (groups, rollout.completions_per_prompt, rollout.training.max_new_tokens),
        Usage::Evaluation => (
            groups.min(MOST_HELD_OUT_SAMPLES.div_ceil(rollout.held_out_completions)),
            rollout.held_out_completions,
            rollout.evaluation.max_new_tokens,
        ),
        _ => (groups, 1, rollout.training.max_new_tokens),
    };
    let completion = |id| Completion {
        ids: vec![id; length],
        logprobs: vec![0.0; length],
        total_entropy: 0.0,
        finish_reason: FinishReason::Stop,
    };
    Completions(vec![(0..members as u32).map(completion).collect(); groups])
}

fn distinct_rewards(Completions(groups): &Completions) -> Rewarded {
    let verdict = |member| Verdict { text: String::new(), score: Score::of(Some(member as f64)) };
    Rewarded(groups.iter().map(|group| (0..group.len()).map(verdict).collect()).collect())
}
