//! `init`, `eval`, `generate` and `serve`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn init_writes_every_recipe_with_its_files_and_overwrites_nothing() {
    let trial = Trial::new("llama");
    for entry in fs::read_dir(fixture("../../assets/configs")).unwrap() {
        let name = entry.unwrap().path().file_stem().unwrap().display().to_string();
        trial.tidepool(&format!("init {name} --dir new")).said(0, &[&format!("wrote new/{name}.ron")]);
        assert!(
            !["builtin:", "../"]
                .iter()
                .any(|word| fs::read_to_string(trial.path(&format!("new/{name}.ron"))).unwrap().contains(word))
        );
    }
    fs::write(trial.path("reward.py"), "mine").unwrap();
    trial.tidepool("init").said(2, &["reward.py exists"]);
    assert!(!trial.path("custom.ron").exists() && !trial.path("sums").exists());
    trial.tidepool("init grop").said(2, &["mean `grpo`"]);
    let model = model_folder("llama").display().to_string();
    trial
        .tidepool(&format!("run new/custom.ron --set policy.model={model} --set steps=1 --set data.eval[0].take=4"))
        .said(0, &["held out, step 1"]);
    trial.tidepool("completions bash").said(0, &["--api-key"]);
}

#[test]
fn eval_and_generate_agree_with_the_run_that_trained_the_model() {
    for lora in ["policy.lora=None", "policy.lora=(rank: 4)"] {
        let trial = Trial::new("llama").set_all(&[
            lora,
            r#"eval.accuracy_of=["regex"]"#,
            r#"data.eval=[(path: "builtin:sums/eval.jsonl", take: 30), (path: "builtin:sums/train.jsonl", take: 7)]"#,
        ]);
        let printed = trial.launch().succeeded().stdout;
        let figures: Value = serde_json::from_str(&trial.tidepool("eval out -k 3 --json").succeeded().stdout).unwrap();
        trial.tidepool("eval out").said(0, &["source  rows  reward  accuracy  regex\neval      30"]);
        let mut generate = Command::new(env!("CARGO_BIN_EXE_tidepool"));
        generate.arg("generate").arg(trial.path("out")).args([
            "Add 10 and 16.",
            "--max-tokens",
            "12",
            "--dtype",
            "f32",
        ]);
        let text = Ended::from(generate.output().unwrap()).succeeded().stdout;
        let letters = |text: &str| text.replace(|c: char| !c.is_ascii_alphanumeric(), "");
        assert!(
            letters(&text).len() > 3 && letters(printed.rsplit_once("->").unwrap().1).starts_with(&letters(&text)),
            "{text} {printed}"
        );

        let outcome = trial.outcome();
        let figure = |source: &str, name: &str| figures["sources"][source][name].as_f64().unwrap();
        for source in ["eval", "train"] {
            assert_eq!(figure(source, "accuracy"), outcome.metric(2, &format!("eval/source/{source}/accuracy")));
            assert!(figure(source, "avg@3") > 0.0 && figure(source, "avg@3") < figure(source, "pass@3"));
        }
    }
    let trial = Trial::new("llama");
    let model = model_folder("llama").display().to_string();
    fs::write(trial.path("a.csv"), "question;answer\nAdd 1 and 2.;3").unwrap();
    trial
        .tidepool(&format!("eval --model {model} --data a.csv --reward boxed --set eval.max_new_tokens=4"))
        .said(0, &["a          1   0.000     0.000"]);
}

