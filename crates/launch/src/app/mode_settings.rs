//! The settings of the scheduling plugins that do not follow from the resolved run.

use std::ops::RangeInclusive;
use std::sync::Arc;

use tidepool_collective::Mesh;
use tidepool_model::Export;
use tidepool_systems::{BufferPlugin, DevicesPlugin};

use super::data::WeightSources;
use super::engine::EngineAccess;

/// What differs among training, evaluating and simulating, in the plugins that all three have.
pub(super) struct ModeSettings {
    pub devices: DevicesPlugin,
    /// The rank that the plugins are for.
    pub mesh: Arc<Mesh>,
    pub steps: RangeInclusive<u64>,
    pub buffer: BufferPlugin,
    /// Where each model's first weights come from. A simulation has none.
    pub weight_sources: WeightSources,
    pub export: Arc<Export>,
    /// In a simulation, how many tokens all its prompts share. `None` in a real run.
    pub simulated_shared_tokens: Option<usize>,
    pub engine: EngineAccess,
    /// The version of the policy's weights in the first step.
    pub first_weight_version: u64,
}
