//! The way to the other ranks, and the marks that say what they have agreed on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use bevy_ecs::prelude::{Component, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidepool_api::distributed::Cluster;
use tidepool_api::world::{Metrics, Stop};

/// The way to the other ranks. Only a real run with several has one.
#[derive(Resource, Clone)]
pub struct Peers {
    pub(super) cluster: Arc<Cluster>,
    stop: Stop,
    /// Every rank sets this in the same exchange, and then shares no more rounds.
    has_given_up: Arc<AtomicBool>,
}

/// On a job whose metrics are only this rank's part of the whole. The ranks add those up before the step moves on.
#[derive(Component, Default)]
pub struct PartialJob;

/// On a step: the metrics of its [`PartialJob`]s, until the ranks have added them up.
#[derive(Component, Default)]
pub(crate) struct PartialMetrics(pub Metrics);

/// On a round that every rank has given up.
#[derive(Component)]
pub struct Abandoned;

/// Every rank knows that the run is to stop.
#[derive(Resource, PartialEq)]
pub(crate) enum AgreedStop {
    /// Once the whole step has been logged.
    AfterStep,
    /// Once the jobs that exist have ended.
    Now,
}

/// Rank 0's [clock](tidepool_api::world::clock) when the ranks last exchanged their metrics.
#[derive(Resource)]
pub(crate) struct AgreedClock(pub f64);

impl Peers {
    pub(super) fn new(cluster: Arc<Cluster>, stop: Stop) -> Self {
        Self { cluster, stop, has_given_up: Arc::default() }
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.cluster.everyone.index()
    }

    /// Every rank's `own`, and whether any had been asked to stop. If so, this one now has been too.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &'static str,
        own: T,
    ) -> Result<(Vec<T>, bool)> {
        let request = self.stop.requested().map(|reason| (reason.to_string(), self.stop.is_failure()));
        let (requests, all): (Vec<_>, Vec<_>) =
            self.cluster.everyone.exchange(purpose, &(request, own))?.into_iter().unzip();
        let first = requests.into_iter().enumerate().find_map(|(rank, request)| Some((rank, request?)));
        match &first {
            Some((rank, (reason, true))) => self.stop.fail(format!("on rank {rank}, {reason}")),
            Some((rank, (reason, false))) => self.stop.request(format!("on rank {rank}, {reason}")),
            None => {}
        }
        Ok((all, first.is_some()))
    }

    /// Every rank's part of a round, or None if all abandon it. They do so on a request to stop, if they `may_abandon`.
    pub fn share_round<T: Serialize + DeserializeOwned>(&self, own: T, may_abandon: bool) -> Result<Option<Vec<T>>> {
        if self.has_given_up.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let (all, is_stopping) = self.exchange("share completions", own)?;
        if is_stopping && may_abandon {
            self.give_up();
            return Ok(None);
        }
        Ok(Some(all))
    }

    /// Abandons the step's other rounds too. Every rank must call it after the same exchange.
    pub fn give_up(&self) {
        self.has_given_up.store(true, Ordering::Relaxed);
    }
}
