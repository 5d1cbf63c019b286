//! An adapter and its base model: one that has changed, one named by a relative path, and one with another EOS.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Server, Trial, copy_folder, fixture, model_folder, read_json};

const REFUSAL: &str = "not those that the adapter";

#[test]
fn an_adapter_is_never_put_on_a_base_that_has_been_trained_further() {
    let trial = Trial::of_copy("llama");
    let train = |settings: &str| trial.tidepool(&format!("run config.ron --set policy.optimizer.lr=0.05 {settings}"));
    train("--set policy.model=model --out base").succeeded();
    train("--set policy.model=base/model --set policy.lora.rank=2 --set data.eval_fraction=0.002 --out lora")
        .succeeded();
    trial.tidepool("export lora --to exported").succeeded();
    // The first release left no checksum beside an adapter.
    fs::remove_file(trial.path("lora/model/base_model_checksum")).unwrap();
    let generate = |model: &str| trial.tidepool(&format!("generate {model} 1+1= --max-tokens 16 --dtype f32"));
    let answer = generate("lora").succeeded().stdout;

    train("--set policy.model=model --set steps=6 --out base").succeeded();
    for adapter in ["lora/model", "exported"] {
        assert_eq!(generate(adapter).succeeded().stdout, answer);
        train(&format!("--set policy.model=base/model --set policy.lora.adapter={adapter} --out refused"))
            .said(2, &[REFUSAL, "base/model_step_2"]);
    }
    assert!(!trial.path("refused").exists());

    fs::remove_dir_all(trial.path("base/model_step_2")).unwrap();
    for command in ["eval lora", "generate lora a", "generate exported a", "generate lora/checkpoints/step_2 a"] {
        trial.tidepool(command).said(2, &[REFUSAL]);
    }
    let mut serve = std::process::Command::new("timeout");
    serve.args(["60", env!("CARGO_BIN_EXE_tidepool"), "serve", "--port", "0"]).arg(trial.path("lora"));
    crate::support::Ended::from(serve.output().unwrap()).said(2, &[REFUSAL]);
    train("--set policy.model=lora --out refused").said(2, &[REFUSAL]);

    fs::remove_file(trial.path("exported/base_model_checksum")).unwrap();
    assert_ne!(generate("exported").succeeded().stdout, answer);
}

/// A folder with PEFT's own `adapter`, whose base is named `base`.
fn with_peft_adapter(base: &str) -> Trial {
    let trial = Trial::new("qwen3");
    copy_folder(&fixture("adapters/qwen3"), &trial.path("adapter"));
    let file = trial.path("adapter/adapter_config.json");
    let mut config: Value = read_json(&file);
    config["base_model_name_or_path"] = base.into();
    fs::write(file, config.to_string()).unwrap();
    trial
}

#[test]
fn a_relative_base_is_a_folder_under_the_working_directory() {
    let generate = |trial: &Trial| trial.tidepool("generate adapter 1+1= --max-tokens 8 --dtype f32");
    let expected = generate(&with_peft_adapter(model_folder("qwen3").to_str().unwrap())).succeeded().stdout;
    for base in ["models/qwen3", "./models/qwen3"] {
        let trial = with_peft_adapter(base);
        copy_folder(&model_folder("qwen3"), &trial.path("models/qwen3"));
        assert_eq!(generate(&trial).succeeded().stdout, expected);
    }
    generate(&with_peft_adapter("../absent")).said(2, &["no folder under the working directory"]);
}

#[test]
fn an_adapters_own_eos_ends_its_completions_and_its_turns() {
    let trial = with_peft_adapter(model_folder("qwen3").to_str().unwrap());
    fs::write(
        trial.path("adapter/chat_template.jinja"),
        "{% for one in messages %}{{ one.content + eos_token }}{% endfor %}",
    )
    .unwrap();
    let ask = |route: &str, mut body: Value| {
        body["temperature"] = 0.into();
        body["return_token_ids"] = true.into();
        Server::start(&trial.path("adapter"), &[]).choice(route, &body)
    };
    let complete = || ask("completions", json!({"prompt": "1+1=", "max_tokens": 8}))["token_ids"].take();
    let usual = complete();
    let first = &usual[0];
    assert_eq!(usual.as_array().unwrap().len(), 8);

    fs::write(trial.path("adapter/generation_config.json"), json!({"eos_token_id": first}).to_string()).unwrap();
    assert_eq!(complete(), json!([first]));
    fs::remove_file(trial.path("adapter/generation_config.json")).unwrap();

    let name_eos = |token: &str| {
        fs::write(trial.path("adapter/tokenizer_config.json"), json!({"eos_token": token}).to_string()).unwrap();
    };
    let tokenizer: Value = read_json(model_folder("qwen3").join("tokenizer.json"));
    let added = tokenizer["added_tokens"].as_array().unwrap();
    let think = &added.iter().find(|token| token["content"] == "</think>").unwrap()["id"];
    name_eos("</think>");
    let chat = ask("chat/completions", json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}));
    assert_eq!(chat["prompt_token_ids"].as_array().unwrap().last(), Some(think));
    // This template ends no turn with it, so only the adapter's tokenizer can make it a stop id.
    fs::remove_file(trial.path("adapter/chat_template.jinja")).unwrap();
    trial.tidepool("run config.ron --set policy.model=adapter --set steps=0 --out out").succeeded();
    let generation: Value = read_json(trial.path("out/model/generation_config.json"));
    assert!(generation["eos_token_id"].as_array().unwrap().contains(think), "{generation}");

    name_eos("<|absent|>");
    trial.tidepool("generate adapter a").said(2, &["which is no token of"]);
}
