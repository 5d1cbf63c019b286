//! Model downloads, tokenizers, chat templates, data sets, rewards and environments.
//!
//! This crate never sees a tensor. A [`ModelSource`] finds a model's files, a [`Tokenizer`] turns the prompts of a
//! [`Dataset`] into ids as a [`PromptStream`] reaches them, and [`Rewards`] scores the completions.

mod conversation;
mod dataset;
mod environment;
mod formats;
mod order;
mod python_code;
mod python_json;
mod quote;
mod reward;
mod source;
mod storage;
mod stream;
mod template;
#[cfg(test)]
mod testing;
mod tokenizer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use conversation::tool_calls::{Action, ToolCall, ToolCallFormat};
pub use dataset::{BUILTIN_FILES, Dataset, Example, Prompt};
pub use environment::{Closing, Environment, Observation, Session, builtin_environments};
pub use formats::is_known_encoding;
pub use order::Order;
pub use reward::{Attempt, EpisodeRecord, Mark, RewardFunction, Rewards, Score, builtin_rewards};
pub use source::ModelSource;
pub use stream::{EncodedPrompt, Fit, PromptStream, Taken};
pub use template::{TemplateOverLimit, current_date};
pub use tokenizer::{Tokenizer, Transcript};

/// What this crate keeps behind locks is valid at every moment, so a panic elsewhere does not spoil it.
fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
