//! What a step does, from its prompts to its updates.
//!
//! A round goes through `prompts`, `rollout` and `reward` into the `buffer`. The batch that a step takes from there
//! goes through `score`, `advantage`, `mini_batches`, `train` and `update_results`. [`experience`] lists their
//! components.

pub(crate) mod advantage;
mod ahead;
pub(crate) mod buffer;
pub(crate) mod episode;
pub(crate) mod evaluate;
pub mod experience;
pub(crate) mod mini_batches;
pub(crate) mod models;
pub(crate) mod partial;
pub(crate) mod prompts;
pub(crate) mod reward;
pub(crate) mod roles;
pub(crate) mod rollout;
pub(crate) mod score;
pub(crate) mod scoring;
pub(crate) mod simulated_outputs;
pub(crate) mod steps;
pub(crate) mod train;
pub(crate) mod update_results;
