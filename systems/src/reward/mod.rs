//! Scores completions. Each group is handed to the reward functions as soon as it has been generated.

mod judge;
mod report;
mod scoring;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{
    Added, Commands, Component, Entity, IntoScheduleConfigs, Or, Query, Res, Resource, Single, With,
};
use tidepool_algorithm::Need;
use tidepool_data::{Rewards, Score, Tokenizer};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_world::{AdvanceSystems, Host, Job, PartOf, Stage, Stop, TickSystems};

pub use self::judge::Judge;
use self::scoring::{Crew, Scoring};
use crate::experience::{Completions, Episodes, Experience, GroupListener, Prompts, Rewarded, Scored, Usage, Verdict};

/// The name of the environment's part of a reward.
pub const ENVIRONMENT: &str = "environment";

/// Turns [`Completions`] into [`Rewarded`].
#[derive(Resource, Clone)]
pub struct RewardPlugin {
    /// The reward functions.
    pub rewards: Arc<Rewards>,
    /// Turns ids into the text that they see.
    pub tokenizer: Arc<Tokenizer>,
    /// The reward model, which scores a round too.
    pub judge: Option<Judge>,
    /// The share of a round's episodes that may fail.
    pub max_failed_episodes: f64,
    /// What makes a held-out completion right.
    pub pass_threshold: f64,
    /// The number of the run's last step.
    pub total_steps: u64,
    /// The file that gets the last whole step's number if the user's code stops the run, which lets that code change.
    pub failure_note: Option<PathBuf>,
}

#[derive(Component, Clone)]
struct InProgress(Arc<Scoring>);

/// Why a round could not be scored.
#[derive(Component)]
struct Unscorable(String);

struct Round {
    experience: Experience,
    scoring: Arc<Scoring>,
    completions: Completions,
    episodes: Option<Episodes>,
    judged: Option<Scored>,
}

impl Plugin for RewardPlugin {
    fn build(&self, app: &mut App) {
        let plugin = self.clone();
        let listen = listen_for_groups
            .in_set(TickSystems::Advance)
            .after(AdvanceSystems::Prompt)
            .before(AdvanceSystems::Generate);
        app.register_kernel(move |round: &Round, context| match (&plugin.judge, &round.judged) {
            (Some(judge), None) => judge.encode(round, &plugin.tokenizer, context),
            _ => plugin.reward(round, context),
        })
        .insert_resource(self.clone())
        .insert_resource(Crew::new(self.rewards.concurrency()))
        .add_systems(Update, (listen, (request_rewards, stop_if_unscorable).in_set(AdvanceSystems::Reward)));
    }
}

fn listen_for_groups(
    mut commands: Commands,
    (settings, crew): (Res<RewardPlugin>, Res<Crew>),
    rounds: Query<(Entity, &Experience, &Prompts), Added<Prompts>>,
) {
    for (round, experience, prompts) in rounds.iter().filter(|round| !round.2.have_responses()) {
        let scoring = Scoring::new(settings.clone(), crew.clone(), prompts.clone(), last_whole_step(experience));
        let listener = GroupListener(Arc::new({
            let scoring = scoring.clone();
            move |group, completions, episodes| scoring.submit(group, completions, episodes)
        }));
        commands.entity(round).insert((InProgress(scoring), listener));
    }
}

fn request_rewards(
    mut commands: Commands,
    rounds: Query<
        (Entity, &Experience, &InProgress, (&Completions, Option<&Episodes>, Option<&Scored>), &PartOf),
        Or<(Added<Completions>, Added<Scored>)>,
    >,
    host: Single<Entity, With<Host>>,
) {
    for (round, &experience, InProgress(scoring), (completions, episodes, judged), &step) in &rounds {
        let (scoring, completions, episodes, judged) =
            (scoring.clone(), completions.clone(), episodes.cloned(), judged.cloned());
        let stage = Stage::new(Round { experience, scoring, completions, episodes, judged });
        commands.spawn((Job::new(experience.phase("reward"), *host, [stage]).about(round), step));
    }
}

fn stop_if_unscorable(rounds: Query<&Unscorable, Added<Unscorable>>, stop: Res<Stop>) {
    rounds.iter().for_each(|Unscorable(reason)| stop.fail(reason));
}

fn last_whole_step(experience: &Experience) -> u64 {
    experience.step - u64::from(experience.usage != Usage::Evaluation)
}

impl RewardPlugin {
    fn reward(&self, round: &Round, context: &mut StageContext<'_>) -> Result<()> {
        let mut groups = match round.scoring.finish(&round.completions, round.episodes.as_ref(), context)? {
            Ok(groups) => groups,
            Err(reason) => return self.give_up(round, reason, context),
        };
        if let Some((judge, Scored(columns))) = self.judge.as_ref().zip(round.judged.as_ref()) {
            for (verdict, &value) in groups.iter_mut().flatten().zip(&columns[&Need::Rewards]) {
                verdict.score.add_part(Some(value.into()), judge.weight, true);
            }
        }
        report::log(self, round, &groups, context.metrics());
        context.output(Rewarded(groups.into()));
        Ok(())
    }

    /// A training round stays as it is, so that its step is abandoned. A held-out one belongs to a whole step, which has to end.
    fn give_up(&self, round: &Round, reason: String, context: &mut StageContext<'_>) -> Result<()> {
        if let Some(Err(error)) = self
            .failure_note
            .as_ref()
            .map(|path| std::fs::write(path, format!("{}\n", last_whole_step(&round.experience))))
        {
            tracing::warn!("cannot note the failure in the run folder: {error}");
        }
        context.output(Unscorable(reason));
        if round.experience.usage == Usage::Evaluation {
            let unscored = Verdict { text: String::new(), score: Score::default() };
            context.output(Rewarded(
                round.completions.0.iter().map(|group| vec![unscored.clone(); group.len()]).collect(),
            ));
        }
        Ok(())
    }
}
