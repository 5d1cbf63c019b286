//! The vocabulary of a run: its entities, the job protocol, and the order of a tick.
//!
//! Nothing here holds a tensor. Components say what exists and where; devices hold the data.

mod device;
mod failure;
mod job;
mod memory;
mod metrics;
mod step;
mod tick;

pub use device::{Device, Host, InFlight};
pub use failure::{Failure, record_failure};
pub use job::{Access, Cost, Job, Need, Payload, Stage};
pub use memory::{Footprint, Residency, ResourceKind, WeightVersion};
pub use metrics::Metrics;
pub use step::{Finished, PartOf, Parts, Step, Trained};
pub use tick::{AdvanceSystems, TickSystems, Waker, WorldPlugin, run};
