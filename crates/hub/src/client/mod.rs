//! Repositories on the Hugging Face hub, read through the cache that Python's `huggingface_hub` also uses.

mod cache;
mod error;
mod repository;
mod request;
mod retry;
#[cfg(test)]
pub(crate) mod test_server;

use std::time::Duration;

use hf_hub::HFClientBuilder;

pub(crate) use self::cache::Listing;
pub(crate) use self::repository::{DataRepository, ModelRepository};
use self::retry::Timeouts;

/// How to reach the hub.
pub(crate) struct HubSettings {
    /// Whatever is left unset here, hf-hub takes from `HF_ENDPOINT`, `HF_TOKEN`, `HF_HOME` and `HF_HUB_CACHE`.
    client: HFClientBuilder,
    offline: bool,
    timeouts: Timeouts,
}

impl HubSettings {
    /// Reads the variables that hf-hub itself ignores.
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default().trim().to_lowercase();
        let seconds = |name, default: u64| Duration::from_secs(variable(name).parse().unwrap_or(default).clamp(1, 600));
        Self {
            client: HFClientBuilder::new(),
            offline: matches!(variable("HF_HUB_OFFLINE").as_str(), "1" | "true" | "yes" | "on"),
            timeouts: Timeouts {
                answer: seconds("HF_HUB_ETAG_TIMEOUT", 15),
                // Xet reports progress in blocks of many megabytes, so a slow line looks idle for a long time.
                progress: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 120),
                first_pause: Duration::from_millis(200),
                // The hub counts requests in windows of five minutes.
                all_pauses: Duration::from_secs(6 * 60),
            },
        }
    }
}
