//! An engine that a plugin registers. It uses only the public API, and samples from the twin.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tidepool::anyhow::{Context, Result, ensure};
use tidepool::tch::{self, Kind, Tensor};
use tidepool::updates::{
    Bucket, Completer, Completion, Ended, EngineConnection, EngineConnector, EngineRequirements, FinishReason,
    GenerationEngine, GenerationServer, Metadata, Probe, Reconciled, Request, Sampling, Staging, TensorSpec, probe_gap,
};
use tidepool::{InputError, Library, Setup};

use super::assert_on_policy;
use crate::support::{Trial, Twin};

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TwinConnector {
    max_tokens: usize,
    tolerance: f64,
}

impl Default for TwinConnector {
    fn default() -> Self {
        Self { max_tokens: 512, tolerance: 1e-4 }
    }
}

impl EngineConnector for TwinConnector {
    fn connect(&self, requirements: &EngineRequirements<'_>) -> Result<Box<dyn EngineConnection>> {
        ensure!(requirements.longest_sequence <= self.max_tokens, "the twin takes {} tokens", self.max_tokens);
        let folder = TempDir::new()?;
        fs::write(folder.path().join("config.json"), requirements.config_json())?;
        fs::copy(Path::new(requirements.model).join("tokenizer.json"), folder.path().join("tokenizer.json"))?;
        let state = State { folder, twin: None, next_probe: None, probe_gap: 0.0 };
        Ok(Box::new(TwinEngine {
            tensors: requirements.tensors(),
            vocabulary_size: requirements.vocabulary_size(),
            tolerance: self.tolerance,
            state: Arc::new(Mutex::new(state)),
        }))
    }
}

#[derive(Clone)]
struct TwinEngine {
    tensors: Metadata,
    vocabulary_size: usize,
    tolerance: f64,
    state: Arc<Mutex<State>>,
}

struct State {
    /// The twin is loaded from here after each push.
    folder: TempDir,
    twin: Option<Twin>,
    next_probe: Option<Probe>,
    probe_gap: f64,
}

impl GenerationEngine for TwinEngine {
    fn address(&self) -> String {
        "the twin".into()
    }

    fn metadata(&self) -> Result<Metadata> {
        Ok(self.tensors.clone())
    }

    fn begin(&self, _tensors: &[(String, TensorSpec)], _version: u64) -> Result<Box<dyn Staging>> {
        Ok(Box::new(TwinPush { engine: self.clone(), pieces: BTreeMap::new() }))
    }
}

impl GenerationServer for TwinEngine {
    fn expect(&self, probe: Probe) {
        self.state.lock().unwrap().next_probe = Some(probe);
    }

    /// It lives in the trainer's process, so it cannot lose its weights.
    fn reconcile(&self) -> Result<Reconciled> {
        Ok(Reconciled { reloads: 0, probe_gap: self.state.lock().unwrap().probe_gap })
    }

    fn completer(&self) -> Box<dyn Completer> {
        Box::new(TwinCompleter { engine: self.clone(), ended: Vec::new() })
    }

    fn stop_waiting(&self) {}
}

struct TwinPush {
    engine: TwinEngine,
    /// The parts of each flattened tensor that have come so far.
    pieces: BTreeMap<String, Vec<Tensor>>,
}

impl Staging for TwinPush {
    fn write(&mut self, bucket: &Bucket) -> Result<()> {
        let lengths = Vec::from_iter(bucket.pieces.iter().map(|(_, range)| range.end - range.start));
        for ((name, _), values) in bucket.pieces.iter().zip(bucket.values.split_with_sizes(lengths, 0)) {
            self.pieces.entry(name.clone()).or_default().push(values.copy());
        }
        Ok(())
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let whole = |(name, pieces): (&String, &Vec<Tensor>)| {
            (name.clone(), Tensor::cat(pieces, 0).reshape(&self.engine.tensors[name].shape))
        };
        let weights = Vec::from_iter(self.pieces.iter().map(whole));
        let mut state = self.engine.state.lock().unwrap();
        Tensor::write_safetensors(&weights, state.folder.path().join("model.safetensors"))?;
        let twin = Twin::load(state.folder.path());

        let probe = state.next_probe.take().context("the run gave no probe")?;
        let rows = tch::no_grad(|| twin.distributions(&probe.ids));
        let logprobs = probe.ids[1..].iter().zip(0..).map(|(&id, row)| rows.double_value(&[row, id.into()]) as f32);
        let gap = probe_gap(&probe, &Vec::from_iter(logprobs));
        ensure!(gap <= self.engine.tolerance, "the twin is {gap} from the trainer");
        state.probe_gap = gap;
        state.twin = Some(twin);
        Ok(())
    }
}

