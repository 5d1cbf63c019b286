//! `tidepool push`.

use serde_json::json;

use super::llama_with;
use super::stand_in::{Answer, StandIn};
use crate::support::{Server, Trial, Twin, model_folder};

#[test]
fn it_sends_models_checkpoints_and_adapters_to_both_kinds_of_server() {
    let vllm = StandIn::start("llama");
    let served = Server::start(&model_folder("llama"), &["--allow-updates"]);
    let base = model_folder("llama");
    let trained = |lora: &str| {
        let trial = Trial::new("llama").set_all(&["policy.optimizer.lr=1e-2", lora]);
        trial.launch().succeeded();
        std::fs::create_dir(trial.path("via")).unwrap();
        trial
    };
    let whole = trained("policy.lora=None");
    let adapted = trained("policy.lora=(rank: 2)");
    for (trial, model, expected) in [
        (&whole, "out/checkpoints/step_2", Twin::load(&whole.path("out/model"))),
        (&adapted, "out", Twin::load(&base).with_adapter(&adapted.path("out/model"), 2.0)),
        (&whole, base.to_str().unwrap(), Twin::load(&base)),
    ] {
        assert!(!vllm.state().holds(&expected));
        trial.tidepool(&format!("push {model} --to {} --to {} --via via", vllm.url, served.url)).said(0, &[&vllm.url]);
        assert!(vllm.state().holds(&expected) && trial.path("via").read_dir().unwrap().count() == 0);
        let body = json!({"prompt": [5, 40, 17], "max_tokens": 1, "temperature": 0, "logprobs": 0});
        let logprob = served.choice("completions", &body)["logprobs"]["token_logprobs"][0].as_f64().unwrap();
        assert!((logprob - expected.distributions(&[5, 40, 17]).get(-1).max().double_value(&[])).abs() < 1e-4);
    }

    let push = |model: &str, rest: &str| whole.tidepool(&format!("push {} --to {rest}", model_folder(model).display()));
    push("qwen2", &served.url).said(2, &["holds"]);
    push("llama", "localhost").said(2, &["is no URL"]);
    push("llama", &format!("{} --via via", served.url)).said(2, &["applies only to vLLM"]);
    push("llama", &format!("{} --via missing", vllm.url)).said(2, &["cannot write to missing"]);
    vllm.follow(|_, _| Some(Answer::HangUp));
    push("llama", &vllm.url).said(1, &["cannot reach"]);
    assert_eq!(vllm.state().pushes, 3);
}

#[test]
fn it_refuses_a_vllm_that_holds_another_model() {
    let other_norms = llama_with("rms_norm_eps", 1.0.into());
    for (vllm, evidence) in [
        (StandIn::start("qwen2"), "cannot load"),
        (StandIn::serving(other_norms.path("model")), "does not hold the policy"),
    ] {
        let command = format!("push {} --to {}", model_folder("llama").display(), vllm.url);
        other_norms.tidepool(&command).said(1, &[evidence, "its model, tiny, has the architecture and the sizes of"]);
        assert!(vllm.state().is_paused);
    }
}

#[test]
fn its_probe_can_be_loosened_or_left_out() {
    let other_norms = llama_with("rms_norm_eps", 1.0.into());
    let vllm = StandIn::serving(other_norms.path("model"));
    let push = |options: &str| {
        other_norms.tidepool(&format!("push {} --to {} {options}", model_folder("llama").display(), vllm.url))
    };
    push("--tolerance 0").said(2, &["must be a number above 0"]);
    push("--tolerance 100").succeeded();
    push("--no-probe").succeeded();
    assert_eq!(vllm.state().pushes, 2);
}
