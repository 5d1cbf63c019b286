//! Rank 0 settles the run and takes its folder. The others are then told what it found.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidepool_checkpoint::Fingerprints;
use tidepool_collective::Cluster;
use tidepool_config::{InputError, input_error};

use crate::resume::AlreadyFinished;

/// What rank 0 sends to the other ranks, from which they resolve the same run.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunBroadcast {
    /// The config as RON, with every setting filled in and with its secrets in clear.
    pub config: String,
    pub fingerprints: Fingerprints,
    pub folder: PathBuf,
    pub checkpoint: Option<CheckpointChoice>,
}

/// The checkpoint that a run starts from.
#[derive(Clone, Serialize, Deserialize)]
pub struct CheckpointChoice {
    pub folder: PathBuf,
    /// Whether another run saved it.
    pub is_foreign: bool,
}

/// Marks an error that rank 0 reports for all.
#[derive(Debug)]
pub struct ReportedByRankZero;

impl fmt::Display for ReportedByRankZero {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the ranks cannot start")
    }
}

/// One rank's error, in a form that can be sent to the others.
#[derive(Serialize, Deserialize)]
enum RankError {
    Finished(String),
    Input(String),
    Other(String),
}

/// Returns this rank's own `outcome`, and rank 0's summary of its outcome. If any rank has failed, all fail alike.
pub fn share_outcome<T, M: Serialize + DeserializeOwned>(
    cluster: &Cluster,
    outcome: Result<T>,
    summarize: impl FnOnce(&T) -> M,
) -> Result<(T, M)> {
    let rank = cluster.launch.own_rank.rank;
    let own = outcome.as_ref().map(summarize).map_err(|error| match format!("on rank {rank}: {error:#}") {
        _ if error.is::<AlreadyFinished>() => RankError::Finished(error.to_string()),
        message if InputError::caused(error) => RankError::Input(message),
        message => RankError::Other(message),
    });
    let all = cluster.everyone.exchange("set up the run", &own);
    let outcome = if rank == 0 { Ok(outcome?) } else { outcome };
    let error = match all?.into_iter().collect::<Result<Vec<_>, _>>() {
        Ok(mut messages) => return Ok((outcome?, messages.swap_remove(0))),
        Err(RankError::Finished(message)) => AlreadyFinished(message).into(),
        Err(RankError::Input(message)) => input_error!("{message}"),
        Err(RankError::Other(message)) => anyhow::anyhow!(message),
    };
    Err(if rank == 0 { error } else { error.context(ReportedByRankZero) })
}
