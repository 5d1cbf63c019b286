//! The operations that ship. Each file has one, and the method of [`Graph`](crate::Graph) that adds it.

mod attention;
mod columns;
mod experts;
mod gated_mlp;
mod latent_attention;
mod linear;
mod norm;
mod query_key_norm;
mod recurrent;
mod scale;
mod sigmoid_gate;
mod squared_relu;
mod vision;

pub use attention::{Attention, QueryKeyNorm};
pub use experts::{ClampedGate, ExpertActivation, ExpertStorage, Experts, SigmoidRouter};
pub use gated_mlp::GatedMlp;
pub use latent_attention::LatentAttention;
pub use linear::Projection;
pub use norm::Norm;
pub use recurrent::{GatedDeltaNet, Mamba2};
pub use vision::{Gelu, PatchAttention, PatchNorm};
