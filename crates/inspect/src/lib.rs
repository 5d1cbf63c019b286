//! What a run publishes of its devices, and the views of it: tables, a terminal screen, a web page, a trace and a
//! comparison of runs.
//!
//! The views read a run's files and nothing else. They take no lock and send nothing, so they cannot slow or change it.

mod comparison;
mod curves;
mod dashboard;
mod event;
mod http;
mod location;
mod moves;
mod process;
mod ranks;
mod rollouts;
mod run;
mod snapshot;
mod tables;
#[cfg(test)]
mod tests;
mod text;
mod top;
mod trace;
mod writer;

pub use comparison::{Comparison, compare};
pub use dashboard::Dashboard;
pub use event::{Event, EventKind, MemoryByKind, Move};
pub use http::{names_loopback, serve_http};
pub use location::Location;
pub use moves::merge_moves;
pub use process::Process;
pub use run::{METRICS, RunFiles};
pub use snapshot::{Device, Episode, FORMAT, Job, Measurement, Model, Resource, Snapshot, Status, Tier};
pub use tables::{Filter, tables};
pub use text::{plain, table};
pub use top::top;
pub use trace::trace;
pub use writer::Writer;
