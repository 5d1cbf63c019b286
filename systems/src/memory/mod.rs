//! Devices, and what they hold: placing stages, sending them, collecting their results, and recovering from a shortage.
//!
//! Only `placement` moves anything. `colocate`, `prepare`, `finish` and `offload` tell it what will be needed.

pub(crate) mod collect;
pub(crate) mod colocate;
pub(crate) mod devices;
pub(crate) mod finish;
pub(crate) mod offload;
pub(crate) mod placement;
pub(crate) mod prepare;
pub(crate) mod queue;
mod recover;
