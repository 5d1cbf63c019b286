//! Everything that a config can name.

use tidepool_algorithm::Algorithms;
use tidepool_config::Registry;
use tidepool_data::{Environment, RewardFunction, builtin_environments, builtin_rewards};

/// Algorithms, rewards and environments, by name. The default has the built-in ones, and yours go beside them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Library {
    /// For `algorithm`.
    pub algorithms: Algorithms,
    /// For `rewards`.
    pub rewards: Registry<Box<dyn RewardFunction>>,
    /// For `environment`.
    pub environments: Registry<Box<dyn Environment>>,
}

impl Default for Library {
    fn default() -> Self {
        Self { algorithms: Algorithms::default(), rewards: builtin_rewards(), environments: builtin_environments() }
    }
}
