//! A generated round, as the stage that rewards it sees it.

use std::sync::Arc;

use super::scoring::RoundScoring;
use crate::distributed::ranks::peers::Peers;
use crate::pipeline::episode::Episodes;
use crate::pipeline::experience::{Completions, Experience, Scored};
use crate::pipeline::partial::LeftOver;

#[derive(Clone)]
pub(super) struct Round {
    pub experience: Experience,
    pub scoring: Arc<RoundScoring>,
    pub completions: Completions,
    pub episodes: Option<Episodes>,
    pub left_over: Option<LeftOver>,
    pub reward_model_scores: Option<Scored>,
    /// Whether the reward model has yet to see this rank's completions.
    pub needs_reward_model: bool,
    /// Of the ranks that generate the same groups together, only the first scores them.
    pub is_scored_here: bool,
    pub peers: Option<Peers>,
}
