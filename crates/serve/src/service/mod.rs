//! A model that completes prompts as they come, on the engine that training uses.

mod driver;
mod limits;
mod plugin;
mod start;
mod weight_update;

pub use self::start::{EngineThread, ServedModel};
pub use self::weight_update::WeightUpdate;
