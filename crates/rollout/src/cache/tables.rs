//! All the tables of one cache, kept in step.

use tidepool_kernels::first_visible;

use super::page_table::PageTable;
use super::state_table::{StateCopy, StateTable};
use super::window_table::WindowTable;

/// A shorter common prefix is not worth a snapshot, which takes a slot and one more pass.
const FEWEST_SNAPSHOT_TOKENS: usize = 8;

/// The part of a KV cache that belongs to the layers with one sliding window.
#[derive(Debug, Clone, Copy)]
pub struct WindowCache {
    /// How many tokens a token sees, itself included.
    pub window: usize,
    /// How many tokens it holds. That is at least a window and a pass's prompt tokens, or else all that the cache does.
    pub pages: usize,
}

#[derive(Debug)]
pub(crate) struct CacheTables {
    tokens: PageTable,
    windows: Vec<WindowTable>,
    /// None unless the model has recurrent layers. It then has no windows.
    states: Option<StateTable>,
}

/// What a sequence can do after it has taken what the cache holds of it.
pub(crate) enum Reuse {
    /// It computes the rest.
    Done,
    /// It computes this many more tokens and leaves a snapshot of its state, since another sequence parts from it there.
    SnapshotAfter(usize),
    /// It waits for a state that this pass computes.
    Wait,
}

/// Where the first tokens of one sequence are.
#[derive(Debug, Clone)]
pub(crate) struct SequencePages {
    /// The page of each token in layers that see all tokens. It also stands for the token in every other table.
    pub all: Vec<u32>,
    /// One for each window.
    pub windows: Vec<WindowPages>,
    /// The slot of the recurrent state after all those tokens.
    pub state: Option<u32>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct WindowPages {
    /// An entry for each token. Those before `first_held` mean nothing.
    pub pages: Vec<u32>,
    first_held: usize,
}

impl WindowPages {
    fn held(&self) -> &[u32] {
        &self.pages[self.first_held..]
    }
}

impl CacheTables {
    pub fn new(tokens: usize, windows: &[WindowCache]) -> Self {
        let windows = windows.iter().map(|cache| WindowTable::new(cache.window, cache.pages));
        Self { tokens: PageTable::new(tokens), windows: windows.collect(), states: None }
    }

    /// Adds a table of so many slots for recurrent states.
    pub fn keep_states(&mut self, num_slots: usize) {
        self.states = Some(StateTable::new(num_slots));
    }

    /// The pages of a sequence that has none yet.
    pub fn no_pages(&self) -> SequencePages {
        SequencePages { all: Vec::new(), windows: vec![WindowPages::default(); self.windows.len()], state: None }
    }

    /// How many more tokens can be allocated.
    pub fn available(&self) -> usize {
        self.windows.iter().map(WindowTable::available).fold(self.tokens.available(), usize::min)
    }

    /// Whether a sequence of `length` can be taken in, `chunk` tokens at a time, and leave `spare` pages.
    pub fn has_room_for(&self, length: usize, chunk: usize, spare: usize) -> bool {
        let in_window = |table: &WindowTable| table.available() >= length.min(table.window + chunk) + spare;
        self.tokens.available() >= length + spare && self.windows.iter().all(in_window)
    }

    /// Extends `sequence` with as many more of its `tokens` as the cache already holds.
    pub fn reuse(&mut self, sequence: &mut SequencePages, tokens: &[u32]) -> Reuse {
        if let Some(states) = &mut self.states {
            return reuse_with_state(&mut self.tokens, states, sequence, tokens);
        }
        let held = sequence.all.len();
        self.append_cached_pages(sequence, tokens);
        self.tokens.share(&sequence.all[held..]);

        for (table, own) in self.windows.iter_mut().zip(&mut sequence.windows) {
            let first_new = first_visible(sequence.all.len(), Some(table.window)).max(held);
            if first_new > held {
                table.release(own.held());
                own.pages.resize(first_new, 0);
                own.first_held = first_new;
            }
            let found = sequence.all[first_new..].iter().map(|&token| table.find(token).expect("the window is whole"));
            own.pages.extend(found);
            table.share(&own.pages[first_new..]);
        }
        self.slide(sequence);
        Reuse::Done
    }

