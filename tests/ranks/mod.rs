//! Runs of several processes, on Gloo.

mod disaggregated;
mod experts;
mod failures;
mod launchers;
mod layouts;
mod reduction;

use serde_json::Value;
use tidepool_train::balance;

use crate::support::{KL_LOSS, Outcome, Tensors, Trial, difference, model_folder, read_weights, relative_error};

/// One step of this leaves the gradient as the change in the weights.
pub const PLAIN_DESCENT: &str = "(kind: Sgd, lr: 1.0, clip_grad_norm: 0.0, weight_decay: 0.0)";
const PPO: [&str; 2] = ["algorithm=(name: \"ppo\")", "rollout.completions_per_prompt=4"];

pub fn on_ranks(trial: Trial, ranks: usize) -> Trial {
    trial.set(format!("devices.ranks={ranks}")).set("devices.timeout_s=120")
}

fn finish(trial: Trial) -> Outcome {
    trial.launch().succeeded();
    trial.outcome()
}

fn sampled(outcome: &Outcome) -> Vec<&Value> {
    outcome.rollouts.iter().map(|rollout| &rollout["completion_ids"]).collect()
}

fn snapshot(trial: &Trial, folder: &str) -> Value {
    serde_json::from_str(&trial.tidepool(&format!("inspect {folder} --json")).succeeded().stdout).unwrap()
}

/// How far the run has moved a trained model's parameters. Those that `model` lacks count from 0.
pub fn change(outcome: &Outcome, model: &str, role: &str) -> Tensors {
    let step = outcome.metrics.len() - 1;
    let mut after = read_weights(&outcome.folder.join(format!("checkpoints/step_{step}/{role}")));
    let mut before = read_weights(&model_folder(model));
    after.retain(|name, _| !name.contains("momentum") && !name.contains("exp_avg"));
    for (name, tensor) in &after {
        before.entry(name.clone()).or_insert_with(|| tensor.zeros_like());
    }
    difference(&after, &before)
}

/// The same rollouts, and then the same changes and metrics but for rounding. Returns the largest error of a change.
#[track_caller]
pub fn assert_alike(actual: &Outcome, expected: &Outcome, model: &str, roles: &[&str]) -> f64 {
    assert_eq!(sampled(actual), sampled(expected));
    for (step, line) in expected.metrics.iter().enumerate() {
        let computed = line
            .as_object()
            .unwrap()
            .iter()
            .filter(|(key, _)| !["timing/", "memory/", "compute/"].iter().any(|start| key.starts_with(start)));
        for (key, value) in computed.filter_map(|(key, value)| Some((key, value.as_f64()?))) {
            let found = actual.metric(step, key);
            assert!((found - value).abs() <= 1e-4 + 1e-3 * value.abs(), "{key} is {found} at step {step}, not {value}");
        }
    }
    let errors = roles.iter().map(|role| relative_error(&change(actual, model, role), &change(expected, model, role)));
    errors.inspect(|error| assert!(*error < 1e-4, "{error}")).fold(0.0, f64::max)
}

pub fn grpo(model: &str) -> Trial {
    Trial::new(model).set_all(&[
        "steps=1",
        KL_LOSS,
        "train.micro_batch_tokens=96",
        &format!("policy.optimizer={PLAIN_DESCENT}"),
    ])
}

/// A new value head is 0, so only the second step has a gradient for the critic's layers.
pub fn ppo(model: &str) -> Trial {
    let optimizer = PLAIN_DESCENT.replace("lr: 1.0", "lr: 0.05");
    let optimizers = ["policy", "critic"].map(|role| format!("{role}.optimizer={optimizer}"));
    Trial::new(model).set_all(&PPO).set_all(&["train.micro_batch_tokens=96", &optimizers[0], &optimizers[1]])
}

#[test]
fn one_two_and_three_ranks_give_the_same_gradients_for_grpo_and_ppo() {
    for (trial, model, roles) in
        [(grpo as fn(&str) -> Trial, "llama_tied", &["policy"][..]), (ppo, "qwen3", &["policy", "critic"])]
    {
        let single = trial(model).run();
        for ranks in [2, 3] {
            let error = assert_alike(&finish(on_ranks(trial(model), ranks)), &single, model, roles);
            eprintln!("{roles:?} on {ranks} ranks: {error:.1e}");
        }
    }
}

#[test]
fn ranks_agree_with_one_on_adapters_several_updates_baselines_and_evaluation_under_the_least_budget() {
    let trial = || {
        grpo("qwen2")
            .set_all(&[
                "steps=2",
                "policy.lora=(rank: 2)",
                "policy.optimizer.lr=0.1",
                "algorithm.advantage=(name: \"remax\")",
                "train=(epochs: 2, updates_per_step: 2, shuffle: true, micro_batch_tokens: 64)",
            ])
            .set_all(&[
                "data.eval=[(path: \"builtin:sums/eval.jsonl\", take: 5)]",
                "rollout.decode_slots=4",
                "train.vocabulary_slice=64",
            ])
    };
    let spread = crate::support::with_least_budget(on_ranks(trial(), 2));
    let spread = finish(spread);
    assert!(spread.metric(2, "memory/moved_bytes") > 0.0);
    assert_alike(&spread, &trial().run(), "qwen2", &["policy"]);
}