#[test]
fn a_served_completion_is_the_trainers_streamed_or_not() {
    let rollout = Trial::new("qwen3").set_all(&["steps=1", "rollout.top_k=1"]).run().rollouts.remove(0);
    let server = Server::start(&model_folder("qwen3"), &[]);
    let mut body = json!({"prompt": rollout["prompt_ids"], "temperature": 0, "max_tokens": 12, "logprobs": 2, "return_token_ids": true});
    let whole = server.choice("completions", &body);
    let floats = |values: &Value| serde_json::from_value::<Vec<f32>>(values.clone()).unwrap();
    assert_eq!(
        (&whole["token_ids"], &whole["text"], &whole["finish_reason"]),
        (&rollout["completion_ids"], &rollout["text"], &rollout["finish_reason"])
    );
    assert!(largest_gap(&floats(&whole["logprobs"]["token_logprobs"]), &floats(&rollout["logprobs"])) < 1e-5);

    let text = whole["text"].as_str().unwrap();
    let stop = String::from_iter(text.chars().skip(5).take(4));
    body["stream"] = true.into();
    body["stop"] = stop.clone().into();
    let events = server.request("completions", &body).send().unwrap().text().unwrap();
    let chunks = Vec::from_iter(
        events.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok()),
    );
    assert_eq!(
        String::from_iter(chunks.iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap())),
        text.split(&stop).next().unwrap()
    );
    assert!(chunks.last().unwrap()["choices"][0]["finish_reason"] == "stop" && events.ends_with("data: [DONE]\n\n"));
}

