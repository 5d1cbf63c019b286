//! The model definition that generation and training share, and its weight files.
//!
//! Each operation has a `forward` and a hand-written `backward`; autograd is never used. The residual stream and all
//! gradients are f32, and matrix products run in the network's own precision.

mod adapter;
mod architecture;
mod export;
mod fsdp;
mod head;
mod layer;
mod layout;
mod load;
mod lora;
mod merge;
mod model;
mod network;
mod operations;
mod peft;
mod per_shard;
mod rope;
mod scalar_head;
mod slices;
mod split;
mod weight_files;

pub use architecture::{Architecture, Output};
pub use export::{Export, ExportWriter, MODEL_CONFIG, MODEL_WEIGHTS, ModelFiles};
pub use fsdp::{WholeBuffer, idle, insert_collectives};
pub use head::{Detail, Head, Scores, Targets};
pub use layer::{Layer, LayerActivations, Residual};
pub use layout::{Buffers, Layout, Parameter, ParameterRole, Shard};
pub use load::WeightSource;
pub use lora::Lora;
pub use model::{Blueprint, Model};
pub use network::Network;
pub use operations::{Embedding, Rotary};
pub use peft::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
pub use per_shard::{PerShard, ShardOf, Shards};
pub use rope::Rope;
pub use scalar_head::ScalarHead;
pub use tidepool_kernels::Heads;
pub use weight_files::WeightFiles;

/// Registers the kernels that load, gather and export shards.
pub fn register_kernels(app: &mut bevy_app::App) {
    load::register_kernels(app);
    export::register_kernels(app);
    fsdp::register_kernels(app);
    slices::register_kernels(app);
}
