//! Scores completions. Each group is handed to the reward functions as soon as it has been generated.

mod accuracy;
mod failures;
mod report;
pub(crate) mod reward_model;
mod round;
mod scoring;
pub(crate) mod settings;
mod share;

use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Added, Commands, Component, Entity, IntoScheduleConfigs, Or, Query, Res, Single, With};
use tidepool_api::algorithm::Need;
use tidepool_api::data::Score;
use tidepool_api::device::{RegisterKernel, StageContext};
use tidepool_api::model::Model;
use tidepool_api::world::{AdvanceSystems, Cadence, CodeFailure, Host, Job, PartOf, Stage, Stop, TickSystems};

use self::failures::Failures;
use self::round::Round;
use self::scoring::{RewardPool, RoundScoring};
use self::settings::RewardPlugin;
use self::share::RoundScores;
use super::episode::Episodes;
use super::experience::{
    Completions, Experience, GroupListener, GroupScores, Prompts, Rewarded, Scored, ScoredCompletion, Usage,
};
use super::partial::LeftOver;
use super::roles::Policy;
use crate::distributed::ranks::peers::{Abandoned, PartialJob, Peers};

#[derive(Component, Clone)]
struct InProgress(Arc<RoundScoring>);

/// What generation has put on a round, and then any reward model.
type Generated<'a> = (&'a Completions, Option<&'a Episodes>, Option<&'a LeftOver>, Option<&'a Scored>);

/// Why a round could not be scored.
#[derive(Component)]
struct Unscorable(String);

impl Plugin for RewardPlugin {
    fn build(&self, app: &mut App) {
        let plugin = self.clone();
        let listen = listen_for_groups
            .in_set(TickSystems::Advance)
            .after(AdvanceSystems::Prompt)
            .before(AdvanceSystems::Generate);
        app.register_kernel(move |round: &Round, context| match &plugin.reward_model {
            Some(reward_model) if round.needs_reward_model => reward_model.encode(
                &round.scoring.prompts,
                &round.completions,
                round.experience.usage,
                &plugin.tokenizer,
                context,
            ),
            _ => plugin.reward(round, context),
        })
        .insert_resource(self.clone())
        .insert_resource(RewardPool::new(self.rewards.concurrency()))
        .add_systems(Update, (listen, (request_rewards, stop_if_unscorable).in_set(AdvanceSystems::Reward)));
    }
}

fn listen_for_groups(
    mut commands: Commands,
    settings: Res<RewardPlugin>,
    pool: Res<RewardPool>,
    rounds: Query<(Entity, &Experience, &Prompts), Added<Prompts>>,
) {
    for (round, experience, prompts) in rounds.iter().filter(|round| !round.2.have_responses()) {
        let scoring = RoundScoring::new(settings.clone(), pool.clone(), prompts.clone(), last_whole_step(experience));
        let listener = GroupListener(Arc::new({
            let scoring = scoring.clone();
            move |group, completions, episodes| scoring.submit(group, completions, episodes)
        }));
        let scores = GroupScores(Arc::new({
            let scoring = scoring.clone();
            move |group, context| {
                let scored = scoring.wait_for(group, context)?.ok();
                Ok(scored.map(|scored| scored.into_iter().map(|one| one.score).collect()))
            }
        }));
        commands.entity(round).insert((InProgress(scoring), listener, scores));
    }
}

fn request_rewards(
    mut commands: Commands,
    rounds: Query<(Entity, &Experience, &InProgress, Generated, &PartOf), Or<(Added<Completions>, Added<Scored>)>>,
    host: Single<Entity, With<Host>>,
    policy: Single<&Model, With<Policy>>,
    settings: Res<RewardPlugin>,
    peers: Option<Res<Peers>>,
) {
    // Ranks must come to their exchanges in one order.
    let rounds = rounds.iter().sort_by_key::<&Experience, _>(|experience| experience.usage == Usage::Baseline);
    for (entity, &experience, InProgress(scoring), generated, &step) in rounds {
        let (completions, episodes, left_over, reward_model_scores) = generated;
        let round = Round {
            experience,
            scoring: scoring.clone(),
            completions: completions.clone(),
            episodes: episodes.cloned(),
            left_over: left_over.cloned(),
            reward_model_scores: reward_model_scores.cloned(),
            needs_reward_model: settings.reward_model.is_some()
                && reward_model_scores.is_none()
                && completions.0.iter().any(|group| !group.is_empty()),
            is_scored_here: policy.mesh.tensor.index() == 0,
            peers: peers.as_deref().cloned(),
        };
        let is_partial = round.needs_reward_model && round.is_scored_here && peers.is_some();
        let job = Job::new("reward", *host, [Stage::new(round)]).cadence(Cadence::EveryRound).about(entity);
        commands.spawn((experience.label(job), step)).insert_if(PartialJob, || is_partial);
    }
}

