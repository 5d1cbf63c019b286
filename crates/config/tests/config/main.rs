//! The crate as its users meet it: text and overrides in, a run or one message out.

mod files;
mod mistakes;
mod overrides;
mod registry;
mod round_trip;
mod secrets;

use std::path::Path;

use tidepool_config::{Config, InputError};

/// The required settings on lines 2 to 4, then `extra` on line 5.
fn minimal_with(extra: &str) -> String {
    format!(
        "(\npolicy: (model: \"org/model\"),\ndata: (train: [\"a.jsonl\"]),\nrewards: [(name: \"length\")],\n{extra}\n)"
    )
}

fn load(text: &str, overrides: &[&str]) -> anyhow::Result<Config> {
    let overrides: Vec<String> = overrides.iter().map(ToString::to_string).collect();
    Config::from_text("run.ron", text, Path::new("/base"), &overrides)
}

/// Checks that `error` is the user's, and is one line that starts with `expected`.
#[track_caller]
fn check_error(error: &anyhow::Error, expected: &str) {
    let message = format!("{error:#}");
    assert!(InputError::caused(error), "{message}");
    assert!(message.starts_with(expected) && !message.contains('\n'), "\n     got: {message}\nexpected: {expected}");
}
