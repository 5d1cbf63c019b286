//! Continuous batching. Holds no tensors.
//!
//! Completions of one prompt that still agree are one branch, and cost one row. A branch forks where they draw
//! different tokens, and a finished one makes room at once for a waiting one.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tidepool_algorithm::RouteShape;
use tidepool_config::RandomKey;
use tidepool_image::{ImageToken, PlacedImages};
use tidepool_kernels::first_visible;

use crate::cache::{CacheKeys, CachePool, CacheTables, Reuse, SequencePages, StateCopy, WindowCache};
use crate::completer::Ended;
use crate::limits::EngineLimits;
use crate::request::{Completion, FinishReason, Request, Sampling};
use crate::routes::PageRoutes;

/// Decides what each forward pass computes. Call [`plan`](Self::plan) and [`apply`](Self::apply) in turn.
#[derive(Debug)]
pub struct Scheduler {
    limits: EngineLimits,
    table: CacheTables,
    cache_keys: CacheKeys,
    /// None unless routes are recorded.
    page_routes: Option<PageRoutes>,
    waiting: VecDeque<Branch>,
    /// Oldest first.
    running: Vec<Branch>,
    /// The last number that a branch was given.
    last_sequence: u64,
    slot_use: SlotUse,
}

/// Decode slots, counted once for each pass.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SlotUse {
    /// Those that held no completion.
    pub idle: usize,
    /// All of them.
    pub all: usize,
}

/// One forward pass. In each layer, all of its keys and values must be stored before any is read.
#[derive(Debug)]
pub struct ForwardBatch<'a> {
    /// The sequences that advance.
    pub chunks: Vec<Chunk<'a>>,
    /// The recurrent states that must be copied first, in this order. A sequence that starts or forks takes one.
    pub state_copies: Vec<StateCopy>,
}

/// The next tokens of one sequence.
#[derive(Debug)]
pub struct Chunk<'a> {
    /// Its number. While a sequence keeps its number, its pages only grow.
    pub sequence: u64,
    /// The tokens to compute.
    pub tokens: &'a [u32],
    /// The images of the whole sequence.
    pub images: &'a PlacedImages,
    /// The page of each token of the sequence so far, these included.
    pub pages: &'a [u32],
    /// Each sliding window has a list like `pages`. Only the entries of tokens that one of these sees mean anything.
    pub window_pages: Vec<&'a [u32]>,
    /// How many of the first tokens have pages that another sequence has filled, and that must not be written.
    pub filled_tokens: usize,
    /// In a model with recurrent layers, the slot whose state these tokens continue and replace.
    pub state_slot: Option<u32>,
    /// A uniform number for each token to be sampled after the last of these. Empty in the middle of a prompt.
    pub uniforms: Vec<f32>,
    /// How they are sampled.
    pub sampling: &'a Sampling,
}

impl<'a> Chunk<'a> {
    /// Its list of pages in `pool`.
    pub(crate) fn pages_in(&self, pool: &CachePool) -> &'a [u32] {
        pool.window_index.map_or(self.pages, |index| self.window_pages[index])
    }

    /// The pages in `pool` that any of its tokens sees. The last are those of its own tokens.
    pub(crate) fn context_in(&self, pool: &CachePool) -> &'a [u32] {
        &self.pages_in(pool)[first_visible(self.positions().start, pool.shape.window)..]
    }

    /// What each of its tokens stands for in an image, unless it is text.
    pub(crate) fn image_tokens(&self) -> impl Iterator<Item = Option<ImageToken<'a>>> + use<'a> {
        let images = self.images;
        self.positions().map(move |position| images.token_at(position))
    }

    /// Where its tokens are in the sequence.
    pub fn positions(&self) -> Range<usize> {
        self.pages.len() - self.tokens.len()..self.pages.len()
    }
}

/// One sampled token.
#[derive(Debug, Clone)]
pub struct Draw {
    /// Its id.
    pub token: u32,
    /// Its log-probability.
    pub logprob: f32,
    /// The entropy of the distribution that it came from.
    pub entropy: f32,
    /// The likeliest tokens with their log-probabilities, if any were asked for.
    pub alternatives: Vec<(u32, f32)>,
}

