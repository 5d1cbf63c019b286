//! Passes the calls of open episodes to the engine, and ends those that run out of time. No episode has a thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, Select, Sender};
use tidepool_api::data::{AgentOutcome, Assignment};
use tidepool_api::device::StageContext;
use tidepool_api::endpoint::{EpisodeCalls, EpisodeKey, EpisodeRules, QueuedCompletion, Service};
use tidepool_api::generation::{Completer, Completion, Ended};

use super::AgentRunner;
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
    num_generating: usize,
    /// What is left of its time limit, as of `acting_since`.
    time_left: Duration,
    /// When it last had no call in the engine any more.
    acting_since: Instant,
    _key: EpisodeKey,
    /// Cancels the agent's work when it is dropped.
    _task: Option<Box<dyn Send>>,
}

impl Playing {
    /// The clock stands while the engine works, since that is as slow as all episodes together make it.
    fn begin_call(&mut self) {
        if self.num_generating == 0 {
            self.time_left = self.time_left.saturating_sub(self.acting_since.elapsed());
            self.entity.set_generating(true);
        }
        self.num_generating += 1;
    }

    fn end_call(&mut self) {
        self.num_generating -= 1;
        if self.num_generating == 0 {
            self.acting_since = Instant::now();
            self.entity.set_generating(false);
        }
    }

    fn is_out_of_time(&self) -> bool {
        self.num_generating == 0 && self.acting_since.elapsed() > self.time_left
    }
}

/// The state of one round.
struct RoundInPlay<'a> {
    runner: &'a AgentRunner,
    round: &'a GenerationRound,
    engine: &'a mut dyn Completer,
    /// The open episodes, by number.
    playing: BTreeMap<usize, Playing>,
    /// The calls that the engine is working on, by its number for each, with the number of their episode.
    generating: BTreeMap<usize, (usize, QueuedCompletion)>,
    num_submitted: usize,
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
        let mut state = RoundInPlay {
            runner: self,
            round,
            engine,
            playing: BTreeMap::new(),
            generating: BTreeMap::new(),
            num_submitted: 0,
            groups: Groups::new(round),
            new_calls,
            endings,
        };
        let most_at_once = self.settings.concurrency.unwrap_or_else(|| self.agent.concurrency()).max(1);
        let mut unstarted = round.episode_numbers().peekable();
        let mut last_sweep = Instant::now();
        while (!state.playing.is_empty() || unstarted.peek().is_some()) && !round.is_cut_short() {
            context.keep_going()?;
            for number in unstarted.by_ref().take(most_at_once - state.playing.len()) {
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
    fn begin(&mut self, number: usize) -> Result<()> {
        let Self { runner, round, .. } = *self;
        let (group, member) = round.place_of(number);
        let (group_key, seed) = round.keys[group];
        let rules = EpisodeRules {
            max_calls: runner.settings.max_calls,
            max_tokens: runner.settings.max_tokens,
            is_trained: round.usage == Usage::Training,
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
        let task = runner.agent.begin(assignment, Box::new(move |outcome| drop(endings.send((number, outcome)))));
        let playing = Playing {
            calls,
            entity: round.spawn_episode(number),
            num_generating: 0,
            time_left: Duration::from_secs_f64(runner.settings.timeout_s),
            acting_since: Instant::now(),
            _key: key,
            _task: task.map_err(|error| self.endings.send((number, Err(error)))).ok(),
        };
        self.playing.insert(number, playing);
        Ok(())
    }

    /// A call whose episode has ended meanwhile is dropped, which tells its client so.
    fn submit(&mut self, call: QueuedCompletion) -> Result<()> {
        let episode = call.episode.as_ref().expect("every service of a round has an episode").number;
        let Some(playing) = self.playing.get_mut(&episode) else { return Ok(()) };
        playing.begin_call();
        self.engine.submit(self.num_submitted, &call.request, &call.sampling)?;
        self.generating.insert(self.num_submitted, (episode, call));
        self.num_submitted += 1;
        Ok(())
    }

    /// A reply that no client waits for has no bearing on the reward, so it is not recorded.
    fn answer(&mut self, Ended { request, completion, .. }: Ended) {
        let Some((episode, call)) = self.generating.remove(&request) else { return };
        let Some(playing) = self.playing.get_mut(&episode) else { return };
        playing.end_call();
        if call.is_wanted() {
            playing.entity.count_call(completion.ids.len());
            call.finish(completion);
        }
    }

    /// Ends the episodes that are out of time, and drops the calls that nobody waits for.
    fn sweep(&mut self) -> Result<()> {
        let late = self.playing.iter().filter(|(_, playing)| playing.is_out_of_time());
        for number in Vec::from_iter(late.map(|(&number, _)| number)) {
            let seconds = self.runner.settings.timeout_s;
            self.end(number, Err(anyhow!("it took over {seconds} s (`agent.timeout_s`), and was cancelled")))?;
        }
        for (request, (episode, call)) in std::mem::take(&mut self.generating) {
            match self.playing.get_mut(&episode) {
                Some(_) if call.is_wanted() => drop(self.generating.insert(request, (episode, call))),
                playing => {
                    playing.into_iter().for_each(Playing::end_call);
                    self.engine.cancel(request);
                }
            }
        }
        Ok(())
    }

    fn end(&mut self, number: usize, outcome: Result<AgentOutcome>) -> Result<()> {
        // An episode that has run out of time may still report.
        let Some(playing) = self.playing.remove(&number) else { return Ok(()) };
        let played = self.runner.episode_of(&playing.calls.answered(), outcome)?;
        self.groups.add_episode(self.round, number, played);
        Ok(())
    }
}
