//! Runs the reward functions on threads of their own, a group at a time.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use bevy_ecs::prelude::Resource;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use tidepool_api::data::{Attempt, Example, Rewards, Score};
use tidepool_api::device::StageContext;
use tidepool_api::generation::Completion;
use tidepool_api::user_code::quietly;

use super::failures::Failures;
use super::settings::{AGENT, RewardPlugin};
use crate::pipeline::episode::{Episode, Episodes};
use crate::pipeline::experience::{Completions, Prompts, ScoredCompletion};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The threads that run reward functions. They end when the last clone of this is dropped.
#[derive(Resource, Clone)]
pub(super) struct RewardPool(Sender<Box<dyn FnOnce() + Send>>);

impl RewardPool {
    pub fn new(size: usize) -> Self {
        let (sender, tasks) = crossbeam_channel::unbounded::<Box<dyn FnOnce() + Send>>();
        for tasks in std::iter::repeat_n(tasks, size) {
            // With fewer threads it is only slower. With none, a round reports that its group was never scored.
            let _ = std::thread::Builder::new()
                .name("reward".into())
                .spawn(move || tasks.into_iter().for_each(|task| task()));
        }
        Self(sender)
    }
}

/// A group as it was submitted, and where its scores will come.
#[derive(Clone)]
struct Submission {
    completions: Arc<[Completion]>,
    scores: Arc<OnceLock<GroupOutcome>>,
    /// Nothing is ever sent. It disconnects when the task has ended or has been dropped.
    running: Receiver<Infallible>,
}

/// A group's scores, or the error that a reward raised.
type GroupOutcome = Result<Vec<ScoredCompletion>, String>;

/// The scoring of one round.
pub(super) struct RoundScoring {
    plugin: RewardPlugin,
    pool: RewardPool,
    pub prompts: Prompts,
    trained_steps: u64,
    submissions: Mutex<Vec<Option<Submission>>>,
}

impl RoundScoring {
    pub fn new(plugin: RewardPlugin, pool: RewardPool, prompts: Prompts, trained_steps: u64) -> Arc<Self> {
        Arc::new(Self { plugin, pool, submissions: Mutex::new(vec![None; prompts.0.len()]), prompts, trained_steps })
    }

    /// Starts on a group, unless that has been done. A plugin may have changed the group since.
    pub fn submit(self: &Arc<Self>, group: usize, completions: &[Completion], episodes: &[Episode]) {
        let submission = &mut self.submissions()[group];
        if submission.as_ref().is_some_and(|submitted| *submitted.completions == *completions) {
            return;
        }
        let (running_task, running) = crossbeam_channel::bounded(0);
        let completions: Arc<[_]> = completions.into();
        let scores = Arc::new(OnceLock::new());
        *submission = Some(Submission { completions: completions.clone(), scores: scores.clone(), running });
        // Groups that are still queued when their round is abandoned are skipped.
        let scoring = Arc::downgrade(self);
        let episodes = episodes.to_vec();
        let _ = self.pool.0.send(Box::new(move || {
            let Some((plugin, prompts, trained_steps)) =
                scoring.upgrade().map(|one| (one.plugin.clone(), one.prompts.clone(), one.trained_steps))
            else {
                return;
            };
            let example = &prompts.0[group].example;
            let outcome = quietly(|| score(&plugin, example, trained_steps, &completions, &episodes))
                .unwrap_or_else(|panic| Err(anyhow!("a reward panicked at {}: {}", panic.location, panic.message)));
            let _ = scores.set(outcome.map_err(|error| format!("{}: {error:#}", example.origin)));
            drop(running_task);
        }));
    }

