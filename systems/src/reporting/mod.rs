//! What a run tells people: metrics, logs, findings about its health, and the state that `tidepool inspect` reads.

pub(crate) mod health;
pub(crate) mod inspection;
mod json_lines;
mod logged_images;
pub(crate) mod metric_keys;
pub(crate) mod rollout_log;
pub(crate) mod setup;
pub mod setup_timing;
pub(crate) mod sinks;
