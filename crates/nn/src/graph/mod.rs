//! A layer as a small static graph, and all that is derived from it.

mod backward;
mod bound;
mod builder;
mod cost;
mod finished;
mod forward;

pub(crate) use bound::{AdapterView, BufferView};
pub use bound::{BoundGraph, ShardView};
pub use builder::{Graph, ParameterId};
pub use cost::GraphCost;
pub(crate) use finished::FinishedGraph;
pub use finished::Value;
pub use forward::Residual;
