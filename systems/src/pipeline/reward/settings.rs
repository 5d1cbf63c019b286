//! What scores a run's completions.

use std::sync::Arc;

use bevy_ecs::prelude::Resource;
use tidepool_api::data::{Rewards, Tokenizer};

use super::reward_model::RewardModelInput;
use crate::pipeline::roles::{RewardModel, Role};

/// The name of the environment's part of a reward.
pub const ENVIRONMENT: &str = "environment";
/// The name of the agent's.
pub const AGENT: &str = "agent";

/// Turns [`Completions`](crate::experience::Completions) into [`Rewarded`](crate::experience::Rewarded).
#[derive(Resource, Clone)]
pub struct RewardPlugin {
    /// The reward functions.
    pub rewards: Arc<Rewards>,
    /// Turns ids into the text that the reward functions see.
    pub tokenizer: Arc<Tokenizer>,
    /// The reward model, which scores a round too.
    pub reward_model: Option<RewardModelInput>,
    /// What plays episodes, if anything does: [`ENVIRONMENT`] or [`AGENT`].
    pub episode_part: Option<&'static str>,
    /// Whether the algorithm learns from rewards, so that a missing one must not pass for 0.
    pub are_rewards_learned: bool,
    /// The share of a round's episodes that may fail.
    pub max_failed_episodes: f64,
    /// The rewards that say whether a held-out completion is right, if the config names any.
    pub accuracy_of: Vec<String>,
    /// What makes a held-out completion right.
    pub pass_threshold: f64,
    /// The number of the run's last step.
    pub total_steps: u64,
    /// The share of the training rows that one step trains on.
    pub epochs_per_step: f64,
    /// The step from which epochs count.
    pub data_start_step: u64,
}

impl RewardPlugin {
    /// The name of each part of a score, in the order of `Score::parts`.
    pub fn part_names(&self) -> Vec<&str> {
        let functions = self.rewards.names().iter().map(String::as_str);
        let reward_model = self.reward_model.as_ref().map(|_| RewardModel::NAME);
        functions.chain(self.episode_part).chain(reward_model).collect()
    }
}