    /// Appends to `sequence.all` the pages that hold its next `tokens`, without counting it as their user.
    ///
    /// It stops only where every window that ends there is whole, since the next token must see all of it.
    fn append_cached_pages(&self, sequence: &mut SequencePages, tokens: &[u32]) {
        let mut usable = sequence.all.len();
        // For each window, where the run of tokens that it has without a gap starts.
        let mut run_starts = Vec::from_iter(sequence.windows.iter().map(|own| own.first_held));
        while let Some(&token) = tokens.get(sequence.all.len())
            && let Some(page) = self.tokens.find(sequence.all.last().copied(), token)
        {
            sequence.all.push(page);
            let length = sequence.all.len();
            let mut is_whole = true;
            for (table, run_start) in self.windows.iter().zip(&mut run_starts) {
                if table.find(page).is_none() {
                    *run_start = length;
                }
                is_whole &= *run_start <= first_visible(length, Some(table.window));
            }
            if is_whole {
                usable = length;
            }
        }
        sequence.all.truncate(usable);
    }

    /// Releases the pages that the next token of `sequence` will not see.
    pub fn slide(&mut self, sequence: &mut SequencePages) {
        for (table, own) in self.windows.iter_mut().zip(&mut sequence.windows) {
            let first_needed = first_visible(own.pages.len(), Some(table.window));
            table.release(&own.pages[own.first_held..first_needed]);
            own.first_held = first_needed;
        }
    }

    /// Extends `sequence` with pages and a state for `tokens`, which the next pass computes. Pages must be available.
    ///
    /// It returns how many of the first tokens have pages that are filled already. They are computed only for their state.
    pub fn extend(&mut self, sequence: &mut SequencePages, tokens: &[u32], ends_in_snapshot: bool) -> usize {
        let Some(states) = &mut self.states else {
            tokens.iter().for_each(|&token| self.allocate(sequence, token));
            return 0;
        };
        let mut num_filled = 0;
        for &token in tokens {
            if let Some(page) = self.tokens.find(sequence.all.last().copied(), token) {
                self.tokens.share(&[page]);
                sequence.all.push(page);
                num_filled += 1;
            } else {
                states.forget(self.tokens.allocate(&mut sequence.all, token, |_| false));
            }
        }
        if let Some(&last) = sequence.all.last().filter(|_| !tokens.is_empty()) {
            sequence.state = Some(states.advance(sequence.state, last, ends_in_snapshot));
        }
        num_filled
    }

    /// Ends the planning of a pass, and gives the copies of states that must come before it.
    pub fn take_state_copies(&mut self) -> Vec<StateCopy> {
        self.states.as_mut().map(StateTable::take_copies).unwrap_or_default()
    }

    fn allocate(&mut self, sequence: &mut SequencePages, token: u32) {
        let is_incomplete = |page| self.windows.iter().any(|table| table.find(page).is_none());
        let page = self.tokens.allocate(&mut sequence.all, token, is_incomplete);
        for (table, own) in self.windows.iter_mut().zip(&mut sequence.windows) {
            own.pages.push(table.allocate(page));
        }
    }

    /// Counts one more user of all that `sequence` holds.
    pub fn share(&mut self, sequence: &SequencePages) {
        self.tokens.share(&sequence.all);
        if let Some((states, slot)) = self.states.as_mut().zip(sequence.state) {
            states.share(slot);
        }
        for (table, own) in self.windows.iter_mut().zip(&sequence.windows) {
            table.share(own.held());
        }
    }

    /// Empties `sequence`, and counts one user fewer of all that it held.
    pub fn release(&mut self, sequence: &mut SequencePages) {
        self.tokens.release(&mut sequence.all);
        if let Some((states, slot)) = self.states.as_mut().zip(sequence.state.take()) {
            states.release(slot);
        }
        for (table, own) in self.windows.iter_mut().zip(&mut sequence.windows) {
            table.release(std::mem::take(own).held());
        }
    }
}

/// Extends `sequence` up to the last of its `tokens` that a cached state ends with.
fn reuse_with_state(
    pages: &mut PageTable,
    states: &mut StateTable,
    sequence: &mut SequencePages,
    tokens: &[u32],
) -> Reuse {
    let mut cached = Vec::new();
    for &token in &tokens[sequence.all.len()..] {
        let Some(page) = pages.find(cached.last().or(sequence.all.last()).copied(), token) else { break };
        cached.push(page);
    }
    let mut num_reused = 0;
    if let Some((index, slot)) = cached.iter().enumerate().rev().find_map(|(at, &page)| Some((at, states.find(page)?)))
    {
        if states.is_unfinished(slot) {
            return Reuse::Wait;
        }
        num_reused = index + 1;
        pages.share(&cached[..num_reused]);
        sequence.all.extend(&cached[..num_reused]);
        states.share(slot);
        sequence.state.replace(slot).into_iter().for_each(|earlier| states.release(earlier));
    }
    match cached.len() - num_reused {
        ..FEWEST_SNAPSHOT_TOKENS => Reuse::Done,
        num_tokens => Reuse::SnapshotAfter(num_tokens),
    }
}
