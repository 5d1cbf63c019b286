//! Runs users' Python code: in worker processes, or in the program that has started this one with `import tidepool`.
//!
//! A worker reads one JSON request on each line of a socket and answers it under its number. Its own code,
//! `tidepool_worker`, is embedded and sent to it first, so nothing has to be installed.

mod caller;
mod code;
mod error;
mod handler;
mod output;
mod pool;
mod process;
mod stream;
mod worker;

pub use caller::{SUPERVISOR_VARIABLE, has_caller};
pub use code::{CodeLocation, PythonCode, timeout, worker_count};
pub use error::WorkerError;
pub use handler::Handler;
pub use pool::{Lease, Pool};
pub use stream::Stream;
pub use worker::Worker;
