//! Which slot holds the recurrent state after which token.
//!
//! A state cannot be cut back, so a sequence can start only where some slot's state ends. A token is known by its page
//! in the [page table](super::page_table). A slot that no sequence uses keeps its state until its room is wanted.

use std::collections::{BTreeMap, HashMap, HashSet};

/// Fills the slot `to` with the state in the slot `from`, or with that of an empty sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StateCopy {
    /// The slot that is read, if any is.
    pub from: Option<u32>,
    /// The slot that is overwritten.
    pub to: u32,
}

#[derive(Debug)]
pub(super) struct StateTable {
    slots: Vec<Slot>,
    by_token: HashMap<u32, u32>,
    /// The slots that hold nothing which can be found.
    empty: Vec<u32>,
    /// The other unused slots, by when they were released.
    idle: BTreeMap<u64, u32>,
    clock: u64,
    /// The slots that the pass which is being planned will write.
    unfinished: HashSet<u32>,
    /// What must be copied before that pass, in order.
    copies: Vec<StateCopy>,
}

#[derive(Debug, Clone, Default)]
struct Slot {
    /// The token that its state ends with.
    token: Option<u32>,
    users: usize,
    released_at: u64,
    /// Whether sequences part after its token, so that one which goes on should take a copy.
    is_snapshot: bool,
}

impl StateTable {
    /// There must be a slot for each sequence that runs at once.
    pub fn new(num_slots: usize) -> Self {
        Self {
            slots: vec![Slot::default(); num_slots],
            by_token: HashMap::new(),
            empty: (0..num_slots as u32).rev().collect(),
            idle: BTreeMap::new(),
            clock: 0,
            unfinished: HashSet::new(),
            copies: Vec::new(),
        }
    }

    /// The slot whose state ends with `token`.
    pub fn find(&self, token: u32) -> Option<u32> {
        self.by_token.get(&token).copied()
    }

    pub fn is_unfinished(&self, slot: u32) -> bool {
        self.unfinished.contains(&slot)
    }

    /// Forgets any state that ends with `token`, whose number the page table has given to another.
    pub fn forget(&mut self, token: u32) {
        self.by_token.remove(&token);
    }

    /// The slot in which the next pass takes the state in `held` up to `token`. It replaces `held`.
    pub fn advance(&mut self, held: Option<u32>, token: u32, is_snapshot: bool) -> u32 {
        let slot = match held {
            Some(slot) if self.may_overwrite(slot) => slot,
            _ => {
                let slot = self.empty.pop().or_else(|| Some(self.idle.pop_first()?.1));
                let slot = slot.expect("there is a slot for each sequence");
                self.copies.push(StateCopy { from: held, to: slot });
                held.into_iter().for_each(|held| self.release(held));
                slot
            }
        };
        if let Some(earlier) = self.findable_token(slot) {
            self.forget(earlier);
        }
        self.slots[slot as usize] = Slot { token: Some(token), users: 1, released_at: 0, is_snapshot };
        self.by_token.entry(token).or_insert(slot);
        self.unfinished.insert(slot);
        slot
    }

    /// Ends the planning of a pass, and gives the copies that must come before it.
    pub fn take_copies(&mut self) -> Vec<StateCopy> {
        self.unfinished.clear();
        std::mem::take(&mut self.copies)
    }

    /// Counts one more user of `slot`.
    pub fn share(&mut self, slot: u32) {
        let entry = &mut self.slots[slot as usize];
        if entry.users == 0 {
            self.idle.remove(&entry.released_at);
        }
        entry.users += 1;
    }

    /// Counts one user fewer of `slot`.
    pub fn release(&mut self, slot: u32) {
        let is_findable = self.findable_token(slot).is_some();
        let entry = &mut self.slots[slot as usize];
        entry.users -= 1;
        if entry.users > 0 {
            return;
        }
        if is_findable {
            self.clock += 1;
            entry.released_at = self.clock;
            self.idle.insert(self.clock, slot);
        } else {
            self.empty.push(slot);
        }
    }

    /// Whether the one user of `slot` may go on in it. A snapshot is given up only if there is no other room.
    fn may_overwrite(&self, slot: u32) -> bool {
        let Slot { users, is_snapshot, .. } = self.slots[slot as usize];
        users == 1 && (!is_snapshot || (self.empty.is_empty() && self.idle.is_empty()))
    }

    fn findable_token(&self, slot: u32) -> Option<u32> {
        self.slots[slot as usize].token.filter(|&token| self.find(token) == Some(slot))
    }
}
