//! The operations that ship. Each file has one, and the method of [`Graph`](crate::Graph) that adds it.

mod attention;
mod experts;
mod gated_mlp;
mod linear;
mod norm;
mod query_key_norm;
mod scale;

pub use attention::{Attention, QueryKeyNorm};
pub use experts::{ExpertStorage, Experts};
pub use gated_mlp::GatedMlp;
pub use linear::Projection;
pub use norm::Norm;
