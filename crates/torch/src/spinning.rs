//! Keeps libtorch's threads from spinning while other work wants the cores.
//!
//! An OpenMP thread that waits for another spins for milliseconds before it sleeps. On idle cores that is fastest. On
//! busy ones it spends the process's share of time waiting for a thread that is not even running.
//!
//! libgomp reads its spin count only when it is loaded. But, as its manual says under `GOMP_SPINCOUNT`, it spins just
//! 100 times while the process has more OpenMP threads than cores. So a pool of sleeping threads switches spinning off,
//! and ending that pool switches it on again.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::RwLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::Builder;
use std::time::Duration;

use crate::shim;

const INTERVAL: Duration = Duration::from_millis(50);
/// Cores are busy if the thread spent more than this share of the time that it could run waiting for one.
const BUSY_WAIT_SHARE: f64 = 0.2;
/// Spinning resumes after this many intervals in which the thread ran and cores were not busy.
const CALM_INTERVALS: u32 = 4;

/// Watches the thread that started it, until it is dropped.
pub struct SpinLimiter {
    _alive: Sender<()>,
}

impl SpinLimiter {
    /// For a thread whose operations use `threads`. None if nothing could spin, or if the kernel keeps no statistics.
    pub fn for_this_thread(threads: i32) -> Option<Self> {
        let statistics = File::open("/proc/thread-self/schedstat").ok().filter(|_| threads > 1)?;
        let (alive, ended) = mpsc::channel();
        Builder::new().name("spin-limiter".into()).spawn(move || watch(&statistics, threads, &ended)).ok()?;
        Some(Self { _alive: alive })
    }
}

/// What the scheduler has counted for one thread, in nanoseconds.
#[derive(Clone, Copy, Default)]
struct Scheduled {
    running: u64,
    waiting_for_core: u64,
}

impl Scheduled {
    fn read(statistics: &File) -> Option<Self> {
        let mut buffer = [0; 128];
        let length = statistics.read_at(&mut buffer, 0).ok()?;
        let mut numbers = str::from_utf8(&buffer[..length]).ok()?.split(' ').map(str::parse);
        Some(Self { running: numbers.next()?.ok()?, waiting_for_core: numbers.next()?.ok()? })
    }

    /// Whether cores have been busy since `earlier`. None if the thread has mostly slept, and so cannot tell.
    fn were_cores_busy(self, earlier: Self) -> Option<bool> {
        let waiting = self.waiting_for_core.saturating_sub(earlier.waiting_for_core) as f64;
        let runnable = waiting + self.running.saturating_sub(earlier.running) as f64;
        (runnable > INTERVAL.as_nanos() as f64 / 10.0).then_some(waiting > BUSY_WAIT_SHARE * runnable)
    }
}

fn watch(statistics: &File, threads: i32, ended: &Receiver<()>) {
    let mut earlier = Scheduled::default();
    let mut sleeping_pool = None;
    let mut calm_intervals = 0;
    while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let Some(now) = Scheduled::read(statistics) else { return };
        match now.were_cores_busy(std::mem::replace(&mut earlier, now)) {
            Some(true) => {
                calm_intervals = 0;
                sleeping_pool.get_or_insert_with(|| start_sleeping_pool(threads));
            }
            Some(false) if calm_intervals < CALM_INTERVALS => calm_intervals += 1,
            Some(false) => sleeping_pool = None,
            None => {}
        }
    }
}

/// The pool ends when the result is dropped.
fn start_sleeping_pool(busy_threads: i32) -> Sender<()> {
    let (alive, ended) = mpsc::channel::<()>();
    // libgomp counts one leading thread for the two pools, and that count has to pass the number of cores.
    let count = (shim::omp_get_num_procs() - busy_threads + 2).max(2);
    // Where threads cannot be started, the others only go on spinning.
    let _ = Builder::new().name("sleeping-pool".into()).spawn(move || {
        // libgomp ends the process if it cannot start a thread, so there has to be room to spare.
        if can_start_threads(2 * count) {
            shim::tidepool_start_pool(count);
            let _ = ended.recv();
        }
    });
    alive
}

/// Whether the limits on this process allow `count` more threads at once.
fn can_start_threads(count: i32) -> bool {
    let gate = RwLock::new(());
    std::thread::scope(|scope| {
        let _closed = gate.write();
        (0..count).all(|_| Builder::new().spawn_scoped(scope, || drop(gate.read())).is_ok())
    })
}
