//! Feeds an engine with a partial round's groups, until enough of them are whole.
//!
//! Every decision depends on the order of passes alone, and not on how long a reward takes. So a run repeats to the bit.

use std::collections::VecDeque;

use anyhow::Result;
use tidepool_api::algorithm::{Sample, is_uniform};
use tidepool_api::config::{Purpose, RandomKey};
use tidepool_api::device::StageContext;
use tidepool_api::generation::{Completer, Completion, Completions, Ended, Engine};

use super::{LeftOver, PartialRound};
use crate::pipeline::experience::GroupScores;
use crate::pipeline::rollout::round::GenerationRound;

/// After a group is delivered, generation goes on for `max_new_tokens / REWARD_DELAY_DIVISOR` passes. It then waits
/// for the group's rewards.
const REWARD_DELAY_DIVISOR: usize = 16;

/// One generator's part of a partial round.
pub(crate) struct PartialShare {
    round: PartialRound,
    /// Its groups, oldest first.
    pub own: Vec<usize>,
    /// How many of them it delivers, apart from those that it replaces.
    pub wanted: usize,
    /// How many it starts at once.
    started: usize,
    scores: Option<GroupScores>,
}

impl PartialRound {
    /// The key of each group's draws. It stays the same from round to round.
    pub fn keys(&self, seed: u64) -> impl Iterator<Item = RandomKey> {
        let draws = RandomKey::new(seed, Purpose::PartialRollout);
        self.groups.iter().map(move |group| draws.with(group.position))
    }

    /// The part of generator `index` of `count`.
    ///
    /// Groups are dealt out in turn, oldest first, so no generator gets more due groups than it delivers.
    pub fn share(&self, index: usize, count: usize, scores: Option<GroupScores>) -> PartialShare {
        let own = Vec::from_iter((index..self.groups.len()).step_by(count));
        let num_before = |end: usize| own.partition_point(|&group| group < end);
        let wanted = num_before(self.wanted);
        let started = num_before(self.wanted + self.settings.extra_groups);
        PartialShare { round: self.clone(), own, wanted, started, scores }
    }

    /// Whether `group` would be too stale for any later step.
    fn is_due(&self, group: usize) -> bool {
        let oldest = self.groups[group].oldest_step();
        oldest.is_some_and(|oldest| self.steps_before_use.saturating_sub(oldest) >= self.settings.max_staleness)
    }
}

impl PartialShare {
    /// Generates until the share's groups are delivered, and outputs those and the ones that are left over.
    pub fn generate(
        &self,
        round: &GenerationRound,
        engine: &mut Engine<'_>,
        context: &mut StageContext<'_>,
    ) -> Result<()> {
        let (first, reserve) = self.own.split_at(self.started);
        let mut reserve = reserve.iter();
        let mut delivery = Delivery::new(self, round);
        for &group in first {
            delivery.start(group, engine)?;
        }
        let reward_delay = round.sampling.max_new_tokens.div_ceil(REWARD_DELAY_DIVISOR);
        while !round.is_cut_short() {
            context.keep_going()?;
            delivery.fill_places();
            let is_done_decoding = delivery.is_full() || engine.is_idle();
            let passes = delivery.passes;
            let is_awaited = |unjudged: &mut Unjudged| is_done_decoding || passes >= unjudged.since_pass + reward_delay;
            if let Some(Unjudged { group, .. }) = delivery.unjudged.pop_front_if(is_awaited) {
                if self.is_discarded(group, context)? {
                    delivery.free_places += 1;
                    if let Some(&replacement) = reserve.next() {
                        delivery.start(replacement, engine)?;
                    }
                }
            } else if is_done_decoding {
                break;
            } else {
                delivery.add_pass(engine.collect()?);
            }
        }
        let Delivery { delivered, mut open, .. } = delivery;
        for Ended { request, member, completion } in engine.suspend() {
            open[request][member] = completion;
        }
        context.output((Completions(delivered), LeftOver(open)));
        Ok(())
    }

