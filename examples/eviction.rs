//! Evicts some kinds of resource before any other: `plugins: {"evict_first": (kinds: ["weights"])}`.

use serde::{Deserialize, Serialize};
use tidepool::prelude::*;

#[derive(Clone, Serialize, Deserialize)]
struct EvictFirst {
    kinds: Vec<String>,
}

impl EvictionPolicy for EvictFirst {
    fn choose<'a>(&self, candidates: &'a [Candidate], _short_bytes: u64) -> &'a Candidate {
        let rank = |one: &&Candidate| (self.kinds.iter().any(|kind| kind == one.kind.0), one.distance());
        candidates.iter().max_by_key(rank).expect("there is at least one")
    }
}

impl Plugin for EvictFirst {
    fn build(&self, app: &mut App) {
        app.insert_resource(Eviction::by(self.clone()));
    }
}

/// Lets configs name it.
pub fn register(library: &mut Library) {
    library.register_plugin("evict_first", |policy: EvictFirst| Ok(policy));
}

fn main() -> std::process::ExitCode {
    let mut library = Library::default();
    register(&mut library);
    tidepool::main(&library)
}
