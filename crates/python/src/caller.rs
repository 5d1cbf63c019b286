//! The Python program that has started this process with `import tidepool`, and that runs its own functions for it.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use crate::WorkerError;

/// The variable that holds the name of the caller's socket, in Linux's abstract namespace.
pub(crate) const CALLER_VARIABLE: &str = "TIDEPOOL_CALLER";
/// The variable that holds the id of the process which this one must not outlive.
pub const SUPERVISOR_VARIABLE: &str = "TIDEPOOL_SUPERVISOR";
/// What a config has as the `module` of a function that lives in the caller.
pub(crate) const CALLER_MODULE: &str = "<caller>";

/// Whether a Python program has started this process.
pub fn has_caller() -> bool {
    std::env::var_os(CALLER_VARIABLE).is_some()
}

pub(crate) fn connect() -> Result<UnixStream, WorkerError> {
    let name = std::env::var(CALLER_VARIABLE).map_err(|_| no_caller())?;
    SocketAddr::from_abstract_name(name)
        .and_then(|address| UnixStream::connect_addr(&address))
        .map_err(|error| WorkerError::Outage(format!("cannot reach the Python program that started this run: {error}")))
}

fn no_caller() -> WorkerError {
    WorkerError::Mistake(
        "this is a function of the Python program that began the run; run that program again, or name a `file`".into(),
    )
}
