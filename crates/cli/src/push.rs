//! `tidepool push`: a model's weights to running servers. It holds one tensor at a time.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use tidepool_config::{DeviceKind, Precision, Run, Vllm, input_error};
use tidepool_launch::{InferenceModel, Library};
use tidepool_model::{Network, WeightSource};
use tidepool_rollout::updates::{GenerationEngine, TensorSpec, WeightUpdater};
use tidepool_servers::{Duty, ServedEngine, VllmServers};

use crate::model_args::choose_model;

#[derive(Args)]
pub struct PushArgs {
    /// A hub id, or the folder of a model, an adapter, a checkpoint or a run
    model: String,
    /// A vLLM in development mode, or a `tidepool serve --allow-updates`; repeat it for several
    #[arg(long, value_name = "URL", required = true)]
    to: Vec<String>,
    /// A folder that vLLM sees at the same path, for a temporary copy of the weights [default: the temporary folder]
    #[arg(long, value_name = "DIR")]
    via: Option<PathBuf>,
    /// The servers' bearer token [default: TIDEPOOL_API_KEY, or else none]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
}

pub fn push(PushArgs { model, to, via, api_key }: PushArgs, library: &Library) -> Result<()> {
    let api_key = api_key.or_else(|| std::env::var("TIDEPOOL_API_KEY").ok());
    let mut vllm = Vllm::default();
    let mut targets = Vec::<(Arc<dyn GenerationEngine>, u64)>::new();
    // Whoever typed the command would rather hear of an outage than wait it out.
    vllm.patience_s = 0.0;
    for url in to {
        if VllmServers::is_at(&url)? {
            vllm.urls.push(url);
        } else {
            let engine = ServedEngine::new(&url, api_key.clone())?;
            let version = engine.version()?.saturating_add(1);
            targets.push((Arc::new(engine), version));
        }
    }
    if via.is_some() && vllm.urls.is_empty() {
        return Err(input_error!(
            "`--via` applies only to vLLM, since `tidepool serve` is sent the weights; leave it out"
        ));
    }

    let mut run = Run::default();
    choose_model(&mut run, &model)?;
    run.devices.kind = DeviceKind::Cpu;
    run.policy.precision = Precision::F32;
    let policy = InferenceModel::resolve(run, library)?;
    let temporary_folder;
    if !vllm.urls.is_empty() {
        let requirements =
            Duty { model: &policy.run().policy.model, network: policy.network(), sampling: None, longest_sequence: 0 };
        let servers = VllmServers::connect(&vllm, api_key.as_deref(), &requirements)?;
        let parent = via.unwrap_or_else(std::env::temp_dir);
        temporary_folder = tempfile::Builder::new().prefix("tidepool-").tempdir_in(&parent).map_err(|error| {
            input_error!("cannot write to {}: {}; give `--via` another folder", parent.display(), error.kind())
        })?;
        targets.push((Arc::new(servers.through(&temporary_folder.path().join("weights"))?), 0));
    }
    let weights = policy.open_weights()?;
    for (engine, version) in targets {
        let address = engine.address();
        tidepool_torch::catch(|| send(&weights, policy.network(), engine, version))?;
        crate::output::print_result(&format!("{address}: the weights are now those of {model}"));
    }
    Ok(())
}

/// Sends `weights` to `engine`. Any adapter is added to the weights that it adapts.
fn send(weights: &WeightSource, network: &Network, engine: Arc<dyn GenerationEngine>, version: u64) -> Result<()> {
    let mut updater = WeightUpdater::new(engine)?;
    updater.init(None)?;
    let kind = updater.metadata().values().next().map_or(network.kind, |spec| spec.kind);
    let parameters = || network.architecture.parameters();
    let mut push =
        updater.begin(parameters().map(|one| (one.name, TensorSpec::new(kind, one.shape))).collect(), version)?;
    for parameter in parameters() {
        push.send([weights.read_merged(&parameter, network.lora.as_ref())?.to_kind(kind)])?;
    }
    updater.commit(push)
}
