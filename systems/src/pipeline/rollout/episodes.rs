//! Plays a round's episodes. Each has a thread, so the engine goes on with the others while one waits for its answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use tidepool_api::device::StageContext;
use tidepool_api::generation::{Completer, Completion, Ended, Request, Sampling};

use super::episode_thread::{EpisodeMessage, EpisodeRunner, EpisodeThread};
use super::open_episodes::EpisodeEntity;
use super::round::{Generated, GenerationRound, Groups};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// An episode in progress.
struct Playing {
    /// Takes each turn to the episode's thread.
    turns: Sender<Completion>,
    entity: EpisodeEntity,
}

impl EpisodeRunner {
    pub(super) fn play(
        &self,
        round: &GenerationRound,
        engine: &mut dyn Completer,
        context: &StageContext<'_>,
    ) -> Result<Generated> {
        let (to_engine, messages) = crossbeam_channel::unbounded();
        let mut unstarted = round.episode_numbers().peekable();
        let mut groups = Groups::new(round);
        let mut playing = BTreeMap::<usize, Playing>::new();
        let mut held = Vec::new();
        let most_at_once = self.environment.concurrency().max(1);
        while (!playing.is_empty() || unstarted.peek().is_some()) && !round.is_cut_short() {
            context.keep_going()?;
            // In lockstep, only the order of these decides what shares a pass, and not how long each took.
            if !self.settings.lockstep || engine.is_idle() {
                for number in unstarted.by_ref().take(most_at_once - playing.len()) {
                    playing.insert(number, self.begin(round, number, to_engine.clone())?);
                }
            }
            if engine.is_idle() && held.len() < playing.len() {
                held.extend(messages.recv_timeout(POLL_INTERVAL));
            }
            held.extend(messages.try_iter());
            if !self.settings.lockstep || (engine.is_idle() && held.len() == playing.len()) {
                held.sort_by_key(|&(number, _)| number);
                for (number, next) in held.drain(..) {
                    let (group, member) = round.place_of(number);
                    match next {
                        EpisodeMessage::Turn { index, prompt, images, max_new_tokens } => {
                            let keys = vec![round.keys[group].0.with(member as u64).with(index as u64)];
                            engine.submit(
                                number,
                                &Request { prompt, images, keys },
                                &Arc::new(Sampling { max_new_tokens, ..(*round.sampling).clone() }),
                            )?;
                            playing.entry(number).and_modify(|playing| playing.entity.set_generating(true));
                        }
                        EpisodeMessage::End(outcome) => {
                            playing.remove(&number);
                            groups.add_episode(round, number, *outcome);
                        }
                    }
                }
            }
            for Ended { request, completion, .. } in engine.collect()? {
                let Playing { turns, entity } =
                    playing.get_mut(&request).expect("only an open episode asks for a turn");
                entity.count_call(completion.ids.len());
                entity.set_generating(false);
                turns.send(completion).ok().context("an episode's thread has ended")?;
            }
        }
        Ok(groups.into_generated())
    }

    fn begin(
        &self,
        round: &GenerationRound,
        number: usize,
        to_engine: Sender<(usize, EpisodeMessage)>,
    ) -> Result<Playing> {
        let (sender, turns) = crossbeam_channel::bounded(1);
        let (group, _) = round.place_of(number);
        let thread = EpisodeThread {
            episode_runner: self.clone(),
            prompts: round.prompts.clone(),
            group,
            seed: round.keys[group].1,
            max_new_tokens: round.sampling.max_new_tokens,
            number,
            to_engine,
            turns,
        };
        std::thread::Builder::new()
            .name("episode".into())
            .spawn(move || thread.run())
            .context("cannot start a thread")?;
        Ok(Playing { turns: sender, entity: round.spawn_episode(number) })
    }
}
