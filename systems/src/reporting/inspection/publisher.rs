//! The threads that keep the mirror and write it. A disk that stalls or is full holds up only these.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bevy_ecs::prelude::Resource;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use tidepool_api::inspect::{Event, Snapshot, Status, Writer};
use tidepool_api::world::clock;

use super::mirror::{Mirror, Note};
use super::settings::InspectionPlugin;

const INTERVAL: Duration = Duration::from_millis(250);
/// A reader on another machine takes a long silence for a crash.
const HEARTBEAT: Duration = Duration::from_secs(2);
const CLOSING_PATIENCE: Duration = Duration::from_secs(30);
const MOST_UNWRITTEN_EVENTS: usize = 1 << 20;

#[derive(Resource)]
pub(super) struct Publisher {
    notes: Sender<Vec<Note>>,
    /// Dropped to end the threads.
    open: Option<Sender<()>>,
    /// Disconnects when all has been written.
    written: Receiver<()>,
}

impl Publisher {
    pub fn start(settings: InspectionPlugin, is_simulated: bool) -> Result<Self> {
        let mut mirror = if is_simulated {
            Mirror::new(Status::Simulated, settings.last_step, 0.0)
        } else {
            Mirror::new(Status::Running, settings.last_step, clock())
        };
        mirror.base.message = settings.message.clone();
        mirror.base.ranks = settings.rank.1;
        let (notes, inbox) = crossbeam_channel::unbounded();
        let (open, closed) = crossbeam_channel::bounded(0);
        let (to_writer, outbox) = crossbeam_channel::bounded(1);
        let (writing, written) = crossbeam_channel::bounded(0);
        let write = move || {
            write_all(&settings, &outbox);
            drop::<Sender<()>>(writing);
        };
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        thread("inspect-writer")
            .spawn(write)
            .and_then(|_| thread("inspect").spawn(move || keep(mirror, &inbox, &closed, &to_writer)))
            .context("cannot start a thread")?;
        Ok(Self { notes, open: Some(open), written })
    }

    /// Queues `notes` without waking a thread. The mirror looks for notes now and then.
    pub fn send(&self, notes: Vec<Note>) {
        let _ = self.notes.send(notes);
    }

    /// Waits until the last `notes` have been written.
    pub fn finish(&mut self, notes: Vec<Note>) {
        self.send(notes);
        self.open = None;
        let _ = self.written.recv_timeout(CLOSING_PATIENCE);
    }
}

fn keep(
    mut mirror: Mirror,
    inbox: &Receiver<Vec<Note>>,
    closed: &Receiver<()>,
    to_writer: &Sender<(Vec<Event>, Snapshot)>,
) {
    let mut is_stale = false;
    let mut published = Instant::now();
    loop {
        let is_over = closed.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Disconnected);
        is_stale |= !inbox.is_empty() || published.elapsed() > HEARTBEAT;
        inbox.try_iter().take(inbox.len()).flatten().for_each(|note| mirror.apply(note));
        mirror.events.truncate(MOST_UNWRITTEN_EVENTS);
        if is_over || (is_stale && !to_writer.is_full()) {
            let _ = to_writer.send((std::mem::take(&mut mirror.events), mirror.snapshot()));
            is_stale = false;
            published = Instant::now();
        }
        if is_over {
            return;
        }
    }
}

fn write_all(settings: &InspectionPlugin, outbox: &Receiver<(Vec<Event>, Snapshot)>) {
    let writer = Writer::new(&settings.folder, settings.rank.0, settings.event_log_bytes);
    let mut has_warned = false;
    for (events, snapshot) in outbox {
        if let Err(error) = writer.write(&events, snapshot)
            && !std::mem::replace(&mut has_warned, true)
        {
            tracing::warn!("cannot publish the run's state in {:?}, and the run goes on: {error}", settings.folder);
        }
    }
}
