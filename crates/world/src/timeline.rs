//! What devices have done, and when, for those who observe a run.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::Instant;

use bevy_ecs::prelude::*;

use crate::Transfer;

/// A time and a later one, in seconds of [`clock`], or of a simulation.
pub type Span = Range<f64>;

/// Seconds since the process first asked.
pub fn clock() -> f64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_secs_f64()
}

/// Exists in the world of a plan, where no kernel runs and so none has an output.
#[derive(Resource, Debug)]
pub struct Simulated;

/// A stage has ended, and the world shows its effects.
#[derive(Event, Debug, Clone)]
pub struct StageEnded {
    /// The device that ran the stage.
    pub device: Entity,
    /// Its job's phase.
    pub phase: &'static str,
    /// Whether the stage was its job's first.
    pub is_first: bool,
    /// Whether the stage was its job's last.
    pub is_last: bool,
    /// When it started and ended.
    pub span: Span,
    /// What the allocator then had out, if no transfer was under way.
    pub allocated_bytes: Option<u64>,
    /// What a GPU's allocator then had reserved.
    pub reserved_bytes: Option<u64>,
}

/// A transfer has ended, and the world is about to show its effect.
#[derive(Event, Debug, Clone)]
pub struct TransferEnded {
    /// The device that made the transfer.
    pub device: Entity,
    /// What moved, how and why.
    pub transfer: Transfer,
    /// When it started and ended.
    pub span: Span,
}

/// The run has ended, and no tick follows.
#[derive(Event, Debug, Clone)]
#[non_exhaustive]
pub struct RunEnded {
    /// The error, if there was one.
    pub message: Option<String>,
    /// Whether the error was a [`Stopped`](crate::Stopped).
    pub is_stopped: bool,
    /// Whether the error was a [`CodeFailure`](crate::CodeFailure).
    pub is_code_failure: bool,
}
