//! The thread that makes a device's transfers, so that they overlap its stages.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use bevy_ecs::prelude::Entity;
use crossbeam_channel::{Receiver, Sender};
use tch::Device;
use tidepool_world::{Movement, Transfer, clock};

use crate::context::Store;
use crate::stream::Sink;
use crate::thread::Reporter;
use crate::tiers::{Cargo, Tiers};
use crate::{Contents, Report, SpillFolder};

/// The worker's end of the lane.
pub(crate) struct Lane {
    /// Where the resources that the last stage streams go.
    pub sinks: HashMap<Entity, Sink>,
    transfers: Option<Sender<(Transfer, Cargo)>>,
    /// One message for each transfer that ends, with what it loaded.
    arrivals: Receiver<Option<(Entity, Contents)>>,
    begun: u64,
    ended: u64,
    handle: Option<JoinHandle<()>>,
}

impl Lane {
    pub fn start(device: Device, folder: SpillFolder, reporter: Reporter, stopping: Arc<AtomicBool>) -> Result<Self> {
        let (transfers, queue) = crossbeam_channel::unbounded::<(Transfer, _)>();
        let (arrived, arrivals) = crossbeam_channel::unbounded();
        let serve = move || {
            let mut tiers = Tiers::new(device, folder);
            for (transfer, cargo) in queue.into_iter().take_while(|_| !stopping.load(Ordering::Relaxed)) {
                let start = clock();
                match tidepool_torch::catch(|| tiers.carry_out(transfer, cargo)) {
                    Ok(loaded) => {
                        reporter.send(Report::Moved(Ok((transfer, start..clock()))));
                        let _ = arrived.send(loaded.map(|contents| (transfer.resource, contents)));
                    }
                    Err(error) => return reporter.send(Report::Moved(Err(error))),
                }
            }
        };
        let handle = std::thread::Builder::new()
            .name("transfers".into())
            .spawn(serve)
            .context("cannot start a transfer thread")?;
        Ok(Self {
            sinks: HashMap::new(),
            transfers: Some(transfers),
            arrivals,
            begun: 0,
            ended: 0,
            handle: Some(handle),
        })
    }

    /// Queues `transfer`, taking from `store` whatever leaves it.
    pub fn begin(&mut self, transfer: Transfer, store: &mut Store) -> Result<()> {
        let mut cargo = Cargo::default();
        if matches!(transfer.movement, Movement::Store(_) | Movement::Drop) {
            if !store.contains_key(&transfer.resource) {
                // It was prefetched, and has not been collected.
                self.wait_for(u64::MAX, store)?;
            }
            cargo.contents = store.remove(&transfer.resource);
        } else if transfer.movement == Movement::Stream {
            // What is absent, or is still being loaded, has a copy below.
            cargo.contents = store.get(&transfer.resource).map(Contents::share);
            cargo.sink = self.sinks.remove(&transfer.resource);
        }
        self.begun += 1;
        self.transfers.as_ref().and_then(|queue| queue.send((transfer, cargo)).ok()).context("transfers have stopped")
    }

    /// Waits until `count` transfers have ended, or all of them, and puts what they loaded in `store`.
    pub fn wait_for(&mut self, count: u64, store: &mut Store) -> Result<()> {
        while self.ended < count.min(self.begun) {
            store.extend(self.arrivals.recv().ok().context("transfers have stopped")?);
            self.ended += 1;
        }
        Ok(())
    }

    /// Whether every transfer that has begun has ended, and been reported.
    pub fn is_idle(&self) -> bool {
        self.ended + self.arrivals.len() as u64 == self.begun
    }

    /// Every transfer must have ended.
    pub fn restart_count(&mut self) {
        (self.begun, self.ended) = (0, 0);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.transfers = None;
        if let Some(handle) = self.handle.take() {
            let _ = handle.join();
        }
    }
}