    /// Waits for the rewards of `group`, and says whether dynamic sampling is sure to discard it.
    fn is_discarded(&self, group: usize, context: &StageContext<'_>) -> Result<bool> {
        let (Some(replacing), Some(GroupScores(wait_for))) = (&self.round.settings.replacing, &self.scores) else {
            return Ok(false);
        };
        let Some(scores) = wait_for(group, context)? else { return Ok(false) };
        // What a failure scores depends on the whole round. If the group is discarded then, another round follows.
        if scores.iter().any(|score| !score.failures.is_empty() || !score.outages.is_empty()) {
            return Ok(false);
        }
        let unshaped = scores.iter().filter_map(|score| {
            let mut sample = Sample::default();
            sample.reward = score.total?;
            Some(replacing.objective.shape(&mut sample))
        });
        Ok(is_uniform(&Vec::from_iter(unshaped)))
    }
}

/// Which groups a generator has started, and which it has handed to the rewards.
struct Delivery<'a> {
    share: &'a PartialShare,
    round: &'a GenerationRound,
    passes: usize,
    /// By group, the completions of those that have started and are not delivered.
    open: Vec<Vec<Completion>>,
    /// By group, the completions of those that are delivered.
    delivered: Vec<Vec<Completion>>,
    /// The places in the step's batch that no group holds. A due group holds one from the start.
    free_places: usize,
    /// How many due groups are not whole yet.
    num_due: usize,
    /// The whole groups that have no place, in the order in which they ended.
    unplaced: VecDeque<usize>,
    unjudged: VecDeque<Unjudged>,
}

/// A delivered group that may yet turn out to need a replacement.
struct Unjudged {
    group: usize,
    since_pass: usize,
}

impl<'a> Delivery<'a> {
    fn new(share: &'a PartialShare, round: &'a GenerationRound) -> Self {
        let no_completions = vec![Vec::new(); share.round.groups.len()];
        Self {
            share,
            round,
            passes: 0,
            open: no_completions.clone(),
            delivered: no_completions,
            free_places: share.wanted,
            num_due: 0,
            unplaced: VecDeque::new(),
            unjudged: VecDeque::new(),
        }
    }

    fn is_full(&self) -> bool {
        self.free_places == 0 && self.num_due == 0
    }

    fn start(&mut self, group: usize, engine: &mut Engine<'_>) -> Result<()> {
        if self.share.round.is_due(group) {
            self.num_due += 1;
            self.free_places = self.free_places.saturating_sub(1);
        }
        self.open[group] = self.share.round.groups[group].completions(self.round.group_size);
        engine.resume(group, &self.round.request(group), &self.open[group], &self.round.sampling)?;
        self.note_if_whole(group);
        Ok(())
    }

    fn add_pass(&mut self, ended: Vec<Ended>) {
        self.passes += 1;
        for Ended { request, member, completion } in ended {
            self.open[request][member] = completion;
            self.note_if_whole(request);
        }
    }

    fn note_if_whole(&mut self, group: usize) {
        if !self.open[group].iter().all(Completion::is_finished) {
            return;
        }
        if self.share.round.is_due(group) {
            self.num_due -= 1;
            self.deliver(group);
        } else {
            self.unplaced.push_back(group);
        }
    }

    fn fill_places(&mut self) {
        while self.free_places > 0
            && let Some(group) = self.unplaced.pop_front()
        {
            self.free_places -= 1;
            self.deliver(group);
        }
    }

    fn deliver(&mut self, group: usize) {
        self.delivered[group] = std::mem::take(&mut self.open[group]);
        if let Some(listener) = &self.round.listener {
            listener.0(group, &self.delivered[group], &[]);
        }
        self.unjudged.push_back(Unjudged { group, since_pass: self.passes });
    }
}