fn stop_if_unscorable(rounds: Query<&Unscorable, Added<Unscorable>>, stop: Res<Stop>) {
    rounds.iter().for_each(|Unscorable(reason)| stop.fail_with(reason, CodeFailure::error));
}

fn last_whole_step(experience: &Experience) -> u64 {
    experience.step - u64::from(experience.usage != Usage::Evaluation)
}

impl RewardPlugin {
    fn reward(&self, round: &Round, context: &mut StageContext<'_>) -> Result<()> {
        let mut scores = match round.is_scored_here {
            true => {
                round.scoring.finish(&round.completions, round.episodes.as_ref(), round.peers.is_some(), context)?
            }
            false => Ok(Vec::new()),
        };
        if let (Ok(groups), Some(reward_model), Some(Scored(columns))) =
            (&mut scores, &self.reward_model, &round.reward_model_scores)
        {
            let mut episodes = round.episodes.iter().flat_map(|all| all.0.iter().flatten());
            for (ScoredCompletion { score, .. }, &value) in groups.iter_mut().flatten().zip(&columns[&Need::Rewards]) {
                match episodes.next().filter(|episode| episode.failure.is_some()) {
                    None => score.add_part(Some(value.into()), reward_model.weight),
                    Some(episode) if episode.is_outage => score.add_unknown_part(),
                    Some(_) => score.add_failed_part(None, reward_model.weight),
                }
            }
        }
        let Some(peers) = &round.peers else { return self.conclude(round, scores, context) };
        let Some((whole, scores)) = share::complete(peers, round, scores)? else {
            context.output(Abandoned);
            return Ok(());
        };
        context.output(whole.completions.clone());
        whole.episodes.iter().for_each(|episodes| context.output(episodes.clone()));
        whole.left_over.iter().for_each(|left_over| context.output(left_over.clone()));
        self.conclude(&whole, scores, context)
    }

    fn conclude(&self, round: &Round, scores: RoundScores, context: &mut StageContext<'_>) -> Result<()> {
        let prompts = &round.scoring.prompts;
        let episodes = round.episodes.as_ref();
        let delivered = prompts.0.iter().zip(&round.completions.0).filter(|(_, group)| !group.is_empty());
        let mut failures = Failures::new(self, delivered.map(|(prompt, _)| &prompt.example), &round.completions.0);
        let counted = scores.and_then(|groups| {
            for (group, (prompt, scores)) in prompts.0.iter().zip(&groups).enumerate() {
                failures.add(&prompt.example, episodes.map_or(&[], |episodes| &episodes.0[group]), scores)?;
            }
            Ok(groups)
        });
        let mut groups = match counted {
            Ok(groups) => groups,
            Err(reason) => return self.give_up(round, reason, context),
        };
        failures.warn();
        // Only the whole round shows how bad a score can be where all of a group have failed.
        Score::rank_failures_last(groups.iter_mut().flatten().map(|scored| &mut scored.score));
        report::log(self, round, &groups, context.metrics());
        context.output(Rewarded(groups.into()));
        Ok(())
    }

    /// A training round stays as it is, so that its step is abandoned. Any other belongs to a step that has to end.
    fn give_up(&self, round: &Round, reason: String, context: &mut StageContext<'_>) -> Result<()> {
        context.output(Unscorable(reason));
        if round.experience.usage == Usage::Evaluation || round.experience.is_ahead {
            let unscored = ScoredCompletion { text: String::new(), score: Score::default() };
            context.output(Rewarded(
                round.completions.0.iter().map(|group| vec![unscored.clone(); group.len()]).collect(),
            ));
        } else if let Some(peers) = &round.peers {
            peers.give_up();
            context.output(Abandoned);
        }
        Ok(())
    }
}
