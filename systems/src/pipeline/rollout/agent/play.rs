//! Passes the calls of open episodes to the engine, and ends those that run out of time. No episode has a thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, Select, Sender};
use tidepool_api::data::{AgentOutcome, Assignment, EpisodeTask};
use tidepool_api::device::StageContext;
use tidepool_api::endpoint::{EpisodeCalls, EpisodeKey, EpisodeRules, QueuedCompletion, Service};
use tidepool_api::generation::{Completer, Completion, Ended};
use tidepool_api::user_code::WorkerError;

use super::AgentRunner;
use super::clock::EpisodeClock;
use super::lineup::Lineup;
use crate::pipeline::episode::Episode;
use crate::pipeline::experience::Usage;
use crate::pipeline::rollout::open_episodes::EpisodeEntity;
use crate::pipeline::rollout::round::{Generated, GenerationRound, Groups};

/// How often all episodes are looked at, for their time and for clients that have left.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

/// An episode's number, and how it has ended.
type Ending = (usize, Result<AgentOutcome>);

/// An episode that the agent is playing.
struct Playing {
    calls: Arc<EpisodeCalls>,
    entity: EpisodeEntity,
    clock: EpisodeClock,
    _key: EpisodeKey,
    /// Cancels the agent's work when it is dropped. `None` if that could not begin.
    task: Option<Box<dyn EpisodeTask>>,
}

impl Playing {
    fn begin_call(&mut self) {
        self.clock.begin_call();
        self.entity.set_generating(true);
    }

    fn end_call(&mut self) {
        self.clock.end_call();
        self.entity.set_generating(self.clock.is_generating());
    }

    /// The time that counts against its limit.
    fn time_taken(&self) -> Duration {
        let held_up = self.task.as_ref().map_or(Duration::ZERO, |task| task.held_up());
        self.clock.elapsed().saturating_sub(held_up)
    }
}

/// The state of one round.
struct RoundInPlay<'a> {
    runner: &'a AgentRunner,
    round: &'a GenerationRound,
    engine: &'a mut dyn Completer,
    lineup: Lineup,
    /// The open episodes, by number.
    playing: BTreeMap<usize, Playing>,
    /// The calls that the engine is working on, by its number for each.
    generating: BTreeMap<usize, QueuedCompletion>,
    num_submitted: usize,
    /// How many episodes have returned a reward without any call.
    num_without_calls: usize,
    groups: Groups<(Completion, Episode)>,
    new_calls: Sender<QueuedCompletion>,
    endings: Sender<Ending>,
}

impl AgentRunner {
    pub(in crate::pipeline::rollout) fn play(
        &self,
        round: &GenerationRound,
        engine: &mut dyn Completer,
        context: &StageContext<'_>,
    ) -> Result<Generated> {
        let (new_calls, waiting_calls) = crossbeam_channel::unbounded();
        let (endings, waiting_endings) = crossbeam_channel::unbounded();
        let most_at_once = self.settings.concurrency.unwrap_or_else(|| self.agent.concurrency()).max(1);
        let mut state = RoundInPlay {
            runner: self,
            round,
            engine,
            lineup: Lineup::new(round.episode_numbers(), most_at_once),
            playing: BTreeMap::new(),
            generating: BTreeMap::new(),
            num_submitted: 0,
            num_without_calls: 0,
            groups: Groups::new(round),
            new_calls,
            endings,
        };
        let mut last_sweep = Instant::now();
        while state.has_episodes_left() && !round.is_cut_short() {
            context.keep_going()?;
            for number in state.lineup.take(state.playing.len()) {
                state.begin(number)?;
            }
            if state.engine.is_idle() {
                wait_for_news(&waiting_calls, &waiting_endings);
            }
            waiting_calls.try_iter().try_for_each(|call| state.submit(call))?;
            waiting_endings.try_iter().try_for_each(|(number, outcome)| state.end(number, outcome))?;
            if last_sweep.elapsed() > SWEEP_INTERVAL {
                state.sweep()?;
                last_sweep = Instant::now();
            }
            for ended in state.engine.collect()? {
                state.answer(ended);
            }
        }
        if state.num_without_calls > 0 {
            tracing::warn!(
                "{} of the agent's episodes made no call to `base_url`, so their rewards are logged but not learned from",
                state.num_without_calls
            );
        }
        Ok(state.groups.into_generated())
    }
}

fn wait_for_news(calls: &Receiver<QueuedCompletion>, endings: &Receiver<Ending>) {
    let mut select = Select::new();
    select.recv(calls);
    select.recv(endings);
    let _ = select.ready_timeout(SWEEP_INTERVAL);
}

