//! Wakes the runner, which sleeps between ticks.

use std::time::Duration;

use bevy_ecs::prelude::Resource;
use crossbeam_channel::{Receiver, Sender};

/// How long news that nothing waits for may wait for its tick.
const MOST_DELAY: Duration = Duration::from_millis(100);

/// Asks for another tick. Any thread may hold one.
#[derive(Resource, Debug, Clone)]
pub struct Waker {
    now: Sender<()>,
    soon: Sender<()>,
}

impl Waker {
    /// Makes sure that a tick starts after this call.
    pub fn wake(&self) {
        // A full channel means that a tick is already due.
        let _ = self.now.try_send(());
    }

    /// Makes sure that a tick starts within a tenth of a second, so that one tick serves many calls.
    pub fn wake_soon(&self) {
        let _ = self.soon.try_send(());
    }
}

/// The runner's end of a [`Waker`].
#[derive(Resource, Clone)]
pub(crate) struct Wakeups {
    now: Receiver<()>,
    soon: Receiver<()>,
}

impl Wakeups {
    /// Whether a tick has been asked for.
    pub fn is_due(&self) -> bool {
        !self.now.is_empty() || !self.soon.is_empty()
    }

    /// Sleeps until a tick is due.
    pub fn wait(&self) -> anyhow::Result<()> {
        crossbeam_channel::select_biased! {
            recv(self.now) -> woken => woken?,
            recv(self.soon) -> _ => {
                let _ = self.now.recv_timeout(MOST_DELAY);
            }
        }
        // The coming tick serves every call so far.
        let _ = self.soon.try_recv();
        Ok(())
    }
}

pub(crate) fn channel() -> (Waker, Wakeups) {
    let (wake_now, now) = crossbeam_channel::bounded(1);
    let (wake_soon, soon) = crossbeam_channel::bounded(1);
    (Waker { now: wake_now, soon: wake_soon }, Wakeups { now, soon })
}
