//! Agreement with transformers and PyTorch. `./x fixtures` regenerates the expected values.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};
use tch::Tensor;
use tidepool_config::Optimizer;
use tidepool_hub::ModelSource;
use tidepool_tokenizer::{Prompt, Tokenizer};
use tidepool_torch::AdamW;

use crate::support::*;

const TOLERANCE: f64 = 1e-4;
/// The expected values have every element of a tensor that has no more than this.
const MOST_KEPT_WHOLE: usize = 7;

#[derive(Deserialize)]
pub struct Expected {
    pub model: String,
    revision: Option<String>,
    /// The tensors hold every element at this interval.
    stride: i64,
    prompts: Vec<ExpectedPrompt>,
    temperature: f64,
    optimizer: Optimizer,
    pub rollouts: Vec<Rollout>,
    updates: Vec<ExpectedUpdate>,
    #[serde(skip)]
    tensors: Vec<(String, Tensor)>,
}

#[derive(Deserialize)]
struct ExpectedPrompt {
    prompt: Prompt,
    chat: bool,
    chat_template_args: Map<String, Value>,
    chat_template: Option<String>,
    ids: Vec<u32>,
}

#[derive(Deserialize)]
struct ExpectedUpdate {
    loss: f64,
    grad_norm: f64,
}

/// The elements of each of `tensors` that expected values with this `stride` have.
pub fn strided(tensors: &Tensors, stride: i64) -> Tensors {
    let elements_of = |tensor: &Tensor| {
        let stride = if tensor.numel() <= MOST_KEPT_WHOLE { 1 } else { stride };
        tensor.flatten(0, -1).slice(0, 0, None, stride).copy()
    };
    tensors.iter().map(|(name, tensor)| (name.clone(), elements_of(tensor))).collect()
}

impl Expected {
    fn read(folder: &Path, name: &str) -> Self {
        let tensors = Tensor::read_safetensors(folder.join(format!("{name}.safetensors"))).unwrap();
        Self { tensors, ..read_json(folder.join(format!("{name}.json"))) }
    }

    fn of_tiny_models() -> [Self; 4] {
        MODELS.map(Self::of_fixture)
    }

    pub fn of_fixture(name: &str) -> Self {
        Self::read(&fixture("expected"), name)
    }

    /// `TIDEPOOL_EXPECTED` names a folder of values to use instead, such as ones with a stride of 1.
    fn of_smollm2() -> Self {
        Self::read(&std::env::var_os("TIDEPOOL_EXPECTED").map_or_else(|| fixture("expected"), PathBuf::from), "smollm2")
    }

    pub fn trial(&self) -> Trial {
        let Optimizer { lr, betas, eps, weight_decay, clip_grad_norm, .. } = self.optimizer;
        let trial = match &self.revision {
            Some(revision) => Trial::new(MODELS[0])
                .set(format!("policy.model={}", self.model))
                .set(format!("policy.revision={revision:?}")),
            None => Trial::new(&self.model),
        };
        trial.set(format!("rollout.temperature={}", self.temperature)).set(format!("steps={}", self.updates.len())).set(format!(
            "policy.optimizer=(lr: {lr:?}, betas: {betas:?}, eps: {eps:?}, weight_decay: {weight_decay:?}, clip_grad_norm: {clip_grad_norm:?})"
        ))
    }

    fn source(&self) -> ModelSource {
        ModelSource::open(&self.trial().config().run.policy.model, self.revision.as_deref()).unwrap()
    }

    fn folder(&self) -> PathBuf {
        self.source().weight_files().unwrap()[0].parent().unwrap().into()
    }

