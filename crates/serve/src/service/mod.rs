//! A model that completes prompts as they come, on the engine that training uses.

mod choices;
mod driver;
mod handle;
mod limits;
mod plugin;
mod weight_update;

pub use self::choices::{Choices, CompletionRequest, Delta};
pub use self::handle::{EngineThread, Service};
pub use self::weight_update::WeightUpdate;
