//! What counts as a secret, and that no form of the config or message about it holds one.

use tidepool_config::{Registry, Run};

use super::{load, minimal_with};

fn with_argument(name: &str, value: &str) -> Run {
    load(&minimal_with(&format!(r#"environment: (name: "e", args: (kwargs: {{"{name}": {value}}}))"#)), &[])
        .unwrap()
        .run
}

#[test]
fn passwords_and_keys_are_masked_and_can_be_restored() {
    for (name, value) in [
        ("api_key", r#""swordfish""#),
        ("OPENAI_API_KEY", "swordfish"),
        ("accessToken", r#""swordfish""#),
        ("token", r#""swordfish""#),
        ("key", r#""swordfish-1""#),
        ("judge_key", r#""swordfish1""#),
        ("backend_token", r#""swordfish1""#),
        ("splunkToken", r#""swordfish1""#),
        ("RESOURCE_KEY", r#""swordfish1""#),
        ("api_keys", r#"["swordfish", "swordfish2"]"#),
        ("db_password", "90210"),
        ("auth", r#"["me", "swordfish"]"#),
        ("headers", r#"{"Authorization": "Basic swordfish", "X-Api-Key": "swordfish"}"#),
        ("header", r#""Bearer swordfish1""#),
        ("judge", r#""sk-swordfish0123456789""#),
        ("url", r#""https://me:swordfish@host/score""#),
        ("url", r#""https://me:p@ss-swordfish@host""#),
        ("url", r#""https://me:a/swordfish@host""#),
        ("url", r#""https://swordfish@host""#),
        ("url", r#""https://host/score?mode=1&key=swordfish""#),
        ("database", r#""redis://:swordfish@host:6379/0""#),
        ("database", r#""host=db password=swordfish""#),
    ] {
        let run = with_argument(name, value);
        let stored = run.to_ron().unwrap();
        let shown = format!("{stored} {} {run:?}", run.to_json());
        assert!(run.has_secrets() && !shown.contains("swordfish") && !shown.contains("90210"), "{name}: {value}");

        let mut loaded = load(&stored, &[]).unwrap().run;
        assert_eq!(loaded.differences(&run).unwrap(), [], "{name}: {value}");
        let mut registry = Registry::new("environment");
        registry.register("e", |_: serde_json::Value| Ok(()));
        let refusal = registry.build(&loaded.environment.as_ref().unwrap().part(), "environment").unwrap_err();
        assert!(refusal.to_string().starts_with(&format!("environment.args.kwargs.{name}")), "{refusal}");
        loaded.restore_secrets(&run);
        assert!(loaded.environment == run.environment, "{name}: {value}");
    }
}

#[test]
fn harmless_settings_are_stored_as_they_are() {
    for (name, value) in [
        ("max_tokens", "512"),
        ("answer_key", r#""gsm8k_answer""#),
        ("eos_token", r#""<|im_end|>""#),
        ("token", r#""</think>""#),
        ("token", "5"),
        ("key", r#""reward_model.ground_truth""#),
        ("key", r#""gt-answer""#),
        ("key", r#""answer_v2""#),
        ("myAnswerKey", r#""gsm8k_answer""#),
        ("format_tokens", r#"["step-1"]"#),
        ("api_key_env", r#""JUDGE_KEY_2""#),
        ("api_key", "None"),
        ("use_auth", "true"),
        ("tokenizer", r#""hf_models/qwen-2.5-instruct""#),
        ("url", r#""http://host:8000/users/@me?max_tokens=5""#),
        ("url", r#""http://[::1]:8000/a@b""#),
        ("rubric", r#""Write key=value, or to me@example.com.""#),
    ] {
        let run = with_argument(name, value);
        assert!(!run.has_secrets() && run.masked() == run, "{name}: {value}");
    }
}

#[test]
fn a_change_beside_a_password_is_shown_without_it() {
    let on =
        |host: &str| load(&minimal_with(&format!(r#"vllm: (urls: ["http://me:swordfish@{host}"])"#)), &[]).unwrap();
    let mut stored = on("first").run.masked();
    assert_eq!(
        stored.differences(&on("second").run).unwrap()[0].to_string(),
        r#"`vllm.urls[0]` was "http://me:<hidden-secret>@first" and is now "http://me:<hidden-secret>@second""#
    );
    stored.restore_secrets(&on("second").run);
    assert!(stored.vllm.unwrap().admit_secrets().unwrap_err().to_string().starts_with("vllm.urls[0]: "));
}

#[test]
fn a_mistake_near_a_secret_is_reported_without_it() {
    for extra in [
        r#"vllm: (urls: "http://me:swordfish@host")"#,
        r#"vllm: (urls: ['http://me:swordfish@host'])"#,
        r#"plugins: {"notify": (api_key: sk-swordfish)}"#,
        r#"plugins: {"notify": (api_key = "swordfish")}"#,
        r#"plugins: {"notify": (api_key "swordfish")}"#,
        r#"plugins: [(api_key: "swordfish")]"#,
    ] {
        let message = load(&minimal_with(extra), &[]).unwrap_err().to_string();
        assert!(message.starts_with("run.ron:5:") && !message.contains("swordfish"), "{message}");
    }
    for setting in [
        r#"rewards=[(name: "python", wieght: 2, args: (kwargs: {"api_key": "swordfish"}))]"#,
        r#"rewards=[(name: "python", args: (kwargs: {"api_key": "swordfish"})]"#,
        "rewards[7].args.kwargs.api_key=swordfish",
        "vllm.urls=ftp://me:swordfish@host",
    ] {
        let message = load(&minimal_with(""), &[setting]).unwrap_err().to_string();
        assert!(message.starts_with("--set ") && !message.contains("swordfish"), "{message}");
    }
}
