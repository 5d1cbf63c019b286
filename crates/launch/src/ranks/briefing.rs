//! Rank 0 settles the run and takes its folder. The others are then told what it found.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidepool_checkpoint::Fingerprints;
use tidepool_collective::Cluster;
use tidepool_config::{InputError, input_error};

use crate::AlreadyFinished;

#[derive(Clone, Serialize, Deserialize)]
pub struct Briefing {
    /// With every setting settled, and with its secrets in clear.
    pub config: String,
    pub fingerprints: Fingerprints,
    pub folder: PathBuf,
    /// The checkpoint to start from, and whether it is another run's.
    pub checkpoint: Option<(PathBuf, bool)>,
}

/// Marks an error that rank 0 reports for all.
#[derive(Debug)]
pub struct Echo;

impl fmt::Display for Echo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the ranks cannot start")
    }
}

#[derive(Serialize, Deserialize)]
enum Fault {
    Finished(String),
    Input(String),
    Other(String),
}

/// Gives every rank what `tell` says of rank 0's outcome. If any has failed, all fail in the same way.
pub fn agree<T, M: Serialize + DeserializeOwned>(
    cluster: &Cluster,
    outcome: Result<T>,
    tell: impl FnOnce(&T) -> M,
) -> Result<(T, M)> {
    let rank = cluster.launch.own_rank.rank;
    let own = outcome.as_ref().map(tell).map_err(|error| match format!("on rank {rank}: {error:#}") {
        _ if error.is::<AlreadyFinished>() => Fault::Finished(error.to_string()),
        message if InputError::caused(error) => Fault::Input(message),
        message => Fault::Other(message),
    });
    let all = cluster.everyone.exchange("set up the run", &own);
    let outcome = if rank == 0 { Ok(outcome?) } else { outcome };
    let error = match all?.into_iter().collect::<Result<Vec<_>, _>>() {
        Ok(mut messages) => return Ok((outcome?, messages.swap_remove(0))),
        Err(Fault::Finished(message)) => AlreadyFinished(message).into(),
        Err(Fault::Input(message)) => input_error!("{message}"),
        Err(Fault::Other(message)) => anyhow::anyhow!(message),
    };
    Err(if rank == 0 { error } else { error.context(Echo) })
}
