//! Model downloads, tokenizers, chat templates, data sets and rewards.
//!
//! This crate never sees a tensor. A [`ModelSource`] finds a model's files, a [`Tokenizer`] turns the prompts of a
//! [`Dataset`] into ids as a [`PromptStream`] reaches them, and [`Rewards`] scores the completions.

mod dataset;
mod quote;
mod reward;
mod source;
mod stream;
#[cfg(test)]
mod testing;
mod tokenizer;

pub use dataset::{Dataset, Example, Prompt};
pub use reward::{Attempt, RewardFunction, Rewards, Score, builtin_rewards};
pub use source::ModelSource;
pub use stream::{EncodedPrompt, Order, PromptStream};
pub use tokenizer::{Tokenizer, Transcript};