    pub fn tensors(&self, kind: &str, update: usize) -> Tensors {
        let prefix = format!("{kind}.{update}.");
        self.tensors
            .iter()
            .filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?.into(), tensor.shallow_clone())))
            .collect()
    }

    pub fn sample(&self, tensors: &Tensors) -> Tensors {
        strided(tensors, self.stride)
    }

    fn assert_close(&self, what: &str, error: f64) {
        eprintln!("{}: {what}: {error:.1e}", self.model);
        assert!(error < TOLERANCE, "{}: {what} is off by {error:e}", self.model);
    }

    fn check_prompt_ids(&self) {
        assert!(self.prompts.len() >= 3);
        for case in &self.prompts {
            let trial =
                case.chat_template.iter().fold(self.trial(), |trial, text| trial.set_file("data.chat_template", text));
            let mut data = trial.config().run.data;
            data.chat = case.chat;
            data.chat_template_args = case.chat_template_args.clone();
            if self.model == "llama_tied" && case.chat_template.is_none() {
                // It has no template of its own. transformers ignores arguments to none, and we refuse them.
                data.chat_template_args.clear();
            }
            let ids = Tokenizer::load(&self.source(), &data).unwrap().encode_prompt(&case.prompt).unwrap();
            assert_eq!(ids, case.ids, "{}: {:?}", self.model, case.prompt);
        }
    }

    fn check_logprobs(&self) {
        // An entropy bonus makes every completion run.
        let trial = self.trial().set_all(&["steps=1", "algorithm.entropy_loss.args.entropy_coef=1"]);
        let (replayed, _) = trial.replay(&self.rollouts);
        self.assert_close("the trainer's log-probabilities", replayed.largest_gap(&self.rollouts).into());

        let twin = Twin::load(&self.folder());
        self.assert_close("the twin's log-probabilities", twin.largest_gap(&self.rollouts, self.temperature).into());
        let sampled = self.trial().set("steps=1").run().rollouts_of(1);
        self.assert_close("the sampler's log-probabilities", twin.largest_gap(&sampled, self.temperature).into());
    }

    /// Returns the error of the weights' whole change, from rollouts to the last update.
    fn check_training(&self) -> f64 {
        let (replayed, outcome) = self.trial().replay(&self.rollouts);
        let mut ours = Vec::new();
        for (index, update) in self.updates.iter().enumerate() {
            let gradients = self.sample(&replayed.gradients[index]);
            let norm = outcome.metric(index + 1, "train/grad_norm");
            self.assert_close("the loss", (outcome.metric(index + 1, "train/loss") / update.loss - 1.0).abs());
            self.assert_close("the norm", (norm / update.grad_norm - 1.0).abs());
            self.assert_close("the gradient", relative_error(&gradients, &self.tensors("grad", index)));
            ours.push((gradients, norm));
        }
        let moved = difference(&self.sample(&outcome.weights()), &self.sample(&read_weights(&self.folder())));
        self.assert_close("the update from its own gradients", relative_error(&moved, &self.adamw(&ours)));
        relative_error(&moved, &self.tensors("delta", self.updates.len() - 1))
    }

    /// On PyTorch's own gradients, so that nothing but the optimizer can differ.
    fn check_adamw(&self) {
        let theirs =
            self.updates.iter().enumerate().map(|(index, update)| (self.tensors("grad", index), update.grad_norm));
        let moved = self.adamw(&theirs.collect::<Vec<_>>());
        self.assert_close("AdamW alone", relative_error(&moved, &self.tensors("delta", self.updates.len() - 1)));
    }

    /// How far the weights move, given each update's gradients and their norm.
    fn adamw(&self, updates: &[(Tensors, f64)]) -> Tensors {
        let Optimizer { lr, betas, eps, weight_decay, clip_grad_norm, .. } = self.optimizer;
        let initial = self.sample(&read_weights(&self.folder()));
        let mut trained = Tensors::new();
        for (name, weight) in &initial {
            let mut weight = weight.copy();
            let mut moments = [(); 2].map(|()| weight.zeros_like());
            for (index, (gradients, norm)) in updates.iter().enumerate() {
                let number = index as f64 + 1.0;
                let gradient_scale = (clip_grad_norm / (norm + 1e-6)).min(1.0);
                let update = AdamW { lr: lr.unwrap(), betas, eps, weight_decay, number, gradient_scale };
                update.apply(&mut weight, &gradients[name].copy(), &mut moments);
            }
            trained.insert(name.clone(), weight);
        }
        difference(&trained, &initial)
    }
}

#[test]
fn prompt_ids_equal_those_of_transformers() {
    Expected::of_tiny_models().iter().for_each(Expected::check_prompt_ids);
}

#[test]
fn logprobs_equal_those_of_transformers() {
    Expected::of_tiny_models().iter().for_each(Expected::check_logprobs);
}

#[test]
fn gradients_and_updates_equal_those_of_pytorch() {
    for expected in Expected::of_tiny_models() {
        expected.assert_close("the update, end to end", expected.check_training());
    }
}

#[test]
fn gradients_on_the_mock_gpu_equal_those_of_pytorch() {
    FakeGpu::mock().run_test(|| {
        for expected in Expected::of_tiny_models() {
            for (precision, tolerance) in [("F32", TOLERANCE), ("Bf16", 0.03)] {
                let trial = expected.trial().set_all(&["devices.kind=Cuda", "steps=1"]);
                let (replayed, _) = trial.set(format!("policy.precision={precision}")).replay(&expected.rollouts);
                let error = relative_error(&expected.sample(&replayed.gradients[0]), &expected.tensors("grad", 0));
                eprintln!("{}: the gradient in {precision}: {error:.1e}", expected.model);
                assert!(error < tolerance, "{}: the gradient in {precision} is off by {error:e}", expected.model);
            }
        }
    });
}

#[test]
fn adamw_equals_that_of_pytorch() {
    Expected::of_tiny_models().iter().for_each(Expected::check_adamw);
}

#[test]
fn rope_frequencies_equal_those_of_transformers() {
    #[derive(Deserialize)]
    struct Case {
        config: Value,
        inverse_frequencies: Vec<f32>,
        attention_factor: f64,
    }
    for case in read_json::<Vec<Case>>(fixture("expected/rope.json")) {
        let rope = architecture(&case.config, &Map::new()).unwrap().ropes.remove(0);
        let ratios: Vec<_> = rope
            .inverse_frequencies
            .iter()
            .zip(&case.inverse_frequencies)
            .map(|(ours, theirs)| ours / theirs)
            .collect();
        assert!(largest_gap(&ratios, &vec![1.0; case.inverse_frequencies.len()]) < 1e-6, "{}: {ratios:?}", case.config);
        assert!((rope.attention_factor - case.attention_factor).abs() < 1e-9, "{}", case.config);
    }
}

#[test]
#[ignore = "downloads SmolLM2; run it with ./x parity"]
fn smollm2_agrees_with_transformers_and_pytorch() {
    let expected = Expected::of_smollm2();
    expected.check_prompt_ids();
    expected.check_logprobs();
    expected.check_adamw();
    // This one figure misses the tolerance, as PyTorch does against itself. docs/testing.md says why.
    let error = expected.check_training();
    eprintln!("{}: the update, end to end: {error:.1e}", expected.model);
    assert!(error < 1e-3, "the update is further off than rounding explains");
}
