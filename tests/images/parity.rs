//! Agreement with transformers' processors and models. `./x fixtures` regenerates the expected values.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use tch::{Kind, Tensor};
use tidepool::api::images::Image;
use tidepool_launch::InferenceModel;
use tidepool_tokenizer::Prompt;

use super::{TOLERANCE, TRAINED_TOWER, VISION_MODELS, grpo, is_of_tower, lines, picture, sft};
use crate::families::assert_sampler_agrees;
use crate::parity::strided;
use crate::support::*;

/// In 8-bit values. Each of a resizing's two passes may round the other way.
const MOST_PIXEL_GAP: f64 = 2.0;
/// JPEG leaves the rounding of its transform and of its colours to the decoder.
const MOST_JPEG_GAP: f64 = 6.0;

#[derive(Deserialize)]
struct Expected {
    stride: i64,
    /// By picture.
    prompt_ids: BTreeMap<String, Vec<u32>>,
    rollouts: Vec<Rollout>,
    #[serde(skip)]
    tensors: Tensors,
}

impl Expected {
    fn of(model: &str) -> Self {
        let tensors = Tensor::read_safetensors(fixture(&format!("expected/{model}_images.safetensors"))).unwrap();
        Self { tensors: tensors.into_iter().collect(), ..read_json(fixture(&format!("expected/{model}_images.json"))) }
    }

    fn gradients(&self) -> Tensors {
        let named = |(name, tensor): (&String, &Tensor)| Some((name.strip_prefix("grad.")?.into(), tensor.copy()));
        self.tensors.iter().filter_map(named).collect()
    }

    /// Fails unless `replayed` has the log-probabilities, and the gradient of each tensor that `is_trained`.
    fn assert_like(&self, model: &str, replayed: &Replayed, is_trained: impl Fn(&str) -> bool) {
        let gap = replayed.largest_gap(&self.rollouts);
        assert!(f64::from(gap) < TOLERANCE, "{model}: a log-probability is off by {gap:e}");

        let ours = strided(&replayed.gradients[0], self.stride);
        let mut theirs = self.gradients();
        theirs.retain(|name, _| is_trained(name));
        assert!(ours.keys().eq(theirs.keys()), "{model}: {:?}", ours.keys());
        let mut worst: f64 = 0.0;
        for (name, gradient) in &theirs {
            // Without a rope, softmax cancels a bias of the keys, whose gradient is then rounding alone.
            let size = if name.contains("vision_model") && name.ends_with("k_proj.bias") { 1e-2 } else { 1e-30 };
            let error = (&ours[name] - gradient).norm().double_value(&[]) / gradient.norm().double_value(&[]).max(size);
            assert!(error < TOLERANCE, "{model}: the gradient of {name} is off by {error:e}");
            worst = worst.max(error);
        }
        eprintln!("{model}: log-probabilities {gap:.1e}, the worst tensor's gradient {worst:.1e}");
    }
}

fn resolve(trial: &Trial) -> InferenceModel {
    InferenceModel::resolve(trial.config().run, &tidepool::Library::default()).unwrap()
}

/// Fails unless the processor of `model` makes `expected` [tiles, height, width, 3] of the picture `name`.
fn assert_same_pixels(model: &InferenceModel, name: &str, expected: &Tensor) {
    let processor = model.network().image_processor.as_ref().unwrap();
    let tiles = processor.tiles(&Image::open(&picture(name)).unwrap()).unwrap();
    let size = [tiles.len(), tiles[0].size.height, tiles[0].size.width, 3].map(|side| side as i64);
    assert_eq!(expected.size(), size, "{name}");
    let ours = Tensor::from_slice(&Vec::from_iter(tiles.into_iter().flat_map(|tile| tile.rgb))).view(size);
    let largest = (ours.to_kind(Kind::Float) - expected.to_kind(Kind::Float)).abs().max().double_value(&[]);
    eprintln!("{}, {name}: off by {largest} at most", model.network().architecture.model_type);
    assert!(largest <= if name.ends_with(".jpg") { MOST_JPEG_GAP } else { MOST_PIXEL_GAP }, "{name}: {largest}");
}

#[test]
fn ids_equal_the_processors_and_pixels_agree_for_odd_grey_transparent_and_turned_pictures() {
    let content = json!([{"type": "image"}, {"type": "text", "text": "What is it?"}]);
    let prompt = Prompt::Messages(vec![json!({"role": "user", "content": content})]);
    for model in VISION_MODELS {
        let expected = Expected::of(model);
        let resolved = resolve(&Trial::new(model));
        let tokenizer = resolved.tokenizer().unwrap();
        assert_eq!(expected.prompt_ids.len(), 8);
        for (name, expected_ids) in &expected.prompt_ids {
            let images = [Image::open(&picture(name)).unwrap()];
            let (ids, _) = tokenizer.place_images(tokenizer.encode_prompt(&prompt).unwrap(), &images).unwrap();
            assert_eq!(&ids, expected_ids, "{model}: {name}");
            assert_same_pixels(&resolved, name, &expected.tensors[&format!("pixels.{name}")]);
        }
    }
}

