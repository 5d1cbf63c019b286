//! Which resource leaves a device that is short of room.

use std::cmp::Reverse;
use std::sync::Arc;

use bevy_ecs::prelude::{Entity, Resource};
use tidepool_api::world::{Claim, ResourceKind};

/// Chooses what is evicted. It can change how much moves, but never a result, and never whether a run fits.
pub trait EvictionPolicy: Send + Sync + 'static {
    /// One of `candidates`, of which there is at least one. It is asked again until `short_bytes` have been freed.
    ///
    /// It runs in the tick, ahead of the stages, and in plans too, so it should be quick and depend on its arguments
    /// alone.
    fn choose<'a>(&self, candidates: &'a [Candidate], short_bytes: u64) -> &'a Candidate;
}

/// A resource that could leave.
#[derive(Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The resource's entity.
    pub resource: Entity,
    /// The class of the resource.
    pub kind: ResourceKind,
    /// The size of the resource.
    pub bytes: u64,
    /// In how many stages the queue uses it again, if it does.
    pub next_use: Option<usize>,
    /// What is said of its use beyond the queue.
    pub claim: Option<Claim>,
    /// Whether a copy is below already, so that evicting it writes nothing.
    pub has_copy: bool,
}

impl Candidate {
    /// How far off its next use is, for comparing. Beyond the queue, its claim says.
    pub fn distance(&self) -> usize {
        self.next_use.unwrap_or(match self.claim {
            Some(Claim::Next) => usize::MAX - 2,
            Some(_) => usize::MAX - 1,
            None => usize::MAX,
        })
    }
}

/// The policy in use. Insert another to replace it.
#[derive(Resource, Clone)]
pub struct Eviction(pub(super) Arc<dyn EvictionPolicy>);

impl Eviction {
    /// Has `policy` choose.
    pub fn by(policy: impl EvictionPolicy) -> Self {
        Self(Arc::new(policy))
    }
}

impl Default for Eviction {
    fn default() -> Self {
        Self::by(FurthestUse)
    }
}

struct FurthestUse;

impl EvictionPolicy for FurthestUse {
    fn choose<'a>(&self, candidates: &'a [Candidate], short_bytes: u64) -> &'a Candidate {
        // Among those equally far off: one that needs no write, then the one closest in size to the shortfall.
        let rank = |one: &&Candidate| (one.distance(), one.has_copy, Reverse(one.bytes.abs_diff(short_bytes)));
        candidates.iter().max_by_key(rank).expect("there is one")
    }
}
