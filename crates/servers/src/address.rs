//! Where a server is.

use anyhow::Result;
use reqwest::Url;
use tidepool_config::{input_error, redact};

/// The URL of `route` on the server at `url`, which may end with `/v1`.
pub(crate) fn route_of(url: &str, route: &str) -> Result<Url> {
    let whole = Url::parse(&format!("{}/{route}", url.trim_end_matches('/').trim_end_matches("/v1")));
    let whole = whole.ok().filter(|whole| ["http", "https"].contains(&whole.scheme()));
    // Whatever comes before an `@` may be a password, which cannot be told apart in a text that is no URL.
    let shown = redact(url.rsplit('@').next().unwrap_or_default());
    whole.ok_or_else(|| input_error!("{shown:?} is no URL; write one such as http://127.0.0.1:8000"))
}
