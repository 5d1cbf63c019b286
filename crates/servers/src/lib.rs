//! Generation engines that have weights of their own: vLLM, `tidepool serve`, and those that plugins register.
//!
//! This crate knows no world. A run reaches its engine through an [`EngineConnector`], which is [`VllmConnector`] or
//! one from the [`engine_registry`].

mod address;
mod connector;
mod probe;
mod requirements;
mod served;
mod vllm;

pub use connector::{EngineConnection, EngineConnector, build_engine, engine_registry};
pub use probe::probe_gap;
pub use requirements::EngineRequirements;
pub use served::{ServedEngine, ServedWeights};
pub use vllm::{VllmConnector, VllmEngine, VllmServers};
