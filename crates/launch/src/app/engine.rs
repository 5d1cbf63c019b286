//! Chooses and connects a generation engine that has weights of its own. Only rank 0 of a real run has one.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tidepool_rollout::updates::{GenerationEngine, GenerationServer, WeightUpdater};
use tidepool_servers::{EngineConnection, EngineRequirements};
use tidepool_systems::RanksEngine;

use crate::inputs::Inputs;

/// A probe of this length tells two versions of the weights apart, and costs little beside a round.
const MOST_PROBE_TOKENS: usize = 64;

/// The connection to a generation engine. The default is for a run that generates on its own device.
#[derive(Clone, Default)]
pub struct EngineAccess {
    pub updater: Option<Arc<WeightUpdater>>,
    pub server: Option<Arc<dyn GenerationServer>>,
}

/// Reaches vLLM or a plugin's engine, before the run has a folder.
pub fn connect_servers(inputs: &Inputs) -> Result<Option<Box<dyn EngineConnection>>> {
    let Some(connector) = inputs.engine.as_ref().filter(|_| inputs.hardware.mesh.rank == 0) else { return Ok(None) };
    let sampling = inputs.sampling();
    let mut requirements = EngineRequirements::new(&inputs.run.policy.model, inputs.network().whole());
    requirements.sampling = Some(&sampling);
    requirements.longest_sequence = inputs.longest_sequence();
    connector.connect(&requirements).map(Some)
}

/// Opens the engine for weight updates: the `servers` if there are any, or else the ranks that only generate.
pub fn open_engine(
    inputs: &Inputs,
    servers: Option<Box<dyn EngineConnection>>,
    run_folder: &Path,
) -> Result<EngineAccess> {
    let Inputs { run, hardware, .. } = inputs;
    let (engine, server): (Arc<dyn GenerationEngine>, Option<Arc<dyn GenerationServer>>) = match servers {
        Some(servers) => {
            let server = servers.open(run_folder)?;
            (server.clone(), Some(server))
        }
        None if run.has_remote_engine() && hardware.mesh.rank == 0 => {
            let engine = RanksEngine {
                network: inputs.models.policy.network.clone(),
                process_group: hardware.mesh.push.clone(),
                tensor_parallel: hardware.mesh.grid.generation_tensor_parallel,
                device: hardware.device,
            };
            (Arc::new(engine), None)
        }
        None => return Ok(EngineAccess::default()),
    };
    let mut updater = WeightUpdater::new(engine)?.with_bucket_bytes(run.sync.bucket.0);
    updater.init(None)?;
    Ok(EngineAccess { updater: Some(Arc::new(updater)), server })
}

/// The start of a training prompt, which is the kind of text that training changes the scores of.
pub(super) fn probe_tokens(inputs: &Inputs) -> Vec<u32> {
    let ids = &inputs.training.sample[0].ids;
    ids.iter().copied().cycle().take(ids.len().clamp(2, MOST_PROBE_TOKENS)).collect()
}
