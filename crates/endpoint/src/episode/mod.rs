//! The endpoint of a training run: a key for each episode, limits on its calls, and a record of them as ids.

mod call;
mod calls;
mod keys;
mod reuse;
mod server;

pub use self::call::Call;
pub use self::calls::{EpisodeCalls, EpisodeRules};
pub use self::keys::{EpisodeKey, EpisodeKeys};
pub use self::server::EpisodeEndpoint;

/// What a call is told if its episode ends first.
pub(crate) const EPISODE_HAS_ENDED: &str = "the episode has ended, so it takes no more calls";
