//! How ranks find each other and what they do together.
//!
//! A [`Launch`] says which rank a process is, and a [`Cluster`] is the ranks once they have met. A [`Team`] is some of
//! them, with collectives on Gloo or NCCL. A [`Mesh`] is the teams that one rank belongs to.

#![allow(unsafe_code)]

mod c10d;
mod cluster;
mod launch;
mod mesh;
mod nccl;
mod team;

use std::time::Duration;

use anyhow::Result;
pub use cluster::{Cluster, StoreServer};
pub use launch::{Launch, Seat};
pub use mesh::{Grid, Mesh};
use tch::Tensor;
pub use team::{Pending, Team, even_share};

/// What is done to one contiguous tensor, in place.
#[derive(Debug, Clone, Copy)]
enum Operation {
    AllReduce,
    /// The sum goes to this member. The others' tensors are left undefined.
    Reduce(usize),
    Broadcast(usize),
    /// The tensor is [2, members, ...]. Each member is sent its part of the first half, and fills its part of the second.
    AllToAll,
}

/// Gloo or NCCL.
trait Backend: Send + Sync {
    fn start(&self, operations: &[(Operation, Tensor)]) -> Result<Box<dyn Work>>;
}

trait Work: Send {
    /// Whether it has ended within `patience`.
    fn wait(&mut self, patience: Duration) -> Result<bool>;
}