#[test]
fn requests_of_every_kind_share_the_engine_and_one_that_leaves_is_dropped() {
    let trial = Trial::of_copy("llama");
    let mut config: Value = read_json(trial.path("model/config.json"));
    config["max_position_embeddings"] = 30_000.into();
    fs::write(trial.path("model/config.json"), config.to_string()).unwrap();
    // With no token that ends it, a completion that is not cancelled would run for hours.
    fs::write(trial.path("model/chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    for file in
        ["config.json", "generation_config.json", "tokenizer_config.json"].map(|name| trial.path("model").join(name))
    {
        fs::read_to_string(&file).and_then(|text| fs::write(&file, text.replace("\"eos_token", "\"unused"))).ok();
    }
    let server = Server::start(&trial.path("model"), &[]);
    let body = |number: u32| json!({"messages": [{"role": "user", "content": format!("{number}")}], "seed": number, "temperature": number % 3, "top_k": number % 5, "max_tokens": 10});
    let together = std::thread::scope(|scope| {
        let server = &server;
        let ask = |number| scope.spawn(move || server.choice("chat/completions", &body(number)));
        // All are started before any is joined, so that they are in flight together.
        let requests = Vec::from_iter((0..32).map(ask));
        Vec::from_iter(requests.into_iter().map(|request| request.join().unwrap()))
    });
    assert_eq!(together, Vec::from_iter((0..32).map(|number| server.choice("chat/completions", &body(number)))));

    for stream in [true, false] {
        let endless =
            server.request("completions", &json!({"prompt": "a", "max_tokens": 29_000, "n": 64, "stream": stream}));
        assert!(
            endless.timeout(std::time::Duration::from_millis(500)).send().and_then(|response| response.text()).is_err()
        );
        assert!(eventually(|| {
            let before = server.processor_time();
            std::thread::sleep(std::time::Duration::from_millis(500));
            before == server.processor_time()
        }));
    }
    assert_eq!(server.choice("chat/completions", &body(0)), together[0]);
}

#[test]
fn serve_refuses_what_it_should() {
    let server = Server::start(&model_folder("llama"), &["--api-key", "secret", "--max-request", "2KiB"]);
    let good = json!({"prompt": "a"});
    assert!(server.url.starts_with("http://127.0.0.1:"));
    for (key, body, status, word) in [
        ("secre", good.clone(), 401, "API key"),
        ("secret", json!({"prompt": "a".repeat(3000)}), 413, "limit"),
        ("secret", json!({"prompt": "a", "max_tokens": u64::MAX}), 400, "context"),
        ("secret", json!({"prompt": [4_000_000]}), 400, "token ids"),
        ("secret", json!({"prompt": []}), 400, "no tokens"),
        ("secret", json!({"prompt": "a", "temperature": -1}), 400, "temperature"),
        ("secret", json!({"prompt": "a", "n": 1000}), 400, "at most"),
        ("secret", json!({"prompt": "a", "presence_penalty": 1}), 400, "not supported"),
        ("secret", json!({"prompt": {}}), 400, "a string"),
        ("secret", json!({"prompt": "a", "presence_penalty": 0, "model": "any"}), 200, "choices"),
    ] {
        let response = server.request("completions", &body).bearer_auth(key).send().unwrap();
        assert!(response.status() == status && response.text().unwrap().contains(word), "{body}");
    }
    let open = Server::start(&model_folder("llama"), &[]);
    assert_eq!(open.request("completions", &good).header("host", "rebound.example").send().unwrap().status(), 403);
}

#[test]
#[ignore = "needs openai"]
fn openais_own_client_works() {
    Trial::new("llama")
        .python("check_clients.py", &["openai", &Server::start(&model_folder("qwen3"), &["--api-key", "secret"]).url]);
}

#[test]
fn a_server_has_the_routes_and_fields_that_agent_frameworks_use() {
    let folder = model_folder("qwen3");
    let server = Server::start(&folder, &[]);
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let root = server.url.trim_end_matches("/v1");
    let post = |route: &str, body: Value| client.post(format!("{root}{route}")).json(&body).send().unwrap();
    let answer = |route: &str, body: Value| post(route, body).error_for_status().unwrap().json::<Value>().unwrap();

    let model = |id: &str| client.get(format!("{root}/v1/models/{id}")).send().unwrap();
    assert_eq!(model(folder.to_str().unwrap()).json::<Value>().unwrap()["max_model_len"], 2048);
    assert_eq!(model("another").status(), 404);

    let messages = json!([{"role": "user", "content": "Add 1 and 2."}]);
    let chat = answer(
        "/v1/chat/completions",
        json!({"messages": messages, "max_tokens": 5, "seed": 3, "logprobs": true, "return_token_ids": true, "return_tokens_as_token_ids": true}),
    );
    let ids = &answer("/tokenize", json!({"messages": messages, "add_generation_prompt": true}))["tokens"];
    assert_eq!(&chat["prompt_token_ids"], ids);
    let sampled = &chat["choices"][0]["token_ids"];
    assert_eq!(chat["choices"][0]["logprobs"]["content"][1]["token"], format!("token_id:{}", sampled[1]));

    let parameters = json!({"max_tokens": 5, "seed": 3, "logprobs": 1, "stop_token_ids": [sampled[2]]});
    let generated =
        &answer("/inference/v1/generate", json!({"model": "m", "token_ids": ids, "sampling_params": parameters}));
    assert_eq!(generated["choices"][0]["token_ids"], json!(sampled.as_array().unwrap()[..3]));
    assert_eq!(generated["choices"][0]["finish_reason"], "stop");
    assert_eq!(generated["choices"][0]["logprobs"]["content"][0]["token"], format!("token_id:{}", sampled[0]));

    let tools =
        json!(["add", "scale"].map(|name| json!({"type": "function", "function": {"name": name, "parameters": {}}})));
    let choosing = |choice: Value| json!({"messages": messages, "tools": tools, "tool_choice": choice, "parallel_tool_calls": false, "max_tokens": 2});
    let text_for = |choice| answer("/v1/chat/completions", choosing(choice))["choices"][0]["message"]["content"].take();
    let named = text_for(json!({"type": "function", "function": {"name": "scale"}}));
    assert!(named.as_str().unwrap().starts_with("<tool_call>\n{\"name\": \"scale\", \"arguments\":"), "{named}");
    assert!(text_for(json!("required")).as_str().unwrap().starts_with("<tool_call>\n{\"name\": \""));
    assert!(!text_for(json!("none")).as_str().unwrap().starts_with("<tool_call>"));
    assert_eq!(post("/v1/chat/completions", choosing(json!({"function": {"name": "absent"}}))).status(), 400);
}