impl RoundInPlay<'_> {
    fn has_episodes_left(&self) -> bool {
        !self.playing.is_empty() || !self.lineup.is_empty()
    }

    fn begin(&mut self, number: usize) -> Result<()> {
        let Self { runner, round, .. } = *self;
        let (group, member) = round.place_of(number);
        let (group_key, seed) = round.keys[group];
        let rules = EpisodeRules {
            max_calls: runner.settings.max_calls,
            max_tokens: runner.settings.max_tokens,
            is_trained: round.usage == Usage::Training,
            has_fixed_sampling: runner.has_fixed_sampling,
        };
        let calls = Arc::new(EpisodeCalls::new(number, rules, group_key.with(member as u64)));
        let endpoint = runner.endpoint()?;
        let key = endpoint.open(Service {
            tokenizer: runner.tokenizer.clone(),
            context: runner.context,
            vocabulary: runner.vocabulary,
            system_prompt: runner.system_prompt.clone(),
            sampling: (*round.sampling).clone(),
            completions: self.new_calls.clone(),
            episode: Some(calls.clone()),
        })?;

        let assignment = Assignment {
            example: &round.prompts.0[group].example,
            seed,
            base_url: endpoint.base_url(),
            api_key: key.as_str(),
            timeout_s: runner.settings.timeout_s,
        };
        let endings = self.endings.clone();
        let on_end = Box::new(move |outcome| drop(endings.send((number, outcome))));
        let task = match runner.agent.begin(assignment, on_end) {
            Ok(task) => Some(task),
            Err(error) => {
                let _ = self.endings.send((number, Err(error)));
                None
            }
        };
        let playing =
            Playing { calls, entity: round.spawn_episode(number), clock: EpisodeClock::start(), _key: key, task };
        self.playing.insert(number, playing);
        Ok(())
    }

    /// The open episode that has made `call`. One that is being played again has not made the calls of its first try.
    fn caller_of(&mut self, call: &QueuedCompletion) -> Option<&mut Playing> {
        let calls = call.episode.as_ref()?;
        self.playing.get_mut(&calls.number).filter(|playing| Arc::ptr_eq(&playing.calls, calls))
    }

    /// A call whose episode has ended meanwhile is dropped, which tells its client so.
    fn submit(&mut self, call: QueuedCompletion) -> Result<()> {
        let Some(playing) = self.caller_of(&call) else { return Ok(()) };
        playing.begin_call();
        let episode = playing.calls.number;
        self.engine.submit_turn(episode, self.num_submitted, &call.request, &call.sampling)?;
        self.generating.insert(self.num_submitted, call);
        self.num_submitted += 1;
        Ok(())
    }

    /// A reply that no client waits for has no bearing on the reward, so it is not recorded.
    fn answer(&mut self, Ended { request, completion, .. }: Ended) {
        let Some(call) = self.generating.remove(&request) else { return };
        let Some(playing) = self.caller_of(&call) else { return };
        playing.end_call();
        if call.is_wanted() {
            playing.entity.count_call(completion.ids.len());
            call.finish(completion);
        }
    }

    /// Ends the episodes that are out of time, and drops the calls that nobody waits for.
    fn sweep(&mut self) -> Result<()> {
        let seconds = self.runner.settings.timeout_s;
        let late = self.playing.iter().filter(|(_, playing)| playing.time_taken().as_secs_f64() > seconds);
        for number in Vec::from_iter(late.map(|(&number, _)| number)) {
            self.end(number, Err(anyhow!("it took over {seconds} s (`agent.timeout_s`), and was cancelled")))?;
        }
        for (request, call) in std::mem::take(&mut self.generating) {
            let playing = self.caller_of(&call);
            if playing.is_some() && call.is_wanted() {
                self.generating.insert(request, call);
                continue;
            }
            if let Some(playing) = playing {
                playing.end_call();
            }
            self.engine.cancel(request);
        }
        Ok(())
    }

    fn end(&mut self, number: usize, outcome: Result<AgentOutcome>) -> Result<()> {
        // An episode that has run out of time may still report.
        let Some(playing) = self.playing.remove(&number) else { return Ok(()) };
        let error = outcome.as_ref().err().and_then(|error| error.downcast_ref());
        if let Some(WorkerError::Lost(cause)) = error
            && !self.lineup.is_replaying_one()
        {
            if self.playing.is_empty() {
                tracing::warn!("the agent's open episodes are played again, since {cause}");
            }
            self.lineup.replay(number);
            return Ok(());
        }
        let calls = playing.calls.answered();
        self.num_without_calls += usize::from(calls.is_empty() && outcome.is_ok());
        let (group, _) = self.round.place_of(number);
        let played = self.runner.episode_of(&self.round.prompts.0[group].example, &calls, outcome)?;
        self.groups.add_episode(self.round, number, played);
        Ok(())
    }
}
