//! Tokenizers and chat templates: from a prompt or a conversation to token ids, and back.
//!
//! This crate never sees a tensor or a data file. A [`Tokenizer`] reads a [`Prompt`] as typed [`Message`]s, renders
//! them with the model's chat template, checks that none of their text was lost, and encodes the result.

mod conversation;
pub mod jinja;
mod prompt;
mod python_json;
mod template;
#[cfg(test)]
mod testing;
mod tokenizer;

pub use conversation::tool_calls::{Action, ToolCall, ToolCallFormat, function_of};
pub use conversation::{Message, Role};
pub use prompt::{Prompt, content_text, question_index};
pub use template::{TemplateOverLimit, current_date};
pub use tokenizer::{Tokenizer, Transcript};
