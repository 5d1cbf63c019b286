//! Generating with vLLM or a plugin's engine, and pushing weights to it.

mod faults;
mod plugin_engine;
mod push;
mod real;
mod stand_in;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use self::stand_in::{Answer, Call, StandIn};
use crate::support::{Outcome, Trial, Twin, fixture, model_folder, read_json};

const MISMATCH: &str = "train/token_mult_prob_error";

/// Each step moves the model far enough that samples from any other version would show.
fn through(server: &StandIn) -> Trial {
    Trial::new("llama").set(format!("vllm.urls=[{:?}]", server.url)).set_all(&[
        "steps=3",
        "policy.optimizer.lr=1e-2",
        "rollout.max_new_tokens=6",
    ])
}

fn from_recipe(trial: Trial) -> Trial {
    fs::copy(fixture("../../assets/configs/vllm.ron"), trial.path("config.ron")).unwrap();
    trial
}

#[track_caller]
fn assert_on_policy(outcome: &Outcome) {
    let errors = outcome.series(MISMATCH);
    let norms = outcome.series("train/grad_norm");
    assert!(errors.iter().all(|&error| error < 1.001) && norms[0] > 0.0, "{errors:?}, {norms:?}");
}

#[test]
fn the_recipe_trains_on_what_two_replicas_sample_and_leaves_no_folder() {
    let servers = [(); 2].map(|()| StandIn::start("llama"));
    for server in &servers {
        server.state().is_processed = true;
        server.follow(|call, _| {
            let folder = Path::new(call.body["kwargs"]["weights_path"].as_str()?).parent()?;
            (folder.read_dir().unwrap().count() > 1).then(|| Answer::Reply(400, "an old folder is left".into()))
        });
    }
    let urls = format!("vllm.urls=[{:?}, \"{}/v1\"]", servers[0].url, servers[1].url);
    let trial = from_recipe(Trial::new("llama")).set(urls).set_all(&[
        "steps=3",
        "policy.optimizer.lr=1e-2",
        r#"rewards=[(name: "regex", args: (pattern: "[0-9]"))]"#,
        "rollout=(prompts_per_step: 4, completions_per_prompt: 4, max_new_tokens: 6, temperature: 0.7)",
        "data.eval[0].take=2",
        "devices=(kind: Cpu, threads: 1)",
        "vllm.folder=shared",
        "vllm.api_key_env=KEY",
    ]);
    crate::support::Ended::from(trial.command("KEY=secret").output().unwrap()).said(0, &["vLLM at http"]);
    assert_eq!(trial.path("shared").read_dir().unwrap().count(), 0);
    let snapshot: Value = serde_json::from_str(&trial.tidepool("inspect out --json").succeeded().stdout).unwrap();
    let is_engine = |model: &Value| model["name"] == "engine" && model["weight_version"] == 3;
    assert!(snapshot["models"].as_array().unwrap().iter().any(is_engine), "{snapshot}");
    trial.tidepool("plan out/config.ron").said(0, &["push"]);

    let outcome = trial.outcome();
    assert_on_policy(&outcome);
    assert!(outcome.metric(3, "sync/probe_gap") < 1e-4 && outcome.metrics[3]["eval/reward"].is_number());
    for state in servers.iter().map(StandIn::state) {
        assert!(state.holds(&Twin::load(&outcome.folder.join("model"))) && state.pushes == 4 && !state.is_paused);
        assert!(state.calls.iter().all(|call| call.api_key.as_deref() == Some("secret")));
        let groups = Vec::from_iter(state.calls.iter().filter(|call| call.is_rollout() && call.body["n"] == 4));
        assert_eq!(groups.len(), 6);
        let neutral = json!({"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": true});
        assert!(neutral.as_object().unwrap().iter().all(|(key, value)| groups[0].body[key] == *value));
    }
}

#[test]
fn adapters_are_merged_into_what_is_pushed() {
    let server = StandIn::start("llama");
    let outcome = through(&server).set_all(&["policy.lora=(rank: 2)", "rollout.top_k=40"]).run();
    assert_on_policy(&outcome);
    let base = || Twin::load(&model_folder("llama"));
    assert!(server.state().holds(&base().with_adapter(&outcome.folder.join("model"), 2.0)));
    assert!(!server.state().holds(&base()));
}

#[test]
fn ranks_that_split_or_shard_the_weights_push_the_whole_model() {
    for layout in ["devices.tensor_parallel=2", "devices.shard_weights=true"] {
        let server = StandIn::start("llama");
        let trial = through(&server).set_all(&["steps=2", "devices.ranks=2", layout]);
        trial.launch().succeeded();
        assert!(server.state().holds(&Twin::load(&trial.path("out/model"))), "{layout}");
        assert_on_policy(&trial.outcome());
    }
}

