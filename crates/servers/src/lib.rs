//! Generation servers, as [engines](tidepool_rollout::updates::GenerationEngine).

mod address;
mod served;
mod vllm;

pub use served::{Holdings, ServedEngine};
pub use vllm::{Duty, VllmEngine, VllmServers};
