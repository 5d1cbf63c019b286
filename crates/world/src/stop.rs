//! Ending a run early, in a state that it can go on from.

use std::fmt;
use std::sync::{Arc, OnceLock};

use bevy_ecs::prelude::*;

use crate::Waker;

/// Asks the run to abandon the step in progress, save the last whole one and end. Any thread may hold one.
#[derive(Resource, Debug, Clone)]
pub struct Stop {
    request: Arc<OnceLock<Request>>,
    waker: Waker,
}

#[derive(Debug)]
struct Request {
    reason: String,
    /// Turns the reason into a failure's error. `None` is a plain stop.
    failure: Option<fn(String) -> anyhow::Error>,
}

impl Stop {
    pub(crate) fn new(waker: Waker) -> Self {
        Self { request: Arc::default(), waker }
    }

    /// Ends the run with a [`Stopped`] that gives `reason`. Only the first request counts.
    pub fn request(&self, reason: impl Into<String>) {
        self.set(Request { reason: reason.into(), failure: None });
    }

    /// Like [`request`](Self::request), but the run ends as a failure.
    pub fn fail(&self, reason: impl Into<String>) {
        self.fail_with(reason, anyhow::Error::msg);
    }

    /// Like [`fail`](Self::fail), where `to_error` gives the failure its type.
    pub fn fail_with(&self, reason: impl Into<String>, to_error: fn(String) -> anyhow::Error) {
        self.set(Request { reason: reason.into(), failure: Some(to_error) });
    }

    /// The error that the run is to end with, once a request has been made.
    pub fn requested(&self) -> Option<anyhow::Error> {
        let Request { reason, failure } = self.request.get()?;
        Some(failure.map_or_else(|| Stopped(reason.clone()).into(), |to_error| to_error(reason.clone())))
    }

    /// Whether the run is to end as a failure.
    pub fn is_failure(&self) -> bool {
        self.request.get().is_some_and(|request| request.failure.is_some())
    }

    fn set(&self, request: Request) {
        let _ = self.request.set(request);
        self.waker.wake();
    }
}

/// The error of a run that stopped on request, and that resumes when it is run again in the same folder.
#[derive(Debug, Clone)]
pub struct Stopped(String);

impl fmt::Display for Stopped {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Stopped {}

/// The error of a run that the user's own code has ended. That code may change before the run is resumed.
#[derive(Debug, Clone)]
pub struct CodeFailure(String);

impl CodeFailure {
    /// The error that gives `reason`.
    pub fn error(reason: String) -> anyhow::Error {
        Self(reason).into()
    }
}

impl fmt::Display for CodeFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for CodeFailure {}

/// Exists once the step in progress has been abandoned. Nothing advances any more.
#[derive(Resource, Debug)]
pub struct Halted;

/// On a job, keeps a [`Stop`] from interrupting it. On any entity, makes a halted run wait until that is despawned.
#[derive(Component, Debug)]
pub struct Uninterruptible;

/// Exists from when a stage that changes a [`Saved`](crate::Saved) resource is dispatched, until its step is whole.
#[derive(Resource, Debug)]
pub struct MidUpdate;
