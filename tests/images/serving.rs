//! Images in `tidepool serve`.

use serde_json::{Value, json};

use super::{TOLERANCE, TRAINED_TOWER, data_url, grpo, lines, picture};
use crate::support::*;

const ROUTE: &str = "chat/completions";

fn request(url: &str) -> Value {
    let content = json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]);
    json!({"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 6, "logprobs": true})
}

fn logprobs(server: &Server, name: &str) -> Vec<f32> {
    let choice = server.choice(ROUTE, &request(&data_url(name)));
    let tokens = choice["logprobs"]["content"].as_array().unwrap().iter();
    tokens.map(|token| token["logprob"].as_f64().unwrap() as f32).collect()
}

#[test]
fn each_picture_gets_the_answer_that_a_run_gives_it_whatever_the_cache_holds() {
    for model in ["idefics3", "qwen3_5_vision"] {
        let rows = ["first.png", "second.png"].map(|name| json!({"prompt": "What is it?", "image": picture(name)}));
        let trial = grpo(model).set_file("data.eval", &lines(&rows)).set("eval.max_new_tokens=6");
        let settings = String::from_iter(
            trial.overrides.iter().filter(|one| !one.contains(' ')).map(|one| format!(" --set {one}")),
        );
        trial.tidepool(&format!("eval config.ron --save greedy.jsonl{settings}")).succeeded();
        let greedy = std::fs::read_to_string(trial.path("greedy.jsonl")).unwrap();
        let expected =
            Vec::from_iter(greedy.lines().map(|line| serde_json::from_str::<Rollout>(line).unwrap().logprobs));
        assert!((expected[0][0] - expected[1][0]).abs() > 0.01, "{expected:?}");

        let server = Server::start(&model_folder(model), &[]);
        for (name, row) in [("first.png", 0), ("second.png", 1), ("first.png", 0)] {
            assert!(f64::from(largest_gap(&logprobs(&server, name), &expected[row])) < TOLERANCE, "{model}: {name}");
        }
    }
}

#[test]
fn a_bad_image_is_refused_and_the_server_goes_on() {
    let refusal = |server: &Server, url: &str| {
        let reply = server.request(ROUTE, &request(url)).send().unwrap();
        assert_eq!(reply.status(), 400);
        reply.text().unwrap()
    };
    let server = Server::start(&model_folder("qwen2_5_vl"), &[]);
    let url = data_url("first.png");
    assert!(refusal(&server, "https://example.invalid/cat.png").contains("no image is fetched"));
    assert!(refusal(&server, picture("first.png").to_str().unwrap()).contains("not a data URL"));
    assert!(refusal(&server, &url[..url.len() / 8 * 4 + 2]).contains("image"));
    assert_eq!(logprobs(&server, "first.png").len(), 6);
    let tokenized = server.request("../tokenize", &json!({"messages": request(&url)["messages"]})).send().unwrap();
    assert!(tokenized.text().unwrap().contains("ids cannot carry an image"));
    let mut in_sharegpt_layout = request("https://example.invalid/cat.png");
    in_sharegpt_layout["messages"] = json!([{"from": "human", "value": in_sharegpt_layout["messages"][0]["content"]}]);
    assert!(server.request(ROUTE, &in_sharegpt_layout).send().unwrap().text().unwrap().contains("no image is fetched"));

    let short = Server::start(&model_folder("qwen2_5_vl"), &["--max-context", "12"]);
    assert!(refusal(&short, &url).contains("the images take 16"));
    for (model, arguments) in [("qwen2_5_vl", &["--text-only"][..]), ("qwen2", &[])] {
        assert!(refusal(&Server::start(&model_folder(model), arguments), &url).contains("no vision tower"));
    }
}

#[test]
fn a_checkpoint_is_served_with_its_own_tower_or_with_that_of_its_base() {
    for tower in ["policy.freeze_vision_tower=true", TRAINED_TOWER] {
        let outcome = grpo("qwen2_5_vl").set(tower).run();
        let checkpoint = std::fs::read_dir(outcome.folder.join("checkpoints")).unwrap().next().unwrap().unwrap().path();
        let answer_of = |model: &std::path::Path| logprobs(&Server::start(model, &[]), "odd.png");
        let expected = answer_of(&outcome.folder.join("model"));
        assert_eq!(answer_of(&checkpoint), expected);
        assert_ne!(answer_of(&model_folder("qwen2_5_vl")), expected);
    }
}
