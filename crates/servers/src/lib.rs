//! Generation servers, as [engines](tidepool_rollout::updates::GenerationEngine).

mod served;

pub use served::{Holdings, ServedEngine};