    /// Waits for a `group` that has been submitted.
    pub fn wait_for(&self, group: usize, context: &StageContext<'_>) -> Result<GroupOutcome> {
        let Submission { scores, running, .. } = self.submissions()[group].clone().expect("it was submitted");
        while running.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            context.keep_going()?;
        }
        scores.get().cloned().ok_or_else(|| anyhow!("no thread could be started to compute rewards"))
    }

    /// Waits for every group that has completions. The inner error is why the user's code should stop the run.
    ///
    /// Rates of failure are over those groups, or over all the prompts if the run `has_peers` that may have the others.
    pub fn finish(
        self: &Arc<Self>,
        Completions(groups): &Completions,
        episodes: Option<&Episodes>,
        has_peers: bool,
        context: &StageContext<'_>,
    ) -> Result<Result<Vec<Vec<ScoredCompletion>>, String>> {
        let episodes_of = |group: usize| episodes.map_or(&[][..], |episodes| &episodes.0[group]);
        let own = || groups.iter().enumerate().filter(|(_, completions)| !completions.is_empty());
        own().for_each(|(group, completions)| self.submit(group, completions, episodes_of(group)));
        let prompts = self.prompts.0.iter().zip(groups).filter(|(_, group)| has_peers || !group.is_empty());
        let mut failures = Failures::new(&self.plugin, prompts.map(|(prompt, _)| &prompt.example), groups);
        let mut scored = vec![Vec::new(); groups.len()];
        for (group, _) in own() {
            let example = &self.prompts.0[group].example;
            let scores = self.wait_for(group, context)?;
            match scores.and_then(|scores| failures.add(example, episodes_of(group), &scores).map(|()| scores)) {
                Ok(scores) => scored[group] = scores,
                Err(reason) => return Ok(Err(reason)),
            }
        }
        Ok(Ok(scored))
    }

    fn submissions(&self) -> MutexGuard<'_, Vec<Option<Submission>>> {
        self.submissions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn score(
    plugin: &RewardPlugin,
    example: &Example,
    trained_steps: u64,
    completions: &[Completion],
    episodes: &[Episode],
) -> Result<Vec<ScoredCompletion>> {
    let mut members = Vec::new();
    let mut sampled = Vec::new();
    for (member, Completion { ids, .. }) in completions.iter().enumerate() {
        let episode = episodes.get(member);
        let last_turn =
            episode.and_then(|episode| episode.turns.last()).map_or(0..ids.len(), |turn| turn.tokens.clone());
        members.push(ScoredCompletion { text: plugin.tokenizer.decode(&ids[last_turn])?, score: Score::default() });
        sampled.push(episode.map_or_else(|| ids.clone(), |episode| episode.sampled(ids).collect()));
    }
    let is_whole = |member: usize| episodes.get(member).is_none_or(|episode| episode.failure.is_none());
    let attempts = (0..completions.len()).filter(|&member| is_whole(member)).map(|member| {
        let mut attempt = Attempt::new(example, &members[member].text, &sampled[member]);
        attempt.episode = episodes.get(member).map(|episode| &episode.record);
        attempt.trained_steps = trained_steps;
        attempt.total_steps = plugin.total_steps;
        attempt.epoch = trained_steps.saturating_sub(plugin.data_start_step) as f64 * plugin.epochs_per_step;
        attempt
    });
    let mut scores = plugin.rewards.score_group(&Vec::from_iter(attempts))?.into_iter();
    let has_own_rewards = episodes.iter().any(|episode| episode.reward().is_some());
    for (member, ScoredCompletion { score, .. }) in members.iter_mut().enumerate() {
        if !is_whole(member) {
            *score = score_of_failed_episode(&plugin.rewards, example, &episodes[member]);
            continue;
        }
        *score = scores.next().unwrap_or_default();
        if let Some(episode) = episodes.get(member) {
            // An episode that ran out of turns before its first reward has earned nothing. An agent would say so.
            let has_earned_nothing = has_own_rewards && plugin.episode_part != Some(AGENT);
            score.add_part(episode.reward().or(has_earned_nothing.then_some(0.0)), 1.0);
            if plugin.episode_part == Some(AGENT) {
                let attributes = episode.record.attributes.iter();
                score.extras.extend(attributes.map(|(key, value)| (format!("{AGENT}/{key}"), value.clone())));
            }
        }
        // With nothing to score it, as in distillation, a completion is still trained on.
        let is_unscored_run = plugin.rewards.names().is_empty() && plugin.reward_model.is_none();
        if is_unscored_run && !(plugin.episode_part == Some(AGENT) && plugin.are_rewards_learned) {
            score.total.get_or_insert(0.0);
        }
    }
    Ok(members)
}

/// No reward sees an episode that broke off, so each counts as having failed on it, and so does the environment.
fn score_of_failed_episode(rewards: &Rewards, example: &Example, episode: &Episode) -> Score {
    let mut score = Score::default();
    let reward_count = rewards.names().len();
    if episode.is_outage {
        (0..=reward_count).for_each(|_| score.add_unknown_part());
        return score;
    }
    for index in 0..reward_count {
        let weight = rewards.settings(index).weight;
        if rewards.applies(index, example) {
            score.add_failed_part(None, weight);
        } else {
            score.add_part(None, weight);
        }
    }
    score.add_failed_part(episode.reward(), 1.0);
    score
}
