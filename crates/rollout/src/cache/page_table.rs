//! Which page of the KV cache holds which token.
//!
//! A page holds one token, so any common prefix is shared exactly and no page is part empty. Pages form a tree: each is
//! found by its token and the page before it. One that no sequence uses keeps its contents until its room is wanted.

use std::collections::{BTreeMap, HashMap};

/// The page before, and the token.
type Key = (Option<u32>, u32);

#[derive(Debug)]
pub(crate) struct PageTable {
    capacity: usize,
    pages: Vec<Page>,
    by_key: HashMap<Key, u32>,
    /// Unused pages, by when they were released. A page is released after all that follow it, so the first is a leaf.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

#[derive(Debug)]
struct Page {
    key: Key,
    users: usize,
    released_at: u64,
}

impl PageTable {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, pages: Vec::new(), by_key: HashMap::new(), idle: BTreeMap::new(), clock: 0 }
    }

    /// How many more pages can be allocated.
    pub fn available(&self) -> usize {
        self.capacity - self.pages.len() + self.idle.len()
    }

    /// The page that holds `token` after the page `previous`, if there is one.
    pub fn find(&self, previous: Option<u32>, token: u32) -> Option<u32> {
        self.by_key.get(&(previous, token)).copied()
    }

    /// Extends `sequence` with a page that the next pass must fill, and gives it. One must be available.
    ///
    /// If another page holds the same, later sequences go on finding that one, unless it `is_incomplete`.
    pub fn allocate(&mut self, sequence: &mut Vec<u32>, token: u32, is_incomplete: impl Fn(u32) -> bool) -> u32 {
        let key = (sequence.last().copied(), token);
        let fresh = Page { key, users: 1, released_at: 0 };
        let page = if self.pages.len() < self.capacity {
            self.pages.push(fresh);
            self.pages.len() as u32 - 1
        } else {
            let (_, page) = self.idle.pop_first().expect("the scheduler made room");
            let evicted = std::mem::replace(&mut self.pages[page as usize], fresh);
            if self.by_key.get(&evicted.key) == Some(&page) {
                self.by_key.remove(&evicted.key);
            }
            page
        };
        let found = self.by_key.entry(key).or_insert(page);
        if is_incomplete(*found) {
            *found = page;
        }
        sequence.push(page);
        page
    }

    /// Counts one more user of each page.
    pub fn share(&mut self, sequence: &[u32]) {
        for &page in sequence {
            let entry = &mut self.pages[page as usize];
            if entry.users == 0 {
                self.idle.remove(&entry.released_at);
            }
            entry.users += 1;
        }
    }

    /// Empties `sequence`, and counts one user fewer of each of its pages.
    pub fn release(&mut self, sequence: &mut Vec<u32>) {
        while let Some(page) = sequence.pop() {
            let entry = &mut self.pages[page as usize];
            entry.users -= 1;
            if entry.users == 0 {
                self.clock += 1;
                entry.released_at = self.clock;
                self.idle.insert(self.clock, page);
            }
        }
    }
}
