//! Supplies a plan with prompts, completions and rewards. Each is the case that takes the most memory.

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::algorithm::{Routes, Sample};
use tidepool_api::data::Score;
use tidepool_api::generation::{Completion, FinishReason};
use tidepool_api::train::SimulationScale;
use tidepool_api::world::{AdvanceSystems, Job, PartOf, Step, Waker, Whole};

use super::experience::{Completions, Experience, PromptRequest, Prompts, Rewarded, Samples, ScoredCompletion, Usage};
use super::rollout::RolloutPlugin;
use super::score::RewardModelSamples;

/// Takes the place of the plugins for prompts, rewards and evaluation.
#[derive(Resource, Debug, Clone)]
pub struct SimulatedOutputsPlugin {
    /// What stands for every round of training.
    pub training: SimulatedRound,
    /// What the batch that a step takes from those rounds stands for.
    pub batch_scale: SimulationScale,
    /// The demonstrations that a step mixes in, if it does.
    pub expert: Option<Prompts>,
    /// The evaluation that follows every step, if there is one.
    pub held_out: Option<SimulatedRound>,
    /// The longest input of the reward model, if there is one.
    pub reward_model_tokens: Option<usize>,
    /// How many replicas divide a round's groups among them, to generate and to run the reward model.
    pub num_generators: usize,
}

/// A few groups that stand for a whole round.
#[derive(Debug, Clone)]
pub struct SimulatedRound {
    /// The groups' prompts.
    pub prompts: Prompts,
    /// How many completions each prompt gets.
    pub members: usize,
    /// How much larger the real round is.
    pub scale: SimulationScale,
}

impl SimulatedOutputsPlugin {
    fn round(&self, usage: Usage) -> &SimulatedRound {
        self.held_out.as_ref().filter(|_| usage == Usage::Evaluation).unwrap_or(&self.training)
    }
}

impl Plugin for SimulatedOutputsPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .add_systems(Update, (supply_prompts, start_evaluation).in_set(AdvanceSystems::Prompt))
            .add_observer(scale_batch)
            .add_observer(supply_outputs);
    }
}

fn scale_batch(
    added: On<Add<Experience>>,
    mut batches: Query<(&Experience, Has<Samples>, &mut SimulationScale)>,
    settings: Res<SimulatedOutputsPlugin>,
) {
    let Ok((experience, is_taken, mut scale)) = batches.get_mut(added.entity) else { return };
    *scale = match experience.usage {
        Usage::Training if is_taken => settings.batch_scale,
        usage => settings.round(usage).scale,
    };
}

fn supply_prompts(
    mut commands: Commands,
    settings: Res<SimulatedOutputsPlugin>,
    requests: Query<(Entity, &Experience), Added<PromptRequest>>,
    waker: Res<Waker>,
) {
    for (round, experience) in &requests {
        let expert = settings.expert.as_ref().filter(|_| experience.usage == Usage::Expert);
        commands.entity(round).insert(expert.unwrap_or(&settings.training.prompts).clone());
        waker.wake();
    }
}

fn start_evaluation(
    mut commands: Commands,
    settings: Res<SimulatedOutputsPlugin>,
    whole: Single<(Entity, &Step), Added<Whole>>,
) {
    let (entity, step) = *whole;
    if let Some(round) = &settings.held_out {
        commands.spawn((Experience::new(step.number, Usage::Evaluation), round.prompts.clone(), PartOf(entity)));
    }
}

/// A round has at most two jobs in a plan: one that generates, and then one of the reward model.
fn supply_outputs(
    ended: On<Remove<Job>>,
    mut commands: Commands,
    jobs: Query<&Job>,
    rounds: Query<(&Experience, &Prompts, &SimulationScale, Option<&Completions>)>,
    settings: Res<SimulatedOutputsPlugin>,
    rollout: Res<RolloutPlugin>,
) {
    let Ok(&Job { subject: Some(subject), .. }) = jobs.get(ended.entity) else { return };
    let Ok((experience, prompts, scale, completions)) = rounds.get(subject) else { return };
    let mut round = commands.entity(subject);
    if let Some(completions) = completions {
        round.insert(distinct_rewards(completions));
        return;
    }
    let completions = longest_completions(experience.usage, prompts, &settings, &rollout);
    match settings.reward_model_tokens {
        Some(tokens) => {
            // A rank's reward model scores only the groups that the rank has generated.
            let own_scale = scale.divided(settings.num_generators);
            round.insert((longest_reward_model_samples(&completions, tokens), own_scale, completions))
        }
        None => round.insert((distinct_rewards(&completions), completions)),
    };
}

/// Every completion runs to the limit, and differs from the others from its first token.
fn longest_completions(
    usage: Usage,
    Prompts(prompts): &Prompts,
    settings: &SimulatedOutputsPlugin,
    rollout: &RolloutPlugin,
) -> Completions {
    let members = if usage == Usage::Baseline { 1 } else { settings.round(usage).members };
    let sampling = rollout.costliest(if usage == Usage::Evaluation { &rollout.evaluation } else { &rollout.training });
    let route_shape = rollout.recorded_routes.filter(|_| usage == Usage::Training).unwrap_or_default();
    let group = |prompt_tokens: usize| {
        let route_bytes = (prompt_tokens + sampling.max_new_tokens - 1) * route_shape.bytes_per_token();
        let routes = Routes::new(route_shape, &vec![0; route_bytes]);
        let completion = |id| Completion {
            ids: vec![id; sampling.max_new_tokens],
            logprobs: vec![0.0; sampling.max_new_tokens],
            total_entropy: 0.0,
            finish_reason: FinishReason::Stop,
            routes: routes.clone(),
        };
        (0..members as u32).map(completion).collect()
    };
    Completions(prompts.iter().map(|prompt| group(prompt.ids.len())).collect())
}

/// For each completion, an input of the reward model that has `tokens` and shares none of them.
fn longest_reward_model_samples(Completions(groups): &Completions, tokens: usize) -> RewardModelSamples {
    let mut ids = 0..;
    let of_group = |group: &Vec<Completion>| {
        ids.by_ref().take(group.len()).map(|id| Sample::new(vec![id; tokens], vec![0])).collect()
    };
    RewardModelSamples(Samples::new(groups.iter().map(of_group)))
}

fn distinct_rewards(Completions(groups): &Completions) -> Rewarded {
    let scored = |member| ScoredCompletion { text: String::new(), score: Score::of(Some(member as f64)) };
    Rewarded(groups.iter().map(|group| (0..group.len()).map(scored).collect()).collect())
}
