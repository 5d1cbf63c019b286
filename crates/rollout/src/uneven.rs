//! The work of rounds whose completions differ in length, from a simulation of the decode slots.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tidepool_config::{Purpose, RandomKey};

use crate::estimate::{ConcurrencyLimit, DecodeEstimate};
use crate::limits::EngineLimits;

/// The first rounds start all their groups at once, so they are unlike the later ones and are not counted.
const WARM_UP_ROUNDS: u64 = 4;
const COUNTED_ROUNDS: u64 = 32;
/// A round of more completions is simulated with fewer groups, and with fewer slots in proportion.
const MOST_COMPLETIONS: usize = 1 << 12;
/// How many lengths are drawn to find their mean.
const LENGTH_SAMPLE: u64 = 1 << 12;

/// A series of rounds in which the lengths of completions are log-normal, with a sigma of 1.
#[derive(Debug, Clone, Copy)]
pub struct UnevenRounds {
    /// The groups that a round needs.
    pub groups: usize,
    /// The further groups that it starts. With none, every round is whole.
    pub extra_groups: usize,
    /// How many rounds a group may wait through.
    pub max_staleness: u64,
    /// The completions in a group.
    pub group_size: usize,
    /// The length of a prompt.
    pub prompt_tokens: usize,
    /// The median length of a completion.
    pub median_tokens: usize,
    /// The length at which one is cut off.
    pub max_new_tokens: usize,
    /// The engine's shapes.
    pub limits: EngineLimits,
}

struct Group {
    /// The round that sampled its first token, if one has.
    first_round: Option<u64>,
    members: Vec<Member>,
}

struct Member {
    length: usize,
    sampled: usize,
    /// The pass of the current round in which it gets a slot.
    first_pass: usize,
}

/// Totals over the counted rounds.
#[derive(Default)]
struct Work {
    passes: usize,
    sampled_tokens: usize,
    prefilled_tokens: usize,
    /// For each sampled token, the tokens of its completion that it attends to.
    attended_tokens: usize,
}

impl UnevenRounds {
    /// The mean length of a completion.
    pub fn mean_tokens(&self) -> f64 {
        self.mean_of(|length| length)
    }

    /// The decode slots that a round has.
    pub fn slots(&self) -> usize {
        self.limits.decode_slots.min((self.groups + self.extra_groups) * self.group_size)
    }

    /// The work of the mean round.
    pub fn estimate(&self) -> DecodeEstimate {
        // Long completions hold their slots longest, so a slot's tokens are weighted by length.
        let own_prompt = self.prompt_tokens as f64 / self.group_size as f64;
        let held_tokens = own_prompt + self.mean_of(|length| length * length) / (2.0 * self.mean_tokens());
        let cached_sequences = self.limits.kv_cache_tokens as f64 / held_tokens;
        let usable_slots = cached_sequences.min(self.slots() as f64);

        let groups = self.groups.min(MOST_COMPLETIONS.div_ceil(self.group_size));
        let scale = self.groups as f64 / groups as f64;
        let shrink = |count: f64| (count / scale).ceil() as usize;
        let work = self.simulate(groups, shrink(self.extra_groups as f64), shrink(usable_slots));

        let per_round = |total: usize| total as f64 * scale / COUNTED_ROUNDS as f64;
        let passes = work.passes as f64 / COUNTED_ROUNDS as f64;
        let sampled_tokens = per_round(work.sampled_tokens);
        let attended_tokens = per_round(work.attended_tokens);
        DecodeEstimate {
            passes,
            concurrency: sampled_tokens / passes,
            limit: if usable_slots < self.slots() as f64 { ConcurrencyLimit::Cache } else { ConcurrencyLimit::Slots },
            computed_tokens: sampled_tokens + per_round(work.prefilled_tokens),
            sampled_tokens,
            mean_context: self.prompt_tokens as f64 + attended_tokens / sampled_tokens,
            read_tokens: sampled_tokens * own_prompt + attended_tokens,
            limits: self.limits,
        }
    }

    fn simulate(&self, wanted: usize, extra: usize, slots: usize) -> Work {
        let mut lengths = (0..).map(|index| self.length(index));
        let mut groups: Vec<Group> = Vec::new();
        let mut work = Work::default();
        for round in 0..WARM_UP_ROUNDS + COUNTED_ROUNDS {
            if round == WARM_UP_ROUNDS {
                work = Work::default();
            }
            groups.resize_with(wanted + extra, || Group::new(lengths.by_ref().take(self.group_size)));
            assign_slots(&mut groups, slots);

            let is_due = |group: &Group| group.first_round.is_some_and(|first| round - first >= self.max_staleness);
            let mut order = Vec::from_iter(0..groups.len());
            order.sort_by_cached_key(|&at| (!is_due(&groups[at]), groups[at].last_pass()));
            let taken = &mut order[..wanted];
            let passes = taken.iter().map(|&at| groups[at].last_pass()).max().unwrap_or(0);
            work.passes += passes;
            for group in &mut groups {
                group.advance(round, passes, self.prompt_tokens, &mut work);
            }
            taken.sort_unstable();
            for &at in taken.iter().rev() {
                groups.remove(at);
            }
        }
        work
    }

    fn mean_of(&self, function: impl Fn(f64) -> f64) -> f64 {
        (0..LENGTH_SAMPLE).map(|index| function(self.length(index) as f64)).sum::<f64>() / LENGTH_SAMPLE as f64
    }

    /// The length of completion `index`.
    fn length(&self, index: u64) -> usize {
        let normal = RandomKey::new(0, Purpose::AssumedLengths).with(index).normal();
        ((self.median_tokens as f64 * normal.exp()).round() as usize).clamp(1, self.max_new_tokens)
    }
}

/// Gives each unfinished completion in turn the slot that is free first.
fn assign_slots(groups: &mut [Group], slots: usize) {
    let mut free_from = BinaryHeap::from(vec![Reverse(0); slots]);
    for member in groups.iter_mut().flat_map(|group| &mut group.members) {
        member.first_pass = 0;
        if member.sampled < member.length {
            let mut slot = free_from.peek_mut().expect("an engine has a slot");
            member.first_pass = slot.0;
            slot.0 += member.length - member.sampled;
        }
    }
}

impl Group {
    fn new(lengths: impl Iterator<Item = usize>) -> Self {
        let members = lengths.map(|length| Member { length, sampled: 0, first_pass: 0 });
        Self { first_round: None, members: members.collect() }
    }

    /// How many passes of the current round it takes to become whole.
    fn last_pass(&self) -> usize {
        self.members.iter().map(|member| member.first_pass + member.length - member.sampled).max().unwrap_or(0)
    }

    /// Runs it for the `passes` of `round`, and adds that to `work`.
    fn advance(&mut self, round: u64, passes: usize, prompt_tokens: usize, work: &mut Work) {
        let mut has_run = false;
        for member in &mut self.members {
            let new_tokens = passes.saturating_sub(member.first_pass).min(member.length - member.sampled);
            if new_tokens > 0 {
                has_run = true;
                work.prefilled_tokens += member.sampled;
                work.sampled_tokens += new_tokens;
                work.attended_tokens += new_tokens * (member.sampled + new_tokens / 2);
                member.sampled += new_tokens;
            }
        }
        if has_run {
            work.prefilled_tokens += prompt_tokens;
            self.first_round.get_or_insert(round);
        }
    }
}
