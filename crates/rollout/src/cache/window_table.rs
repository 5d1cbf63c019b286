//! The pages of layers with a sliding window, which a sequence gives up as its window moves on.
//!
//! A token is known by its page in the [page table](super::page_table). This table says where such layers have its keys
//! and values, if they still do. A page that no window covers keeps its contents until its room is wanted.

use std::collections::{BTreeMap, HashMap};

#[derive(Debug)]
pub(super) struct WindowTable {
    /// How many tokens a token sees, itself included.
    pub window: usize,
    capacity: usize,
    pages: Vec<Page>,
    by_token: HashMap<u32, u32>,
    /// Unused pages, by when they were released.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

#[derive(Debug)]
struct Page {
    token: u32,
    users: usize,
    released_at: u64,
}

impl WindowTable {
    pub fn new(window: usize, capacity: usize) -> Self {
        Self { window, capacity, pages: Vec::new(), by_token: HashMap::new(), idle: BTreeMap::new(), clock: 0 }
    }

    /// How many more pages can be allocated.
    pub fn available(&self) -> usize {
        self.capacity - self.pages.len() + self.idle.len()
    }

    /// The page that holds `token`, if any still does.
    pub fn find(&self, token: u32) -> Option<u32> {
        self.by_token.get(&token).copied()
    }

    /// A page for `token`, which the next pass must fill. One must be available.
    ///
    /// The page table reuses its numbers, so this also forgets any page of an earlier token with the same one.
    pub fn allocate(&mut self, token: u32) -> u32 {
        let fresh = Page { token, users: 1, released_at: 0 };
        let page = if self.pages.len() < self.capacity {
            self.pages.push(fresh);
            self.pages.len() as u32 - 1
        } else {
            let (_, page) = self.idle.pop_first().expect("the scheduler made room");
            let evicted = std::mem::replace(&mut self.pages[page as usize], fresh);
            if self.find(evicted.token) == Some(page) {
                self.by_token.remove(&evicted.token);
            }
            page
        };
        self.by_token.insert(token, page);
        page
    }

    /// Counts one more user of each of `pages`.
    pub fn share(&mut self, pages: &[u32]) {
        for &page in pages {
            let entry = &mut self.pages[page as usize];
            if entry.users == 0 {
                self.idle.remove(&entry.released_at);
            }
            entry.users += 1;
        }
    }

    /// Counts one user fewer of each of `pages`. The first of them will be the first to be evicted.
    pub fn release(&mut self, pages: &[u32]) {
        for &page in pages {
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