/// One more token of one completion.
#[derive(Debug)]
pub struct TokenOutput {
    /// The number that its request was submitted with.
    pub request: usize,
    /// The index of its key.
    pub member: usize,
    /// The token that was sampled.
    pub draw: Draw,
    /// The whole completion, if this ends it.
    pub ended: Option<Completion>,
}

#[derive(Debug, Clone)]
struct Branch {
    /// It gets a new number whenever it starts to run.
    sequence: u64,
    request: usize,
    sampling: Arc<Sampling>,
    /// The completions that have agreed so far: their places in the group, and their keys.
    members: Vec<(usize, RandomKey)>,
    /// The prompt, then what has been sampled.
    tokens: Vec<u32>,
    images: Arc<PlacedImages>,
    /// What the cache knows each of those tokens by.
    cache_keys: Vec<u32>,
    /// The pages of the first tokens.
    pages: SequencePages,
    /// How many of those tokens the pass in progress computes.
    scheduled: usize,
    /// How many of the first of these have pages that are filled already.
    filled: usize,
    logprobs: Vec<f32>,
    total_entropy: f64,
    /// The routes of the first tokens. A token that is computed again keeps the one that its successor was drawn with.
    routes: Vec<u8>,
}

impl Branch {
    fn samples_now(&self) -> bool {
        self.scheduled > 0 && self.pages.all.len() == self.tokens.len()
    }

    fn sampled_ids(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.logprobs.len()..]
    }

    fn completion(&self, finish_reason: FinishReason, page_routes: Option<&PageRoutes>) -> Completion {
        Completion {
            ids: self.sampled_ids().into(),
            logprobs: self.logprobs.clone(),
            total_entropy: self.total_entropy,
            finish_reason,
            routes: page_routes.map(|all| all.finish(&self.routes, &self.tokens)).unwrap_or_default(),
        }
    }
}

impl Scheduler {
    /// A scheduler with nothing to do, for a model with these sliding `windows`.
    pub fn new(limits: EngineLimits, windows: &[WindowCache]) -> Self {
        let table = CacheTables::new(limits.kv_cache_tokens, windows);
        Self {
            limits,
            table,
            cache_keys: CacheKeys::default(),
            page_routes: None,
            waiting: VecDeque::new(),
            running: Vec::new(),
            last_sequence: 0,
            slot_use: SlotUse::default(),
        }
    }

    /// Has completions carry routes of `shape`. Each pass's must then be given to [`record_routes`](Self::record_routes).
    #[must_use]
    pub fn recording_routes(self, shape: Option<RouteShape>) -> Self {
        Self { page_routes: shape.map(PageRoutes::new), ..self }
    }

    /// Has it keep recurrent states in `slots`, which are no fewer than the decode slots. There must be no windows.
    #[must_use]
    pub fn keeping_states(mut self, slots: Option<usize>) -> Self {
        slots.into_iter().for_each(|slots| self.table.keep_states(slots));
        self
    }