#[test]
fn a_reward_model_scores_on_rank_0_while_the_policy_is_split() {
    let server = StandIn::start("llama");
    let trial = || crate::reward_model::judged().set(format!("vllm.urls=[{:?}]", server.url)).set("steps=1");
    let split = trial().set_all(&["devices.ranks=2", "devices.tensor_parallel=2", "devices.timeout_s=60"]);
    let split = split.set_all(&["vllm.timeout_s=20", "vllm.patience_s=0"]);
    split.launch().succeeded();
    let [actual, expected] = [split.outcome(), trial().run()].map(|outcome| outcome.metric(1, "rewards/reward_model"));
    assert!((actual - expected).abs() < 1e-5 && expected != 0.0, "{actual} and {expected}");
}

#[test]
fn a_server_on_a_cpu_is_sent_no_seed() {
    let server = StandIn::start("llama");
    server.state().device = "cpu";
    assert_on_policy(&through(&server).set("steps=1").run());
    assert!(server.state().calls.iter().all(|call| call.body["seed"].is_null()));
}

#[test]
fn what_a_server_samples_past_a_stop_string_is_cut_off() {
    let server = StandIn::start("llama");
    let outcome = through(&server).set_all(&["steps=1", r#"rollout.stop=["a", "e", "i", "o"]"#]).run();
    assert!(outcome.metric(1, MISMATCH) < 1.001);
    assert!(server.state().calls.iter().any(|call| call.body["stop"][1] == "e"));
    let has_stop = |rollout: &&serde_json::Value| rollout["text"].as_str().unwrap().contains(['a', 'e', 'i', 'o']);
    let stopped = Vec::from_iter(outcome.rollouts.iter().filter(has_stop));
    assert!(stopped.iter().all(|rollout| rollout["finish_reason"] == "stop"));
    assert!(stopped.iter().any(|rollout| rollout["completion_ids"].as_array().unwrap().len() < 6));
}

#[test]
fn tied_embeddings_are_pushed_as_the_head_too() {
    let server = StandIn::start("llama_tied");
    let tied = format!("policy.model={}", model_folder("llama_tied").display());
    assert_on_policy(&through(&server).set(tied).set_all(&["sync.bucket=5KiB", "vllm.patience_s=0"]).run());
}

#[test]
fn asynchronously_it_generates_a_step_ahead() {
    let server = StandIn::start("llama");
    let outcome = through(&server).set("sync.asynchronous=true").run();
    assert_eq!(outcome.series("sample/model_version_drift/max"), [0.0, 1.0, 1.0]);
    assert_eq!(outcome.series("sample/rounds"), [1.0, 0.0, 0.0]);
    assert!(outcome.metric(1, MISMATCH) < 1.001 && outcome.metric(2, MISMATCH) > 1.01);
}

#[test]
fn asynchronously_rewards_and_rollouts_are_logged_under_the_step_that_trains_on_them() {
    let server = StandIn::start("llama");
    let in_turn = through(&server).run();
    let trial = through(&server).set("sync.asynchronous=true");
    // The groups of step 3 are generated before this stop.
    trial.run_until(2);
    let ahead = trial.run();

    let places = |outcome: &Outcome| {
        Vec::from_iter(outcome.rollouts.iter().map(|line| json!([line["step"], line["group"], line["prompt"]])))
    };
    assert_eq!(places(&ahead), places(&in_turn));
    for step in 1..=3 {
        let lines = Vec::from_iter(ahead.rollouts.iter().filter(|line| line["step"] == step));
        let mean = |figure: fn(&Value) -> f64| lines.iter().map(|line| figure(line)).sum::<f64>() / 16.0;
        assert_eq!(ahead.metric(step, "train/reward"), mean(|line| line["reward"].as_f64().unwrap()));
        assert_eq!(ahead.metric(step, "rewards/regex"), ahead.metric(step, "train/reward"));
        assert_eq!(
            ahead.metric(step, "train/truncated_fraction"),
            mean(|line| (line["finish_reason"] == "length").into())
        );
        assert!(!ahead.metrics[step].to_string().contains("next_step"));
    }
}

#[test]
fn it_plays_the_turns_of_episodes() {
    const GAME: &str = "
class Game:
    def reset(self): self.turns = 0
    def step(self, action):
        self.turns += 1
        return 'More.', float(len(action)), self.turns == 2
";
    let server = StandIn::start("llama");
    let trial = through(&server);
    fs::write(trial.path("game.py"), GAME).unwrap();
    let args = format!(r#"(file: {:?}, class: "Game")"#, trial.path("game.py"));
    let outcome = trial
        .set(format!(r#"environment=(name: "python", args: {args}, max_turn_tokens: 3)"#))
        .set_all(&["steps=2", "rewards=[]", "rollout.max_new_tokens=80"])
        .run();
    assert_on_policy(&outcome);
    assert_eq!(outcome.series("episode/turns"), [2.0, 2.0]);
}

/// A copy of the `llama` fixture with one setting of its `config.json` changed.
fn llama_with(setting: &str, value: Value) -> Trial {
    let copy = Trial::of_copy("llama");
    let path = copy.path("model/config.json");
    let mut config: Value = read_json(&path);
    config[setting] = value;
    fs::write(path, config.to_string()).unwrap();
    copy
}

#[test]
fn a_server_that_holds_another_model_is_refused_before_anything_is_sampled() {
    let other_norms = llama_with("rms_norm_eps", 1.0.into());
    let shallower = llama_with("num_hidden_layers", 1.into());
    let one_layer = r#"policy.config_overrides={"num_hidden_layers": 1}"#;
    let cases: [(StandIn, &[&str], &str); 4] = [
        // Its tensors have other names or shapes.
        (StandIn::start("qwen2"), &[], "cannot load"),
        // These three take the push, and only the probe shows that they compute something else.
        (StandIn::start("llama"), &[one_layer, "policy.load_weights=false"], "does not hold the policy"),
        (StandIn::serving(shallower.path("model")), &[], "does not hold the policy"),
        (StandIn::serving(other_norms.path("model")), &[], "does not hold the policy"),
    ];
    for (server, settings, evidence) in cases {
        let trial = through(&server).set_all(settings);
        trial.launch().said(1, &[evidence, "its model, tiny, has the architecture and the sizes of"]);
        assert!(!server.state().calls.iter().any(Call::is_rollout));
        assert!(trial.outcome().rollouts.is_empty());
    }
}

#[test]
fn a_server_that_cannot_do_the_run_is_refused_before_it_starts() {
    let server = StandIn::start("llama");
    let refused = |trial: Trial, words: &[&str]| {
        let message = trial.refusal();
        assert!(words.iter().all(|word| message.contains(word)) && !trial.path("out").exists(), "{message}");
    };
    let how = "`VLLM_SERVER_DEV_MODE=1 vllm serve ";
    refused(through(&server).set("rollout.temperature=0.7"), &["before temperature", "mode processed_logprobs", how]);
    refused(through(&server).set("rollout.max_new_tokens=600"), &["takes 512 tokens", "--max-model-len"]);
    refused(through(&server).set("vllm.api_key_env=NO_SUCH_VARIABLE"), &["holds no API key"]);
    refused(through(&server).set("vllm.folder=/dev/null/weights"), &["vllm.folder", "cannot write"]);
    refused(through(&server).set("algorithm=(name: \"sft\")"), &["vllm", "given responses"]);
    server.state().quantization = Some("awq");
    refused(through(&server), &["holds tiny quantized by awq", how]);
    server.state().quantization = None;
    server.state().is_processed = true;
    refused(through(&server).set("rollout.top_p=0.9"), &["after top-k and top-p", "mode raw_logprobs"]);
    server.follow(|call, _| (!call.route.starts_with("v1/")).then(|| Answer::Reply(404, String::new())));
    refused(through(&server), &["lacks the development routes", how]);
    server.follow(|_, _| Some(Answer::HangUp));
    refused(through(&server), &["cannot be reached", how]);
    assert_eq!(server.state().pushes, 0);

    for (settings, words) in [
        (&["vllm.urls=[]"][..], "needs a server"),
        (&["vllm.urls=[\"localhost:8000\"]"], "must be a URL"),
        (&["vllm.urls=[\"http://a\", \"http://a\"]"], "twice"),
        (&["vllm.timeout_s=0"], "above 0"),
        (&["rollout.temperature=3"], "from 0.01 to 2"),
        (&["rollout.temperature=0.7", "rollout.top_k=5"], "which vLLM cannot give"),
        (&["devices.ranks=2", "devices.timeout_s=1500"], "may wait 1500 s"),
        (&["devices.generation_ranks=1"], "would be idle"),
    ] {
        through(&server).set_all(settings).launch().said(2, &[words]);
    }
}

#[test]
fn an_agents_calls_are_sampled_only_in_the_way_that_the_server_was_checked_for() {
    let server = StandIn::start("llama");
    let trial = crate::agents::trial_of("llama", "planner").set(format!("vllm.urls=[{:?}]", server.url));
    trial.launch().said(0, &["replace those that the agent asks for"]);
    assert_on_policy(&trial.outcome());
}
