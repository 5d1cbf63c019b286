//! Mapped memory for large tensors. Fresh pages have to be faulted in and zeroed, so idle ones are cut and joined to
//! serve blocks of any size.

use std::collections::{BTreeMap, BTreeSet};

/// A multiple of every page size.
pub(crate) const SIZE_STEP_BYTES: usize = 64 << 10;

/// Idle pages are kept only while that takes the process little above the most that it has needed.
pub(crate) struct Pool {
    /// The size of each idle run of pages, by its address. No two touch.
    idle: BTreeMap<usize, usize>,
    /// The idle runs again, as sizes and addresses, for finding the smallest that is large enough.
    idle_by_size: BTreeSet<(usize, usize)>,
    idle_bytes: usize,
    used_bytes: usize,
    most_used_bytes: usize,
}

impl Pool {
    pub const fn new() -> Self {
        Self { idle: BTreeMap::new(), idle_by_size: BTreeSet::new(), idle_bytes: 0, used_bytes: 0, most_used_bytes: 0 }
    }

    /// A block and its size. Idle pages are given up rather than let the pool grow past `limit_bytes`.
    pub fn take(&mut self, wanted: usize, limit_bytes: usize) -> Option<(*mut u8, usize)> {
        let size = wanted.checked_next_multiple_of(SIZE_STEP_BYTES)?;
        let start = match self.idle_by_size.range((size, 0)..).next() {
            Some(&(_, address)) => self.cut(address, size),
            None => self.map(size, limit_bytes)?,
        };
        self.used_bytes += size;
        self.most_used_bytes = self.most_used_bytes.max(self.used_bytes);
        Some((start, size))
    }

    /// # Safety
    /// The block came from [`take`](Self::take), and is not used again.
    pub unsafe fn put(&mut self, start: *mut u8, size: usize) {
        self.used_bytes -= size;
        let mut first = start.expose_provenance();
        let mut end = start.addr() + size;
        if let Some((&before, _)) =
            self.idle.range(..first).next_back().filter(|&(address, size)| address + size == first)
        {
            self.remove(before);
            first = before;
        }
        if self.idle.contains_key(&end) {
            end += self.remove(end);
        }
        self.insert(first, end - first);
    }

    /// Unmaps idle pages until at most `most_bytes` are left. The shortest runs are the least use, and go first.
    pub fn keep_idle(&mut self, most_bytes: usize) {
        while self.idle_bytes > most_bytes {
            let &(size, address) = self.idle_by_size.first().expect("some bytes are idle");
            let size = size.min((self.idle_bytes - most_bytes).next_multiple_of(SIZE_STEP_BYTES));
            // SAFETY: these are whole pages that nothing refers to.
            unsafe { libc::munmap(self.cut(address, size).cast(), size) };
        }
    }

    /// Takes the first `size` bytes of the idle run at `address`.
    fn cut(&mut self, address: usize, size: usize) -> *mut u8 {
        let rest = self.remove(address) - size;
        if rest > 0 {
            self.insert(address + size, rest);
        }
        std::ptr::with_exposed_provenance_mut(address)
    }

    fn insert(&mut self, address: usize, size: usize) {
        self.idle.insert(address, size);
        self.idle_by_size.insert((size, address));
        self.idle_bytes += size;
    }

    fn remove(&mut self, address: usize) -> usize {
        let size = self.idle.remove(&address).expect("the caller found this run");
        self.idle_by_size.remove(&(size, address));
        self.idle_bytes -= size;
        size
    }

    fn map(&mut self, size: usize, limit_bytes: usize) -> Option<*mut u8> {
        let used_bytes = self.used_bytes.saturating_add(size);
        let allowed_bytes = self.most_used_bytes.max(used_bytes).saturating_add(self.most_used_bytes / 32);
        self.keep_idle(allowed_bytes.min(limit_bytes).saturating_sub(used_bytes));
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping aliases nothing, and the advice changes none of its contents.
        unsafe {
            let start = libc::mmap(std::ptr::null_mut(), size, protection, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return None;
            }
            libc::madvise(start, size, libc::MADV_HUGEPAGE);
            Some(start.cast())
        }
    }
}
