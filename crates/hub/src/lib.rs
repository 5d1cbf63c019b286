//! Finds the files of a model or a data set, in a folder or on the Hugging Face hub.
//!
//! This crate never sees a tensor, a token or a row. A [`ModelSource`] gives the paths of a model's files, and
//! [`hub_data_files`] and [`saved_data_files`] give those of a data set.

mod client;
mod data_set;
mod files;
mod model;
#[cfg(test)]
mod model_tests;

pub use data_set::{hub_data_files, saved_data_files};
pub use files::{damaged, read_text};
pub use model::ModelSource;
