//! Re-exports the hub, tokenizer, dataset and reward crates.

pub use tidepool_dataset::*;
pub use tidepool_hub::ModelSource;
pub use tidepool_reward::*;
pub use tidepool_tokenizer::{
    Action, Prompt, TemplateOverLimit, Tokenizer, ToolCall, ToolCallFormat, Transcript, current_date,
};
