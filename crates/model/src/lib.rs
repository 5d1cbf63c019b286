//! A model in the world: the entities of its shards, and the stages that load, gather and export them.
//!
//! What a model computes is in [`tidepool_nn`], whose names this crate passes on.

mod export;
mod frozen_encoder;
mod fsdp;
mod load;
mod merge;
mod model;
mod peft;
mod per_shard;
mod quantise;
mod weight_files;

pub use export::{Export, ExportWriter, ModelFiles};
pub use frozen_encoder::FrozenEncoder;
pub use fsdp::{WholeBuffer, idle, insert_collectives};
pub use load::WeightSource;
pub use model::{Blueprint, Model};
pub use peft::{adapts_encoder, read_adapter};
pub use per_shard::{PerShard, ShardOf, Shards};
pub use tidepool_nn::*;
pub use weight_files::WeightFiles;

/// The metric that counts the images which have gone through an encoder.
pub const ENCODED_IMAGES: &str = "images/encoded";

/// Registers the kernels that load, gather and export shards.
pub fn register_kernels(app: &mut bevy_app::App) {
    load::register_kernels(app);
    quantise::register_kernels(app);
    export::register_kernels(app);
    fsdp::register_kernels(app);
}
