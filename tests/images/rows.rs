//! The ways in which rows hold images, and what is said of those that cannot be used.

use std::fs;
use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, RecordBatch, StringArray, StructArray};
use parquet::arrow::ArrowWriter;
use serde_json::{Value, json};
use tidepool_testing::assert_mentions;

use super::{data_url, grpo, lines, picture};
use crate::support::*;

const QUESTION: &str = "What is it?";

fn with_rows(rows: &[Value]) -> Trial {
    let trial = grpo("qwen3_vl").set_all(&["steps=1", "rollout.prompts_per_step=1"]);
    fs::copy(picture("odd.png"), trial.path("beside.png")).unwrap();
    trial.set_file("data.train", &lines(rows))
}

fn user(content: Value) -> Value {
    json!([{"role": "user", "content": content}])
}

/// What the policy read, and what it made of that.
fn first_rollout(trial: Trial) -> [Value; 3] {
    let outcome = trial.run();
    ["prompt_ids", "images", "logprobs"].map(|key| outcome.rollouts[0][key].clone())
}

fn preview(trial: &Trial) -> String {
    fs::write(trial.path("whole.ron"), trial.config().run.to_ron().unwrap()).unwrap();
    trial.tidepool("preview whole.ron").succeeded().stdout
}

#[test]
fn every_layout_gives_the_same_prompt() {
    let path = picture("odd.png");
    let url = data_url("odd.png");
    let question = json!({"type": "text", "text": QUESTION});
    let marked = format!("<image>{QUESTION}");
    let expected = first_rollout(with_rows(&[json!({"prompt": QUESTION, "image": path})]));
    assert_eq!(expected[1].as_array().unwrap().len(), 1);

    let layouts = [
        json!({"prompt": QUESTION, "image": "beside.png"}),
        json!({"prompt": QUESTION, "Image": url}),
        json!({"prompt": QUESTION, "images": [format!("file://{}", path.display())], "image": null}),
        json!({"prompt": QUESTION, "images": json!([path]).to_string()}),
        // TRL
        json!({"prompt": user(QUESTION.into()), "images": [{"bytes": null, "path": path}]}),
        json!({"prompt": user(json!([{"type": "image", "text": null}, question])), "images": [path]}),
        // verl
        json!({"prompt": user(marked.clone().into()), "images": [{"image": path}]}),
        // LLaVA
        json!({"conversations": [{"from": "human", "value": marked}], "image": path}),
        json!({"conversations": [{"from": "human", "value": [{"type": "image", "path": path}, question]}]}),
        // transformers and OpenAI
        json!({"prompt": user(json!([{"type": "image", "path": path}, question]))}),
        json!({"prompt": user(json!([{"type": "image", "image": path}, question])), "image": path}),
        json!({"prompt": user(json!([{"type": "image_url", "image_url": {"url": url}}, question]))}),
    ];
    for row in layouts {
        assert_eq!(first_rollout(with_rows(std::slice::from_ref(&row))), expected, "{row}");
    }
    let renamed = with_rows(&[json!({"prompt": QUESTION, "photo": path})]).set("data.image_column=photo");
    assert_eq!(first_rollout(renamed), expected);
    let in_part = user(json!([{"type": "image", "path": path}, {"type": "text", "text": "it"}]));
    let templated = with_rows(&[json!({"prompt": in_part})]).set("data.prompt_template=\"What is {{ prompt }}?\"");
    assert_eq!(first_rollout(templated), expected);

    let bytes: ArrayRef = Arc::new(BinaryArray::from(vec![&fs::read(&path).unwrap()[..]]));
    let name: ArrayRef = Arc::new(StringArray::from(vec!["gone.png"]));
    let image_type = StructArray::try_from(vec![("bytes", bytes.clone()), ("path", name)]).unwrap();
    for column in [bytes, Arc::new(image_type)] {
        let prompts: ArrayRef = Arc::new(StringArray::from(vec![QUESTION]));
        let batch = RecordBatch::try_from_iter([("prompt", prompts), ("image", column)]).unwrap();
        let trial = with_rows(&[]);
        let file = trial.path("rows.parquet");
        let mut writer = ArrowWriter::try_new(fs::File::create(&file).unwrap(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        writer.close().unwrap();
        assert_eq!(first_rollout(trial.set(format!("data.train={}", file.display()))), expected);
    }
}

#[test]
fn an_image_that_cannot_be_used_is_refused_with_its_row() {
    let png = fs::read(picture("first.png")).unwrap();
    // A BMP has no checksum, so its header can claim any size.
    let mut bomb = fs::read(picture("tall.bmp")).unwrap();
    bomb[18..26].copy_from_slice(&[30_000_u32.to_le_bytes(); 2].concat());
    let cases = [
        (json!("gone.png"), "cannot read"),
        (json!("text.png"), "not a PNG"),
        (json!("cut.png"), "cannot be decoded"),
        (json!("bomb.bmp"), "30000 x 30000 pixels"),
        (json!("thread.png"), "65535 on a side"),
        (json!("large.png"), "limit of 32 MiB"),
        (json!("folder.png"), "is not a file"),
        (json!("https://example.invalid/cat.png"), "no image is fetched"),
        (json!("data:image/png;base64,?"), "not valid base64"),
        (json!(["beside.png", 7]), "image 2"),
    ];
    for (image, cause) in cases {
        let trial = with_rows(&[json!({"prompt": QUESTION}), json!({"prompt": QUESTION, "image": image})]);
        fs::write(trial.path("text.png"), "a picture").unwrap();
        fs::write(trial.path("cut.png"), &png[..png.len() / 2]).unwrap();
        fs::write(trial.path("bomb.bmp"), &bomb).unwrap();
        fs::copy(picture("too_long.png"), trial.path("thread.png")).unwrap();
        fs::File::create(trial.path("large.png")).unwrap().set_len(33 << 20).unwrap();
        fs::create_dir(trial.path("folder.png")).unwrap();
        assert_mentions(&trial.refusal(), &["data.train:2", cause]);
    }
    let miscounted = with_rows(&[json!({"prompt": "<image> or <image>?", "image": "beside.png"})]);
    assert_mentions(&miscounted.refusal(), &["data.train:1", "a place for 2 image(s)"]);
    let spelt_out = with_rows(&[json!({"prompt": "Is <|image_pad|> a token?", "image": "beside.png"})]);
    assert_mentions(&spelt_out.refusal(), &["data.train:1", "remove it from the text"]);
}

#[test]
fn images_are_never_dropped_unless_the_config_says_so() {
    let rows = [json!({"prompt": QUESTION, "image": "beside.png"})];
    let text_model = || with_rows(&rows).set(format!("policy.model={}", model_folder("qwen2").display()));
    assert_mentions(&text_model().refusal(), &["has no vision tower", "data.image_column"]);
    assert!(first_rollout(text_model().set("data.image_column=\"\""))[1].is_null());
    let with_place = [
        json!({"prompt": user(json!([{"type": "image"}, {"type": "text", "text": QUESTION}])), "image": "beside.png"}),
    ];
    assert!(first_rollout(with_rows(&with_place).set("data.image_column=\"\""))[1].is_null());
    assert_mentions(&with_rows(&rows).set("policy.load_vision_tower=false").refusal(), &["the data has images"]);

    // A data set of programming tasks names a container so.
    assert!(first_rollout(with_rows(&[json!({"prompt": QUESTION, "image": "python:3.12-slim"})]))[1].is_null());
}

#[test]
fn truncation_moves_an_image_and_never_cuts_one() {
    let rows = [
        json!({"prompt": format!("<image>{}", "Add 1. ".repeat(20)), "image": picture("first.png")}),
        json!({"prompt": format!("{}<image>", "Add 1. ".repeat(20)), "image": picture("second.png")}),
    ];
    let outcome = with_rows(&rows).set_all(&["data.overlong=Truncate", "data.max_prompt_tokens=40"]).run();
    let logged = fs::read(outcome.folder.join(outcome.rollouts[0]["images"][0].as_str().unwrap())).unwrap();
    assert_eq!(logged, fs::read(picture("second.png")).unwrap());

    let rollout = &outcome.rollouts_of(1)[0];
    assert_eq!(rollout.prompt_ids.len(), 40);
    crate::families::assert_sampler_agrees(&outcome, 1.0001);
}

#[test]
fn a_preview_shows_where_an_image_goes_and_how_many_tokens_it_takes() {
    let rows = [json!({"prompt": "Is <image> round?", "image": picture("first.png")})];
    let [prompt_ids, ..] = first_rollout(with_rows(&rows));
    let shown = preview(&with_rows(&rows));
    let length = format!("{} tokens", prompt_ids.as_array().unwrap().len());
    assert_mentions(&shown, &[&length, "Is <|vision_start|>⟦<|image_pad|> × ", "⟧<|vision_end|> round?"]);
}

#[test]
fn rows_that_differ_only_in_their_picture_are_held_out_one_by_one() {
    let pictures = ["first.png", "second.png", "odd.png", "wide.png"];
    let rows =
        ["How many?", "How few?"].map(|prompt| pictures.map(|name| json!({"prompt": prompt, "image": picture(name)})));
    let shown = preview(&with_rows(rows.as_flattened()).set("data.eval_fraction=0.25"));
    assert_mentions(&shown, &["6, of which 6 are used", "2, of which 2 are used"]);
}
