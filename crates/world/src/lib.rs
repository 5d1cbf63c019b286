//! The vocabulary of a run: its entities, the job protocol, and the order of a tick.
//!
//! Nothing here holds a tensor. Components say what exists and where; devices hold the data.

mod deferred;
mod device;
mod failure;
mod job;
mod memory;
mod metrics;
mod saved;
mod stage;
mod step;
mod stop;
mod tick;
mod timeline;
mod transfer;
mod waker;

pub use deferred::Deferred;
pub use device::{Budget, Device, Host, InFlight, ReservedLimit};
pub use failure::{Failure, OWN_RANK_LOG, record_failure};
pub use job::{Cadence, Job, JobProgress, Redo};
pub use memory::{Claim, CleanCopy, Footprint, Pinning, Residency, ResourceKind, WeightVersion};
pub use metrics::Metrics;
pub use saved::{Portion, Saved};
pub use stage::{Access, Cost, Payload, ResourceUse, Retry, SimulatedOutput, Stage};
pub use step::{Evaluated, Finished, PartOf, Parts, Step, Trained, Whole};
pub use stop::{CodeFailure, Halted, MidUpdate, Stop, Stopped, Uninterruptible};
pub use tick::{AdvanceSystems, TickSystems, WorldPlugin, run};
pub use timeline::{RunEnded, Simulated, Span, StageEnded, TransferEnded, clock};
pub use transfer::{Cause, Movement, Placement, Tier, Transfer};
pub use waker::Waker;
