//! Rewards, which score completions, and environments, which answer the policy in an episode.
//!
//! This crate never sees a tensor. [`Rewards`] is the weighted sum of a run's [`RewardFunction`]s. An [`Environment`]
//! starts a [`Session`] for each episode. An [`Agent`] plays whole episodes itself, by calling the policy.

mod agent;
mod answer;
mod builtin;
mod endpoint;
mod environment;
mod final_answer;
mod function;
mod hash_marker;
mod http;
mod judge;
mod labels;
mod last_number;
mod latex;
mod math_verify;
mod number;
mod pattern;
mod python;
mod python_row;
mod rewards;
mod row_keys;
mod rubric;
mod score;
mod sync;
#[cfg(test)]
mod testing;
mod unit;

pub use agent::{Agent, AgentOutcome, Assignment, EpisodeTask, OnEnd, builtin_agents};
pub use builtin::builtin_rewards;
pub use environment::{Closing, Environment, Observation, Session, builtin_environments};
pub use function::{Attempt, EpisodeRecord, Mark, RewardFunction};
pub use rewards::Rewards;
pub use score::Score;
