//! Compiling, launching and replaying on CUDA. All of this crate's unsafe code that touches a GPU is here.

#![allow(unsafe_code)]

mod graph;
mod launch;
mod nvrtc;
mod program;
mod shim;

pub use graph::{Graph, GraphPool};
pub(crate) use launch::{Launch, USUAL_THREADS, WARP, num_runs, threads_for};
pub(crate) use nvrtc::nvrtc_version;
pub use program::Program;
pub(crate) use program::{PACK, pack_for};
pub(crate) use shim::FlashCall;
pub use shim::annotate;
