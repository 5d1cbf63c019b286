//! Worker processes that run users' Python code, on their main thread and under the user's interpreter.
//!
//! A worker reads one JSON request on each line of a socket and answers it under its number. Its own code,
//! `tidepool_worker`, is embedded and sent to it first, so nothing has to be installed.

mod output;
mod pool;
mod worker;

pub use pool::{Lease, Pool};
pub use worker::{Handler, Worker, WorkerError};