struct TwinCompleter {
    engine: TwinEngine,
    ended: Vec<Ended>,
}

impl Completer for TwinCompleter {
    fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) -> Result<()> {
        let state = self.engine.state.lock().unwrap();
        let twin = state.twin.as_ref().context("a request came before the first push")?;
        for member in 0..request.keys.len() {
            let completion = tch::no_grad(|| sample(twin, request, member, sampling));
            assert!(completion.ids.iter().all(|&id| (id as usize) < self.engine.vocabulary_size));
            self.ended.push(Ended { request: number, member, completion });
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.ended.is_empty()
    }

    fn collect(&mut self) -> Result<Vec<Ended>> {
        Ok(std::mem::take(&mut self.ended))
    }
}

/// Samples at temperature 1, with no filter.
fn sample(twin: &Twin, request: &Request, member: usize, sampling: &Sampling) -> Completion {
    let mut completion = Completion {
        ids: Vec::new(),
        logprobs: Vec::new(),
        total_entropy: 0.0,
        finish_reason: FinishReason::Length,
        routes: Default::default(),
    };
    for position in 0..sampling.max_new_tokens {
        let logprobs = twin.distributions(&[&request.prompt[..], &completion.ids].concat()).get(-1);
        let draw = request.keys[member].with(position as u64).uniform();
        let below_draw = logprobs.exp().cumsum(0, Kind::Double).le(f64::from(draw));
        let id = below_draw.sum(Kind::Int64).int64_value(&[]).min(logprobs.size()[0] - 1);
        completion.ids.push(id as u32);
        completion.logprobs.push(logprobs.double_value(&[id]) as f32);
        completion.total_entropy -= logprobs.exp().dot(&logprobs).double_value(&[]);
        if sampling.stops_at_last(&completion.ids) {
            completion.finish_reason = FinishReason::Stop;
            break;
        }
    }
    completion
}

fn register(library: &mut Library) {
    library.engines.register("twin", |connector: TwinConnector| Ok(Box::new(connector)));
}

/// Each step moves the model far enough that samples from any other version would show.
fn on_engine(engine: &str) -> Trial {
    let settings = ["steps=3", "policy.optimizer.lr=1e-2", "rollout.max_new_tokens=6"];
    Trial::new("llama").set_all(&settings).set(format!("rollout.engine={engine}"))
}

#[test]
fn a_run_trains_on_what_a_registered_engine_samples() {
    for lora in ["policy.lora=None", "policy.lora=(rank: 2)"] {
        let trial = on_engine(r#"(name: "twin")"#).set(lora);
        trial.run_with_library(register, |_| {}).unwrap();
        assert!(fs::read_to_string(trial.path("out/config.ron")).unwrap().contains("max_tokens: 512"));
        let outcome = trial.outcome();
        assert_on_policy(&outcome);
        // The twin rounds otherwise than the trainer, so a gap of 0 would mean that it was never asked.
        assert!(outcome.series("sync/probe_gap").iter().all(|&gap| gap > 0.0 && gap < 1e-4));
    }
}

#[test]
fn an_engine_that_fails_the_probe_stops_the_run_before_it_samples() {
    let trial = on_engine(r#"(name: "twin", args: (tolerance: 0.0))"#);
    let error = trial.run_with_library(register, |_| {}).unwrap_err();
    assert!(format!("{error:#}").contains("from the trainer"), "{error:#}");
    assert!(trial.outcome().rollouts.is_empty());
}

#[test]
fn a_bad_engine_setting_is_refused_before_the_run_has_a_folder() {
    let mut library = Library::default();
    register(&mut library);
    let twin = r#"(name: "twin")"#;
    for (trial, words) in [
        (on_engine(r#"(name: "twine")"#), "did you mean `twin`"),
        (on_engine(r#"(name: "vllm")"#), "a section of its own"),
        (on_engine(r#"(name: "twin", args: (tokens: 1))"#), "rollout.engine.args"),
        (on_engine(r#"(name: "twin", args: (max_tokens: 1))"#), "the twin takes 1 tokens"),
        (on_engine(twin).set(r#"algorithm=(name: "sft")"#), "given responses"),
    ] {
        let error = Setup::with_library(&trial.config(), Some(&trial.path("out")), &library).err().unwrap();
        assert!(InputError::caused(&error) && format!("{error:#}").contains(words), "{error:#}");
        assert!(!trial.path("out").exists());
    }
    on_engine(twin).set(r#"vllm.urls=["http://127.0.0.1:1"]"#).launch().said(2, &["remove one of the two"]);
    on_engine(twin).set("devices.generation_ranks=1").launch().said(2, &["would be idle"]);
}
