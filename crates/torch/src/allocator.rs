//! The allocator of CPU tensors. It counts bytes, and reuses large blocks so that a step faults in no fresh pages.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use tch::Device;

use crate::shim;

/// A block starts with its size and the bytes asked for, padded to the alignment that libtorch expects of the data.
const HEADER_BYTES: usize = 64;
/// Blocks from this size up are mapped, so that freeing them shrinks the process.
const MAPPED_BYTES: usize = 128 << 10;
/// A multiple of every page size.
const SIZE_STEP_BYTES: usize = 64 << 10;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);
static CACHE_LIMIT_BYTES: AtomicUsize = AtomicUsize::new(usize::MAX);
static POISONING: AtomicBool = AtomicBool::new(false);
static POOL: Mutex<Pool> = Mutex::new(Pool { idle: BTreeMap::new(), idle_bytes: 0, used_bytes: 0, most_used_bytes: 0 });

/// Makes libtorch allocate CPU tensors here. Call it before other threads use libtorch.
pub fn install_cpu_allocator() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the two functions match, and tensors made earlier keep their own deleter. `mallopt` takes no pointer.
    INSTALLED.call_once(|| unsafe {
        shim::tidepool_set_cpu_allocator(acquire, release);
        // Left to adapt, this threshold rises, and oneDNN's short-lived code buffers then fragment the heap.
        #[cfg(target_env = "gnu")]
        libc::mallopt(libc::M_MMAP_THRESHOLD, 64 << 10);
    });
}

/// Keeps idle blocks only while they and those in use come to at most `bytes`.
pub fn limit_cpu_cache(bytes: u64) {
    CACHE_LIMIT_BYTES.store(bytes.try_into().unwrap_or(usize::MAX), Relaxed);
}

/// For tests: fills every CPU tensor with NaN when it is made and when it is freed, so that a stale read shows.
pub fn poison_cpu_memory() {
    POISONING.store(true, Relaxed);
}

/// Gives the memory that `device`'s allocator holds for reuse back to the system.
pub fn release_cached_memory(device: Device) {
    if device.is_cuda() {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { shim::tidepool_empty_accelerator_cache() }.into_result();
    } else {
        pool().keep_idle(0);
    }
}

/// The bytes that tensors hold on `device` now.
pub fn allocated_bytes(device: Device) -> anyhow::Result<u64> {
    let Device::Cuda(index) = device else { return Ok(LIVE_BYTES.load(Relaxed) as u64) };
    let mut bytes = 0;
    // SAFETY: `bytes` outlives the call.
    unsafe { shim::tidepool_accelerator_bytes(index.try_into()?, &mut bytes) }.into_result()?;
    Ok(bytes as u64)
}

/// The most bytes that tensors have held on `device` since the last call.
pub fn take_peak_bytes(device: Device) -> anyhow::Result<u64> {
    let Device::Cuda(index) = device else {
        return Ok(PEAK_BYTES.swap(LIVE_BYTES.load(Relaxed), Relaxed) as u64);
    };
    let mut bytes = 0;
    // SAFETY: `bytes` outlives the call.
    unsafe { shim::tidepool_take_accelerator_peak(index.try_into()?, &mut bytes) }.into_result()?;
    Ok(bytes as u64)
}

extern "C" fn acquire(bytes: usize) -> *mut u8 {
    let wanted = bytes.saturating_add(HEADER_BYTES);
    let block = if wanted >= MAPPED_BYTES {
        pool().take(wanted)
    } else {
        // SAFETY: the layout's size is not zero.
        Some((unsafe { std::alloc::alloc(small_layout(wanted)) }, wanted)).filter(|(start, _)| !start.is_null())
    };
    let Some((start, size)) = block else { return std::ptr::null_mut() };
    PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    // SAFETY: the block is aligned, and has room for the header and the data.
    unsafe {
        start.cast::<[usize; 2]>().write([size, bytes]);
        if POISONING.load(Relaxed) {
            start.add(HEADER_BYTES).write_bytes(0xff, bytes);
        }
        start.add(HEADER_BYTES)
    }
}

/// # Safety
/// `data` is null, or came from [`acquire`] and is not used again.
unsafe extern "C" fn release(data: *mut u8) {
    if data.is_null() {
        return;
    }
    // SAFETY: `acquire` put the header before `data`, and chose the block's source by the size that it holds.
    unsafe {
        let start = data.sub(HEADER_BYTES);
        let [size, bytes] = start.cast::<[usize; 2]>().read();
        LIVE_BYTES.fetch_sub(bytes, Relaxed);
        if POISONING.load(Relaxed) {
            data.write_bytes(0xff, bytes);
        }
        if size >= MAPPED_BYTES { pool().put(start, size) } else { std::alloc::dealloc(start, small_layout(size)) }
    }
}

fn small_layout(size: usize) -> Layout {
    Layout::from_size_align(size, HEADER_BYTES).expect("a small size fits a layout")
}

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Mapped blocks. Idle ones are kept only while that takes the process little above the most that it has needed.
struct Pool {
    /// Addresses, by size.
    idle: BTreeMap<usize, Vec<usize>>,
    idle_bytes: usize,
    used_bytes: usize,
    most_used_bytes: usize,
}

impl Pool {
    fn take(&mut self, wanted: usize) -> Option<(*mut u8, usize)> {
        let size = wanted.checked_next_multiple_of(SIZE_STEP_BYTES)?;
        let reusable = self.idle.range(size..=size.saturating_add(size / 4)).next().map(|(&size, _)| size);
        let start = match reusable {
            Some(larger) => {
                let start = self.pop(larger);
                if larger > size {
                    // SAFETY: the tail is whole pages of a block that nothing refers to.
                    unsafe { libc::munmap(start.add(size).cast(), larger - size) };
                }
                start
            }
            None => self.map(size)?,
        };
        self.used_bytes += size;
        self.most_used_bytes = self.most_used_bytes.max(self.used_bytes);
        Some((start, size))
    }

    fn put(&mut self, start: *mut u8, size: usize) {
        self.used_bytes -= size;
        self.idle_bytes += size;
        self.idle.entry(size).or_default().push(start.expose_provenance());
    }

    fn pop(&mut self, size: usize) -> *mut u8 {
        let addresses = self.idle.get_mut(&size).expect("the caller found this size");
        let address = addresses.pop().expect("empty lists are removed");
        if addresses.is_empty() {
            self.idle.remove(&size);
        }
        self.idle_bytes -= size;
        std::ptr::with_exposed_provenance_mut(address)
    }

    fn keep_idle(&mut self, most_bytes: usize) {
        while self.idle_bytes > most_bytes {
            // The smallest block that is enough, or else the largest.
            let enough = self.idle.range(self.idle_bytes - most_bytes..).next().or(self.idle.last_key_value());
            let (&size, _) = enough.expect("some bytes are idle");
            // SAFETY: an idle block is a whole mapping that nothing refers to.
            unsafe { libc::munmap(self.pop(size).cast(), size) };
        }
    }

    fn map(&mut self, size: usize) -> Option<*mut u8> {
        let used_bytes = self.used_bytes.saturating_add(size);
        let allowed_bytes = self.most_used_bytes.max(used_bytes).saturating_add(self.most_used_bytes / 32);
        self.keep_idle(allowed_bytes.min(CACHE_LIMIT_BYTES.load(Relaxed)).saturating_sub(used_bytes));
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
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
