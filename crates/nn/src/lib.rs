//! What a model computes, for generation and training alike. This crate knows no world and reads no file.
//!
//! A [`Family`] reads a `config.json` and describes each layer once, as a [`Graph`] of [`Operation`]s on
//! [`Parameter`]s. That gives an [`Architecture`]. The rest is derived from the graphs: the layout of the weights,
//! their split among ranks, LoRA's targets, the backward pass, and the memory that each pass takes.
//!
//! A family of models that take images describes an [`Encoder`] in the same way.
//!
//! A [`Network`] is an architecture with a precision, adapters and ranks. It binds a graph to its weights, to run it.
//!
//! The residual stream and the parameters' gradients are f32. Matrix products run in the network's own precision.

mod adapter;
mod architecture;
mod config;
mod embedding;
mod encoder;
mod families;
mod family;
mod file_encoding;
mod graph;
mod head;
mod layout;
mod lora;
mod lora_targets;
mod mixer;
mod network;
mod operation;
mod operations;
mod outline;
mod parameter;
mod quantised_layout;
mod rope;
mod routing;
mod scalar_head;
mod stack;
mod stack_adapter;

pub use architecture::{Architecture, MODEL_CONFIG, Output};
pub use config::{ConfigFile, Dimensions, LayerTypeRopes, RopeOptions};
pub use embedding::Embedding;
pub use encoder::{
    AttentionScope, Encoder, EncoderMemory, EncoderOutline, EncoderPart, EncoderState, EncoderUse, FeatureCache,
    ImageFeatures, ImageRows, PatchBatch, PatchContext, RopeAxes,
};
pub use families::Families;
pub use family::Family;
pub use file_encoding::FileEncoding;
pub use graph::{BoundGraph, Graph, GraphCost, ParameterId, Residual, ShardView, Value};
pub use head::{Detail, Head, HeadGradients, Scores, Targets};
pub use layout::{Buffers, ExpertProjection, Layout, Shard};
pub use lora::{ADAPTER_CONFIG, Lora};
pub use mixer::{AttentionShape, LayerCache, LayerStates, Mixer, Mixing, TreeMixer, TreeRecurrence};
pub use network::{ADAPTER_WEIGHTS, BufferShape, MODEL_WEIGHTS, Network};
pub use operation::{Call, Compute, Cost, Gradients, Keeps, Operation, Precision, Shape};
pub use operations::{
    Attention, ClampedGate, ExpertActivation, ExpertStorage, Experts, GatedDeltaNet, GatedMlp, Gelu, LatentAttention,
    Mamba2, Norm, PatchAttention, PatchNorm, Projection, QueryKeyNorm, SigmoidRouter,
};
pub use outline::Outline;
pub use parameter::{CHOICE_BIAS_NAME, Initial, Parameter, ParameterRole};
pub use quantised_layout::QuantisedLayout;
pub use rope::{Rope, Rotary};
pub use routing::{BalanceTerms, ExpertCounts, ExpertLoader, ExpertPeers, LayerContext, Routing};
pub use scalar_head::ScalarHead;
pub use stack::PlaceInStack;
pub use tidepool_kernels::{Heads, RecurrenceRule, RecurrentShape};
pub use tidepool_torch::{Activation, WeightFormat};