    /// Queues a request, under a `number` of the caller's. The cache must have room for it with its longest completion.
    pub fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) {
        self.resume(number, request, &vec![Completion::unstarted(); request.keys.len()], sampling);
    }

    /// Like [`submit`](Self::submit), for a request whose completions have come this far. The finished are left out.
    pub fn resume(&mut self, number: usize, request: &Request, so_far: &[Completion], sampling: &Arc<Sampling>) {
        let Request { prompt, images, keys } = request;
        assert!(!prompt.is_empty() && prompt.len() + sampling.max_new_tokens <= self.limits.kv_cache_tokens);
        assert_eq!(so_far.len(), keys.len());
        let prompt_keys = self.cache_keys.of_prompt(prompt, images);
        let images = Arc::new(images.clone());
        let unfinished = Vec::from_iter(keys.iter().copied().enumerate().filter(|&(at, _)| !so_far[at].is_finished()));
        let agreeing = unfinished.chunk_by(|&(one, _), &(other, _)| so_far[one] == so_far[other]);
        for members in agreeing.flat_map(|members| members.chunks(self.limits.decode_slots)) {
            let Completion { ids, logprobs, total_entropy, routes, .. } = &so_far[members[0].0];
            assert!(ids.len() < sampling.max_new_tokens);
            self.waiting.push_back(Branch {
                sequence: 0,
                request: number,
                sampling: sampling.clone(),
                members: members.into(),
                tokens: [&prompt[..], ids].concat(),
                images: images.clone(),
                cache_keys: [&prompt_keys[..], ids].concat(),
                pages: self.table.no_pages(),
                scheduled: 0,
                filled: 0,
                logprobs: logprobs.clone(),
                total_entropy: *total_entropy,
                routes: if self.page_routes.is_some() { routes.as_bytes().into() } else { Vec::new() },
            });
        }
    }

    /// Stops every completion where it is, and hands it over unfinished. Not between `plan` and `apply`.
    pub fn suspend(&mut self) -> Vec<Ended> {
        let mut suspended = Vec::new();
        for mut branch in self.running.drain(..).chain(self.waiting.drain(..)) {
            self.table.release(&mut branch.pages);
            let completion = branch.completion(FinishReason::Unfinished, self.page_routes.as_ref());
            for &(member, _) in &branch.members {
                suspended.push(Ended { request: branch.request, member, completion: completion.clone() });
            }
        }
        suspended
    }

    /// How the passes so far have used the decode slots.
    pub fn slot_use(&self) -> SlotUse {
        self.slot_use
    }

    /// Drops what is left of a request. Not between `plan` and `apply`.
    pub fn cancel(&mut self, number: usize) {
        self.waiting.retain(|branch| branch.request != number);
        for mut branch in self.running.extract_if(.., |branch| branch.request == number) {
            self.table.release(&mut branch.pages);
        }
    }

    /// Whether every completion has ended.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// The next pass, or None when every completion has ended.
    pub fn plan(&mut self) -> Option<ForwardBatch<'_>> {
        for branch in &mut self.running {
            self.table.slide(&mut branch.pages);
        }
        let mut prompt_budget = self.limits.prompt_tokens_per_pass;
        let mut slots_in_use = self.running.iter().map(|branch| branch.members.len()).sum();
        let mut short_of_pages = false;
        let mut index = 0;
        while index < self.running.len() || (!short_of_pages && prompt_budget > 0 && self.admit(&mut slots_in_use)) {
            let (wanted, ends_in_snapshot) = self.tokens_to_compute(index, &mut prompt_budget);
            while self.table.available() < wanted && index < self.running.len() {
                self.preempt_newest();
                short_of_pages = true;
            }
            if let Some(branch) = self.running.get_mut(index) {
                branch.scheduled = wanted;
                let cache_keys = &branch.cache_keys[branch.pages.all.len()..][..wanted];
                branch.filled = self.table.extend(&mut branch.pages, cache_keys, ends_in_snapshot);
            }
            index += 1;
        }
        if !self.running.is_empty() {
            let busy_slots: usize = self.running.iter().map(|branch| branch.members.len()).sum();
            self.slot_use.idle += self.limits.decode_slots - busy_slots;
            self.slot_use.all += self.limits.decode_slots;
        }
        let state_copies = self.table.take_state_copies();
        let chunks = self.running.iter().filter(|branch| branch.scheduled > 0).map(|branch| {
            let sampling = if branch.samples_now() { &branch.members[..] } else { &[] };
            let uniforms = sampling.iter().map(|(_, key)| key.with(branch.logprobs.len() as u64).uniform()).collect();
            let end = branch.pages.all.len();
            Chunk {
                sequence: branch.sequence,
                tokens: &branch.tokens[end - branch.scheduled..end],
                images: &branch.images,
                pages: &branch.pages.all,
                window_pages: branch.pages.windows.iter().map(|window| &window.pages[..]).collect(),
                filled_tokens: branch.filled,
                state_slot: branch.pages.state,
                uniforms,
                sampling: &branch.sampling,
            }
        });
        (!self.running.is_empty()).then(|| ForwardBatch { chunks: chunks.collect(), state_copies })
    }

    /// Takes a route for each token of the last pass, in order. Call it before [`apply`](Self::apply).
    pub fn record_routes(&mut self, routes: &[u8]) {
        let Some(page_routes) = &mut self.page_routes else { return };
        let filled_pages = self.running.iter().flat_map(|branch| {
            let pages = &branch.pages.all;
            &pages[pages.len() - branch.scheduled..]
        });
        // One branch may have reused pages that another has only now filled, so all are stored before any is read.
        page_routes.store(filled_pages.copied(), routes);
        let mut later_routes = routes;
        for branch in &mut self.running {
            let own = page_routes.split_off(&mut later_routes, branch.scheduled);
            if branch.samples_now() {
                page_routes.extend(&mut branch.routes, &branch.pages.all, own);
            }
        }
    }

    /// Takes one draw for each uniform number of the last pass, in order.
    pub fn apply(&mut self, draws: Vec<Draw>) -> Vec<TokenOutput> {
        let mut draws = draws.into_iter();
        let mut progress = Vec::new();
        for mut branch in std::mem::take(&mut self.running) {
            if !branch.samples_now() {
                self.running.push(branch);
                continue;
            }
            let mut forks: Vec<(Draw, Vec<_>)> = Vec::new();
            for (member, draw) in std::mem::take(&mut branch.members).into_iter().zip(&mut draws) {
                match forks.iter_mut().find(|(other, _)| other.token == draw.token) {
                    Some((_, members)) => members.push(member),
                    None => forks.push((draw, vec![member])),
                }
            }
            let (last_draw, last_members) = forks.pop().expect("a branch has members, and each has a draw");
            for (draw, members) in forks {
                self.table.share(&branch.pages);
                let sequence = self.next_sequence();
                self.extend(Branch { sequence, members, ..branch.clone() }, &draw, &mut progress);
            }
            self.extend(Branch { members: last_members, ..branch }, &last_draw, &mut progress);
        }
        progress
    }

    fn admit(&mut self, slots_in_use: &mut usize) -> bool {
        let Some(next) = self.waiting.front() else { return false };
        let slots_wanted = *slots_in_use + next.members.len();
        let has_room = slots_wanted <= self.limits.decode_slots
            && self.table.has_room_for(next.tokens.len(), self.limits.prompt_tokens_per_pass, slots_wanted);
        if !has_room && !self.running.is_empty() {
            return false;
        }
        *slots_in_use += next.members.len();
        let sequence = self.next_sequence();
        self.running.extend(self.waiting.pop_front().map(|branch| Branch { sequence, ..branch }));
        true
    }

    fn next_sequence(&mut self) -> u64 {
        self.last_sequence += 1;
        self.last_sequence
    }

    /// Takes what the cache already holds of a branch. It says how many more of its tokens this pass should compute, and
    /// whether the state after them should be kept for others.
    fn tokens_to_compute(&mut self, index: usize, prompt_budget: &mut usize) -> (usize, bool) {
        let Branch { tokens, cache_keys, pages, .. } = &mut self.running[index];
        // The last token is always computed, because its logits are not cached.
        let cacheable = &cache_keys[..tokens.len() - 1];
        let reuse = if pages.all.len() < cacheable.len() { self.table.reuse(pages, cacheable) } else { Reuse::Done };
        if pages.all.len() == cacheable.len() {
            return (1, false);
        }
        let (wanted, wants_snapshot) = match reuse {
            Reuse::Done => (tokens.len() - pages.all.len(), false),
            Reuse::SnapshotAfter(num_tokens) => (num_tokens, true),
            Reuse::Wait => (0, false),
        };
        let taken = wanted.min(*prompt_budget);
        *prompt_budget -= taken;
        (taken, wants_snapshot && taken == wanted)
    }

    /// Frees the pages of the newest branch. It loses nothing else, and later recomputes what was evicted.
    fn preempt_newest(&mut self) {
        let mut branch = self.running.pop().expect("the caller checked");
        self.table.release(&mut branch.pages);
        self.waiting.push_front(branch);
    }

    fn extend(&mut self, mut branch: Branch, draw: &Draw, progress: &mut Vec<TokenOutput>) {
        branch.tokens.push(draw.token);
        branch.cache_keys.push(draw.token);
        branch.logprobs.push(draw.logprob);
        branch.total_entropy += f64::from(draw.entropy);
        let finish_reason = if branch.sampling.stops_at_last(branch.sampled_ids()) {
            Some(FinishReason::Stop)
        } else {
            (branch.logprobs.len() == branch.sampling.max_new_tokens).then_some(FinishReason::Length)
        };
        let ended = finish_reason.map(|reason| branch.completion(reason, self.page_routes.as_ref()));
        let of_member = |&(member, _): &(usize, _)| TokenOutput {
            request: branch.request,
            member,
            draw: draw.clone(),
            ended: ended.clone(),
        };
        progress.extend(branch.members.iter().map(of_member));
        if ended.is_some() { self.table.release(&mut branch.pages) } else { self.running.push(branch) }
    }
}
