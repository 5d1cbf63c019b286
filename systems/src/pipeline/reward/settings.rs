//! What scores a run's completions.

use std::path::PathBuf;
use std::sync::Arc;

use bevy_ecs::prelude::Resource;
use tidepool_api::data::{Rewards, Tokenizer};

use super::reward_model::RewardModelInput;
use crate::pipeline::roles::{RewardModel, Role};

/// The name of the environment's part of a reward.
pub const ENVIRONMENT: &str = "environment";

/// Turns [`Completions`](crate::experience::Completions) into [`Rewarded`](crate::experience::Rewarded).
#[derive(Resource, Clone)]
pub struct RewardPlugin {
    /// The reward functions.
    pub rewards: Arc<Rewards>,
    /// Turns ids into the text that the reward functions see.
    pub tokenizer: Arc<Tokenizer>,
    /// The reward model, which scores a round too.
    pub reward_model: Option<RewardModelInput>,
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
    /// The file that gets the last whole step's number if the user's code stops the run, which lets that code change.
    pub failure_note: Option<PathBuf>,
}

impl RewardPlugin {
    /// The name of each part of a score, in the order of `Score::parts`.
    pub fn part_names(&self, has_episodes: bool) -> Vec<&str> {
        let functions = self.rewards.names().iter().map(String::as_str);
        let environment = has_episodes.then_some(ENVIRONMENT);
        let reward_model = self.reward_model.as_ref().map(|_| RewardModel::NAME);
        functions.chain(environment).chain(reward_model).collect()
    }
}