#[test]
fn the_lanczos_filter_is_pillows() {
    let trial = Trial::of_copy("idefics3");
    let mut settings: serde_json::Value = read_json(trial.path("model/preprocessor_config.json"));
    settings["resample"] = 1.into();
    std::fs::write(trial.path("model/preprocessor_config.json"), settings.to_string()).unwrap();
    let resolved = resolve(&trial);
    let tensors = Expected::of("idefics3").tensors;
    let cases =
        Vec::from_iter(tensors.iter().filter_map(|(key, pixels)| Some((key.strip_prefix("lanczos.")?, pixels))));
    assert_eq!(cases.len(), 7);
    cases.into_iter().for_each(|(name, pixels)| assert_same_pixels(&resolved, name, pixels));
}

#[test]
fn logprobs_and_gradients_are_those_of_transformers_the_encoders_too() {
    for model in VISION_MODELS {
        let expected = Expected::of(model);
        expected.assert_like(model, &sft(model).record().0, |name| !is_of_tower(name));
        let (in_one_tree, _) = sft(model).set(TRAINED_TOWER).record();
        expected.assert_like(model, &in_one_tree, |_| true);
        let apart = ["train.micro_batch_rows=1", "train.recompute=true", TRAINED_TOWER];
        expected.assert_like(model, &sft(model).set_all(&apart).record().0, |_| true);

        // The first and the third demonstration share a picture and its tokens. The second has the same ids.
        let [batch] = &in_one_tree.micro_batches[..] else { panic!("the rows fit one micro-batch") };
        let path_of = |row: usize| {
            let reply = &expected.rollouts[row].completion_ids;
            &batch.tree.paths[batch.samples().position(|sample| sample.response == *reply).unwrap()]
        };
        let last_of_prompt = expected.rollouts[0].prompt_ids.len() - 1;
        assert_eq!(expected.rollouts[0].prompt_ids, expected.rollouts[1].prompt_ids);
        assert_eq!(path_of(0)[last_of_prompt], path_of(2)[last_of_prompt]);
        assert_ne!(path_of(0)[last_of_prompt], path_of(1)[last_of_prompt]);
    }
}

#[test]
fn the_mock_gpu_gives_them_too_and_is_close_in_bf16() {
    FakeGpu::mock().run_test(|| {
        for model in ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5_vision"] {
            let expected = Expected::of(model);
            let on_gpu = || sft(model).set_all(&["devices.kind=Cuda", TRAINED_TOWER]);
            expected.assert_like(model, &on_gpu().record().0, |_| true);

            let (in_bf16, _) = on_gpu().set("policy.precision=Bf16").record();
            let error = relative_error(&strided(&in_bf16.gradients[0], expected.stride), &expected.gradients());
            assert!(error < 0.05, "{model}: the gradient is off by {error:e}");
        }
    });
}

/// A run of `model` that asks one question about each of these pictures.
fn asking_about(model: &str, pictures: &[&str]) -> Trial {
    let row = |name: &&str| json!({"prompt": "What do you see?", "image": picture(name)});
    let trial = grpo(model).set_file("data.train", &lines(&Vec::from_iter(pictures.iter().map(row))));
    trial.set(format!("rollout.prompts_per_step={}", pictures.len()))
}

#[test]
#[ignore = "needs transformers and PEFT; run it with ./x parity"]
fn transformers_and_peft_load_exports_whose_tower_was_trained() {
    for model in ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5_vision"] {
        for lora in ["policy.lora=None", "policy.lora=(rank: 2)"] {
            let trial = || asking_about(model, &["odd.png"]).set_all(&[lora, TRAINED_TOWER, "policy.optimizer.lr=0.5"]);
            let (shorter, longer) = (trial().set("steps=1").run(), trial().run());
            let paths = [shorter.folder.join("model"), longer.folder.join("rollouts.jsonl")];
            let [export, rollouts] = paths.each_ref().map(|path| path.to_str().unwrap());
            trial().python("check_images.py", &[export, rollouts, "1e-4", "torchvision"]);
        }
    }
}

#[test]
#[ignore = "downloads SmolVLM and needs transformers; run it with ./x parity"]
fn smolvlm_gives_the_logprobs_of_transformers_from_the_file_on() {
    const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";
    let trial = asking_about("idefics3", &["odd.png", "transparent.png", "turned.jpg"]);
    let trial = trial.set(format!("policy.model={SMOLVLM}")).set_all(&[
        "steps=1",
        "rollout=(prompts_per_step: 3, completions_per_prompt: 2, max_new_tokens: 24)",
        "train=()",
        "devices.threads=None",
        "checkpoint.at_end=false",
    ]);
    trial.launch().succeeded();
    trial.python("check_images.py", &[SMOLVLM, "out/rollouts.jsonl", "0.05", "pil"]);
    assert_sampler_agrees(&trial.outcome(), 1.0 + TOLERANCE);
}