#[test]
fn a_rank_with_one_short_sample_or_none_keeps_in_step() {
    let rows = [400, 380, 360, 3]
        .map(|length| format!("{{\"text\": \"{}\"}}\n", "ab ".repeat(length / 3) + &length.to_string()));
    for (rows, ranks) in [(&rows[..], 3), (&rows[..1], 2)] {
        let trial = || {
            let trial = Trial::new("llama").set_all(&[
                "steps=1",
                "algorithm=(name: \"cpt\")",
                "rewards=[]",
                "train.micro_batch_tokens=32",
            ]);
            std::fs::write(trial.path("rows.jsonl"), rows.concat()).unwrap();
            let data = format!("data.train=[{:?}]", trial.path("rows.jsonl"));
            trial.set_all(&[
                &data,
                &format!("rollout=(prompts_per_step: {})", rows.len()),
                &format!("policy.optimizer={PLAIN_DESCENT}"),
            ])
        };
        assert_alike(&finish(on_ranks(trial(), ranks)), &trial().run(), "llama", &["policy"]);
    }
    // One group, so one rank has five long completions in five micro-batches, and the other nothing.
    let trial = || {
        grpo("llama").set_all(&[
            "rollout=(prompts_per_step: 1, completions_per_prompt: 5, max_new_tokens: 60)",
            "train.micro_batch_rows=1",
            "rewards=[(name: \"regex\", args: (pattern: \"^[a-m]\")), (name: \"length\")]",
        ])
    };
    assert_alike(&finish(on_ranks(trial(), 2)), &trial().run(), "llama", &["policy"]);
}

#[test]
fn groups_are_balanced_by_size() {
    assert_eq!(balance(&[1, 9, 4, 4, 1], 2), [1, 0, 1, 1, 0]);
}

#[test]
fn each_of_three_ranks_holds_a_third_of_the_sharded_state_and_inspect_shows_them_all() {
    let held = |ranks| {
        let trial = on_ranks(Trial::new("llama").set_all(&["steps=1", "policy.precision=Bf16"]), ranks);
        trial.launch().succeeded();
        let devices = snapshot(&trial, "out")["devices"].as_array().unwrap().clone();
        // What the allocator has out, less the weights that every rank keeps.
        let sharded = |device: &Value| {
            device["measured"]["allocated_bytes"].as_f64().unwrap()
                - device["bytes_by_kind"]["weights"].as_f64().unwrap()
        };
        Vec::from_iter(devices.iter().map(sharded))
    };
    let whole = held(1)[0];
    let thirds = held(3);
    eprintln!("{thirds:?} of {whole}");
    assert!(thirds.len() == 3 && thirds.iter().all(|bytes| (0.32..0.35).contains(&(bytes / whole))));
}

#[test]
fn a_checkpoint_of_two_ranks_resumes_on_one_two_and_three() {
    let trial = |ranks| {
        on_ranks(Trial::new("llama").set_all(&PPO).set_all(&["steps=3", "checkpoint=(every_steps: 1, keep: 0)"]), ranks)
    };
    let unbroken = finish(trial(2));
    let resumed = |ranks| {
        finish(trial(ranks).set(format!("checkpoint.resume=From({:?})", unbroken.folder.join("checkpoints/step_2"))))
    };
    resumed(2).assert_same_run(&unbroken);
    let last_change = |outcome: &Outcome, role| {
        let [after, before] = [(outcome, 3), (&unbroken, 2)]
            .map(|(run, step)| read_weights(&run.folder.join(format!("checkpoints/step_{step}/{role}"))));
        difference(&after, &before)
    };
    for outcome in [1, 3].map(resumed) {
        assert_eq!(sampled(&outcome), sampled(&unbroken));
        for role in ["policy", "critic"] {
            let error = relative_error(&last_change(&outcome, role), &last_change(&unbroken, role));
            assert!(error < 1e-3, "{role}: {error}");
        }
    }
}

#[test]
fn threads_that_were_chosen_are_divided_again_among_more_ranks() {
    let trial = Trial::new("llama").set("devices.threads=None");
    trial.launch().succeeded();
    let threads =
        || tidepool::Config::from_file(&trial.path("out/config.ron"), &[]).unwrap().run.devices.threads.unwrap();
    let alone = threads();
    let cores = std::thread::available_parallelism().unwrap().get();
    trial.tidepool("run out/config.ron --out out --set steps=3 --set devices.ranks=2").succeeded();
    assert_eq!(threads(), alone.min(cores / 2).max(1));
}

#[test]
fn a_plan_for_eight_cards_shards_the_state_and_is_inspected_like_a_run() {
    let trial = Trial::new("llama");
    let model = model_folder("llama");
    let plan = |more: &str| {
        let ended =
            trial.tidepool(&format!("plan config.ron --set policy.model={} --json --devices {more}", model.display()));
        serde_json::from_str::<Value>(&ended.succeeded().stdout).unwrap()
    };
    let moments = |plan: &Value| plan["model_state_bytes"]["optimizer_state"].as_f64().unwrap();
    let one = plan("H100");
    let eight = plan("8xH100 --out planned");
    assert!(eight["ranks"] == 8 && (moments(&eight) / moments(&one) - 0.125).abs() < 1e-3);
    assert_eq!(snapshot(&trial, "planned")["devices"].as_array().unwrap().len(), 8);
    trial.tidepool("inspect planned").said(0, &["H100 7"]);
    assert_eq!(plan("3xH100 --set devices.generation_ranks=2 --set sync.asynchronous=true")["fits"], true);
}

#[test]
fn mistakes_are_reported_once_and_before_any_rank_trains() {
    let ended =
        on_ranks(Trial::new("llama"), 2).set("data.train=[\"missing.jsonl\"]").launch().said(2, &["missing.jsonl"]);
    assert_eq!(ended.stderr.matches("cannot read").count(), 1, "{}", ended.stderr);
    on_ranks(Trial::new("llama"), 2).set("devices.generation_ranks=2").launch().said(2, &["leaves none to train"]);
    Trial::new("llama").set("sync.asynchronous=true").launch().said(2, &["nothing is pushed"]);
    assert!(on_ranks(Trial::new("llama"), 2).refusal().contains("this is one process"));
}
