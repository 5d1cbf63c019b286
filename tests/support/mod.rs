//! What the tests share.

mod budget;
mod gpu;
mod process;
mod replay;
mod server;
mod trial;
mod twin;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use budget::{plan, with_budget, with_least_budget};
pub use gpu::{FakeGpu, RACE};
pub use process::{Ended, eventually, in_own_process, peer_python, python_file, torch_path, with_torch_in_python};
use proptest::test_runner::{Config, RngSeed};
pub use replay::{Replayed, Rollout, micro_batches};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
pub use server::Server;
use tch::{Kind, Tensor};
use tidepool_model::{Architecture, Output};
pub use trial::{Outcome, Trial};
pub use twin::Twin;

pub const KL_LOSS: &str = "algorithm.kl_loss=(name: \"k3\", args: (kl_coef: 0.1))";
pub const MODELS: [&str; 4] = ["llama", "llama_tied", "qwen2", "qwen3"];

/// Tensors by their Hugging Face names.
pub type Tensors = BTreeMap<String, Tensor>;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path).canonicalize().unwrap()
}

pub fn model_folder(name: &str) -> PathBuf {
    fixture(&format!("models/{name}"))
}

/// The architecture of a model of a built-in family that gives logits.
pub fn architecture(config: &Value, overrides: &Map<String, Value>) -> anyhow::Result<Architecture> {
    tidepool::Library::default().families.parse(Output::Tokens, config, overrides)
}

pub fn copy_folder(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &target)
        } else {
            std::fs::copy(entry.path(), target).map(drop).unwrap()
        }
    }
}

pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> T {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Every tensor of a model folder, in f32, read by tch and not by the code under test.
pub fn read_weights(folder: &Path) -> Tensors {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    let tensors = files.flat_map(|path| Tensor::read_safetensors(path).unwrap());
    tensors.map(|(name, tensor)| (name, tensor.to_kind(Kind::Float))).collect()
}

pub fn difference(after: &Tensors, before: &Tensors) -> Tensors {
    after.iter().map(|(name, tensor)| (name.clone(), tensor.to_kind(Kind::Double) - &before[name])).collect()
}

/// The L2 norm of the error over all tensors, relative to that of `expected`.
pub fn relative_error(actual: &Tensors, expected: &Tensors) -> f64 {
    assert!(actual.keys().eq(expected.keys()));
    let norm = |tensors: &Tensors| {
        tensors.values().map(|tensor| tensor.to_kind(Kind::Double).norm().double_value(&[]).powi(2)).sum::<f64>().sqrt()
    };
    norm(&difference(actual, expected)) / norm(expected)
}

/// The largest absolute difference. NaN counts as infinite.
pub fn largest_gap(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let gaps = actual.iter().zip(expected).map(|(a, b)| (a - b).abs());
    gaps.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap }).fold(0.0, f32::max)
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, max_shrink_iters: 64, ..Config::default() }
}
