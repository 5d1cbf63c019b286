//! Chooses and connects a generation engine that has weights of its own. Only rank 0 of a real run has one.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tidepool_checkpoint::Checksum;
use tidepool_config::setting_error;
use tidepool_rollout::updates::{GenerationEngine, GenerationServer, WeightUpdater};
use tidepool_servers::{Duty, VllmServers};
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

/// Checks any vLLM servers, before the run has a folder.
pub fn connect_servers(inputs: &Inputs) -> Result<Option<VllmServers>> {
    let Inputs { run, hardware, .. } = inputs;
    let Some(settings) = run.vllm.as_ref().filter(|_| hardware.mesh.rank == 0) else { return Ok(None) };
    let read_key = |name: &String| {
        let key = std::env::var(name).ok().filter(|key| !key.trim().is_empty());
        key.ok_or_else(|| setting_error!("vllm.api_key_env", "the variable {name:?} holds no API key; set it"))
    };
    let api_key = settings.api_key_env.as_ref().map(read_key).transpose()?;
    if let Some(folder) = &settings.folder
        && let Err(error) = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder))
    {
        return Err(setting_error!("vllm.folder", "cannot write to {}: {error}; name another", folder.display()));
    }
    let requirements = Duty {
        model: &run.policy.model,
        network: inputs.network().whole(),
        sampling: Some(&inputs.sampling()),
        longest_sequence: inputs.longest_sequence(),
    };
    VllmServers::connect(settings, api_key.as_deref(), &requirements).map(Some)
}

/// Opens the engine for weight updates: the vLLM `servers` if there are any, or else the ranks that only generate.
pub fn open_engine(inputs: &Inputs, servers: Option<VllmServers>, run_folder: &Path) -> Result<EngineAccess> {
    let Inputs { run, hardware, .. } = inputs;
    let (engine, server): (Arc<dyn GenerationEngine>, Option<Arc<dyn GenerationServer>>) = match servers {
        Some(servers) => {
            // Named after the run, so that runs can share a parent, and a resumed one clears what it left.
            let mut name = Checksum::default();
            name.add(run_folder.canonicalize()?.as_os_str().as_encoded_bytes());
            let parent = run.vllm.as_ref().and_then(|settings| settings.folder.as_deref()).unwrap_or(run_folder);
            let engine = Arc::new(servers.through(&parent.join(format!("pushed-{}", name.text())))?);
            (engine.clone(), Some(engine))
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
