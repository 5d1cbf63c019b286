//! `tidepool push`: a model's weights to running servers.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use tidepool_config::{DeviceKind, Precision, Run, Vllm, input_error};
use tidepool_launch::{InferenceModel, Library};
use tidepool_model::{Network, WeightSource};
use tidepool_rollout::updates::{GenerationEngine, GenerationServer, Probe, TensorSpec, WeightUpdater};
use tidepool_serve::{CompletionRequest, Delta, ServedModel};
use tidepool_servers::{EngineRequirements, ServedEngine, VllmServers};

use crate::model_args::choose_model;

const PROBE_TOKENS: usize = 32;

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
    /// How far vLLM's log-probabilities may be from the model's own [default: that of `vllm.tolerance`]
    #[arg(long, value_name = "GAP", conflicts_with = "no_probe")]
    tolerance: Option<f64>,
    /// Do not run the model here, so that nothing checks that vLLM computes as it does
    #[arg(long)]
    no_probe: bool,
}

pub fn push(PushArgs { model, to, via, api_key, tolerance, no_probe }: PushArgs, library: &Library) -> Result<()> {
    if tolerance.is_some_and(|gap| !(gap > 0.0 && gap.is_finite())) {
        return Err(input_error!("`--tolerance` must be a number above 0"));
    }
    let api_key = api_key.or_else(|| std::env::var("TIDEPOOL_API_KEY").ok());
    let mut vllm = Vllm::default();
    let mut targets = Vec::<(Arc<dyn GenerationEngine>, u64)>::new();
    // Whoever typed the command would rather hear of an outage than wait it out.
    vllm.patience_s = 0.0;
    vllm.tolerance = tolerance;
    for url in to {
        if VllmServers::is_at(&url)? {
            vllm.urls.push(url);
        } else {
            let engine = ServedEngine::new(&url, api_key.clone())?;
            let version = engine.version()?.saturating_add(1);
            targets.push((Arc::new(engine), version));
        }
    }
    let vllm_options = [("--via", via.is_some()), ("--tolerance", tolerance.is_some()), ("--no-probe", no_probe)];
    if let Some((option, _)) = vllm_options.iter().find(|(_, is_given)| *is_given && vllm.urls.is_empty()) {
        return Err(input_error!(
            "`{option}` applies only to vLLM, since `tidepool serve` is sent the weights and checks them; leave it out"
        ));
    }

    let mut run = Run::default();
    let training = choose_model(&mut run, &model)?;
    if training.is_some_and(|training| !training.policy.freeze_vision_tower) {
        return Err(input_error!(
            "{model} has trained its vision tower, which a push does not send; start a server on it instead"
        ));
    }
    run.devices.kind = DeviceKind::Cpu;
    run.policy.precision = Precision::F32;
    run.policy.load_vision_tower = Some(false);
    let policy = InferenceModel::resolve(run.clone(), library)?;
    let temporary_folder;
    if !vllm.urls.is_empty() {
        let requirements = EngineRequirements::new(&policy.run().policy.model, policy.network());
        let servers = VllmServers::connect(&vllm, api_key.as_deref(), &requirements)?;
        let parent = via.unwrap_or_else(std::env::temp_dir);
        temporary_folder = tempfile::Builder::new().prefix("tidepool-").tempdir_in(&parent).map_err(|error| {
            input_error!("cannot write to {}: {}; give `--via` another folder", parent.display(), error.kind())
        })?;
        let engine = servers.into_engine(&temporary_folder.path().join("weights"))?;
        if !no_probe {
            let probe = InferenceModel::resolve(run, library).and_then(sample_probe).with_context(|| {
                format!("cannot run {model} here to check vLLM against it, which `--no-probe` does without")
            })?;
            engine.expect(probe);
        }
        targets.push((Arc::new(engine), 0));
    }
    let weights = policy.open_weights()?;
    for (engine, version) in targets {
        let address = engine.address();
        tidepool_torch::catch(|| send(&weights, policy.network(), engine, version))?;
        crate::output::print_result(&format!("{address}: the weights are now those of {model}"));
    }
    Ok(())
}

/// Samples a few tokens from `model`. Their log-probabilities show whether a server then holds it.
fn sample_probe(model: InferenceModel) -> Result<Probe> {
    let (ServedModel { service, .. }, engine_thread) = ServedModel::start(model, Some(PROBE_TOKENS))?;
    let sample = async move {
        let mut probe = Probe { ids: vec![0], logprobs: Vec::new() };
        let mut choices = service.submit(CompletionRequest {
            prompts: vec![probe.ids.clone().into()],
            count: 1,
            max_tokens: None,
            temperature: 1.0,
            top_p: 1.0,
            top_k: None,
            min_p: 0.0,
            alternatives: 0,
            seed: Some(0),
            stop_ids: Vec::new(),
            stop: Vec::new(),
            continues_text: true,
        })?;
        while let Some(Delta { draw, .. }) = choices.next().await? {
            probe.ids.push(draw.token);
            probe.logprobs.push(draw.logprob);
        }
        Ok(probe)
    };
    let probe = tokio::runtime::Builder::new_current_thread().build()?.block_on(sample);
    engine_thread.join().and(probe)
}

/// Sends `weights` to `engine`. Any adapter is added to the weights that it adapts.
fn send(weights: &WeightSource, network: &Network, engine: Arc<dyn GenerationEngine>, version: u64) -> Result<()> {
    let mut updater = WeightUpdater::new(engine)?;
    updater.init(None)?;
    let kind = updater.metadata().values().next().map_or(network.kind, |spec| spec.kind);
    let parameters = || network.architecture.parameters();
    let mut push =
        updater.begin(parameters().map(|one| (one.name, TensorSpec::new(kind, one.shape))).collect(), version)?;
    for weight in weights.read_merged(parameters(), Some(network)) {
        push.send([weight?.to_kind(kind)])?;
    }
    updater.commit(push)
}
