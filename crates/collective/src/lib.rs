//! How ranks find each other and what they do together.
//!
//! A [`Launch`] says which rank a process is, and a [`Cluster`] is the ranks once they have met. A [`ProcessGroup`] is
//! some of them, with collectives on Gloo or NCCL. A [`Mesh`] is the process groups that one rank belongs to.

#![allow(unsafe_code)]

mod backend;
mod c10d;
mod cluster;
mod health;
mod launch;
mod mesh;
mod nccl;
mod process_group;

pub use backend::even_share;
pub use cluster::{Cluster, StoreServer};
pub use launch::{Launch, Rank};
pub use mesh::{Grid, Mesh};
pub use process_group::{Pending, ProcessGroup};
