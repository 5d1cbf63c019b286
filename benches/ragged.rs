//! The `tidepool` command with one more plugin, which gives a random model's completions log-normal lengths.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidepool::api::config::{Purpose, RandomKey};
use tidepool::plugins::RolloutPlugin;
use tidepool::prelude::*;
use tidepool::updates::StopStrings;

#[derive(Clone, Serialize, Deserialize)]
struct LogNormalLengths {
    median: f64,
    sigma: f64,
}

impl Plugin for LogNormalLengths {
    fn build(&self, app: &mut App) {
        let Self { median, sigma } = *self;
        let mut rollout = app.world_mut().resource_mut::<RolloutPlugin>();
        let lengths = RandomKey::new(rollout.seed, Purpose::AssumedLengths);
        // The first token picks the length, so the engine learns of it only when the completion ends.
        let has_ended = move |ids: &[u32], _: &[String]| {
            ids.len() as f64 >= median * (sigma * lengths.with(ids[0].into()).normal()).exp()
        };
        let strings = ["<its length>".into()].into();
        rollout.training.stop_strings = Some(StopStrings { strings, ends_with_any: Arc::new(has_ended) });
    }
}

fn main() -> std::process::ExitCode {
    let mut library = Library::default();
    library.register_plugin("log_normal_lengths", |settings: LogNormalLengths| Ok(settings));
    tidepool::main(&library)
}
