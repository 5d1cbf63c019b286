//! Users' own rewards: in Python, over HTTP and in Rust.

mod answers;
mod failures;
mod frameworks;
mod judge;
mod math;
pub mod server;

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;
use tidepool::algorithm::NoArgs;
use tidepool::anyhow::Result;
use tidepool::experience::{Advantaged, Completions};
use tidepool::prelude::*;
use tidepool::task::{Attempt, Mark, RewardFunction};

use self::server::RewardServer;
use crate::support::*;

const DIGITS: &str =
    "def compute_score(solution_str, **_): return float(any(c in '0123456789' for c in solution_str))\n";
const ROWS: &str = r#"{"prompt": "0", "answer": "7"}
{"prompt": "1", "answer": "7"}
{"prompt": "2", "answer": "7"}
{"prompt": "3", "answer": "7"}"#;

fn four_rows() -> Trial {
    Trial::new("llama").set_file("data.train", ROWS).set_all(&["steps=1", "data.shuffle=false"])
}

/// One step of eight episodes, on two workers.
fn small_game(code: &str) -> Trial {
    crate::episodes::game(code).set_all(&["steps=1", "rollout.prompts_per_step=2", "environment.args.workers=2"])
}

fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn either_signature_sync_or_async_gives_the_run_of_the_built_in_reward() {
    let without_labels = |outcome: &Outcome| {
        let mut rollouts = outcome.rollouts.clone();
        for rollout in &mut rollouts {
            rollout["rewards"] = rollout["rewards"].as_object().unwrap().values().cloned().collect();
        }
        rollouts
    };
    let built_in = Trial::new("llama").run();
    let trl = "def digits(completions, completion_ids, wanted, **_): return [float(any(c in wanted for c in one)) for one in completions]";
    for (code, args) in [
        (DIGITS.to_owned(), ""),
        (format!("async {DIGITS}"), "workers: 1"),
        (trl.into(), r#"kwargs: {"wanted": "0123456789"}"#),
        (format!("async {trl}\ndef other(prompts): pass"), r#"function: "digits", kwargs: {"wanted": "0123456789"}"#),
    ] {
        let outcome = Trial::new("llama").python_reward(&code, args).run();
        assert!(without_labels(&outcome) == without_labels(&built_in), "{code}");
        assert_eq!(relative_error(&outcome.weights(), &built_in.weights()), 0.0, "{code}");
    }
}

#[test]
fn a_function_gets_what_trl_or_verl_would_give_it() {
    let verl = "def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {'score': 1, 'seen': [data_source, ground_truth, extra_info.get('index'), extra_info.get('level')], 'acc': True}";
    let trl = "def f(prompts, completions, level, solution, trainer_state, log_extra, log_metric, **columns):
        log_extra('seen', [[prompts[0], type(one).__name__, level[0], solution[0], trainer_state.global_step] for one in completions])
        log_metric('acc', 1)
        return [1] * len(completions)";
    let gsm8k = r#"{"Question": "a", "answer": "1 + 999\n#### 1,000", "Level": 3}"#;
    let chat = r#"{"data_source": "s", "prompt": [{"role": "user", "content": "a"}], "level": 1, "answer": "x", "reward_model": {"ground_truth": [5]}, "extra_info": {"index": 2}}"#;
    for (code, row, seen) in [
        (verl, gsm8k, json!(["data", "1000", null, 3])),
        (verl, r#"{"prompt": "a", "answer": 49.0}"#, json!(["data", 49, null, null])),
        (verl, r#"{"prompt": "a", "answer": "So\n#### (1, 2)"}"#, json!(["data", "(1, 2)", null, null])),
        (verl, chat, json!(["s", [5], 2, 1])),
        (trl, gsm8k, json!(["a", "str", 3, "1000", 0])),
        (trl, chat, json!([[{"role": "user", "content": "a"}], "list", 1, [5], 0])),
    ] {
        let outcome = four_rows().set_file("data.train", row).python_reward(code, "").run();
        assert_eq!(
            (&outcome.rollouts[0]["extras"]["python/seen"], outcome.metric(1, "rewards/python/acc")),
            (&seen, 1.0)
        );
    }
}

#[test]
fn a_module_is_imported_and_python_is_needed_only_for_python_rewards() {
    let trial = four_rows().set(r#"rewards=[(name: "python", args: (module: "mine.scores"))]"#);
    fs::create_dir(trial.path("mine")).unwrap();
    fs::write(trial.path("mine/scores.py"), DIGITS).unwrap();
    let launch = |trial: &Trial, shell| Ended::from(trial.command(shell).output().unwrap());
    launch(&trial, "").said(2, &["has no module `mine`"]);
    launch(&trial, "export TIDEPOOL_PYTHON=absent;").said(2, &["cannot start absent", "TIDEPOOL_PYTHON"]);
    launch(&trial, "export PYTHONPATH=$PWD;").succeeded();
    launch(&four_rows(), "export TIDEPOOL_PYTHON=absent PATH=;").succeeded();
}

#[test]
fn code_that_cannot_work_is_refused_before_the_model_is_looked_for() {
    for (code, args, expected) in [
        ("def f(:", "", "SyntaxError"),
        ("import not_installed", "", "No module named 'not_installed'"),
        ("def f(text): pass", "", "defines no function like TRL's"),
        ("def f(completions): pass\ndef g(solution_str): pass", "", "one of: f, g"),
        (DIGITS, r#"function: "score""#, "it has: compute_score"),
        ("def f(text): pass", r#"function: "f""#, "`f` has the parameters (text)"),
        ("def f(scale): return 1", r#"function: "f", kwargs: {"scale": 2}"#, "neither is nor returns"),
        ("def f(completions, level): pass", "", "needs `level`"),
        ("def f(completions): pass", r#"kwargs: {"scale": 2}"#, "no argument `scale`"),
    ] {
        let refusal = four_rows().set("policy.model=/absent").python_reward(code, args).refusal();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn an_alarm_works_and_an_exception_stops_the_run_until_it_is_mended() {
    let alarm = "import signal, time
def compute_score(solution_str, **_):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.alarm(5); signal.setitimer(signal.ITIMER_REAL, 0.01)
    try: time.sleep(20)
    except ZeroDivisionError: return 1";
    assert_eq!(four_rows().python_reward(alarm, "").run().metric(1, "train/reward"), 1.0);

    let raising = "def f(completions, trainer_state, **_):\n    assert trainer_state.global_step < 1, 'too \\x1b[31mlate'\n    return [len(one) for one in completions]";
    let trial = four_rows().set("steps=3").python_reward(raising, "");
    let ended =
        trial.launch().said(1, &["the reward `python` failed", "code.py\", line 2, in f", "AssertionError: too"]);
    assert!(!ended.stderr.contains('\x1b') && trial.checkpoints() == ["step_1"]);
    fs::write(trial.path("code.py"), raising.replace("< 1", "< 9")).unwrap();
    trial.launch().said(0, &["resumed from", "rewards[0].args.file"]);
    assert_eq!(trial.outcome().series("train/reward").len(), 3);

    let only_groups = "def f(completions, **_): return [1 / (len(completions) == 1)]";
    four_rows().python_reward(only_groups, "").launch().said(1, &["fails on the group", "ZeroDivisionError"]);

    // Also when only the last evaluation is left.
    four_rows().set_file("data.eval", ROWS).python_reward(raising, "").launch().said(1, &["AssertionError"]);
}

#[test]
fn a_loop_an_exit_and_a_print_cost_only_their_own_samples() {
    let code = "import os, subprocess, sys
HERE = os.path.dirname(__file__)
with open(HERE + '/pids', 'a') as file: file.write(f\"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid} \")
def compute_score(solution_str, extra_info, **_):
    fault = extra_info['fault']
    try: os.mkdir(f'{HERE}/{fault}')
    except FileExistsError: return 1
    while fault == 'loop': pass
    if fault == 'exit': os._exit(3)
    print('{\"result\": 5}', sys.stdin.read()); os.write(1, b'\\xff\\x1b[2J\\n')
    return 1";
    let rows = ["loop", "exit", "print", "print"]
        .map(|fault| format!("{}\n", json!({"prompt": "a", "fault": fault})))
        .concat();
    let trial = four_rows().set_file("data.train", &rows).python_reward(code, "timeout_s: 3, workers: 1");
    let ended = trial.launch().said(0, &["failed on 2 of 16", "no result in 3s", "python: {\"result\": 5}"]);
    let pids = fs::read_to_string(trial.path("pids")).unwrap();
    assert!(
        pids.split_whitespace().count() == 6
            && eventually(|| !pids.split_whitespace().any(is_running))
            && !ended.stderr.contains('\x1b')
    );
    let outcome = trial.outcome();
    assert_eq!((outcome.metric(1, "rewards/python/failures"), outcome.metric(1, "train/reward")), (2.0, 14.0 / 16.0));
}

#[test]
fn no_worker_outlives_a_run_that_is_killed_or_stopped() {
    for (signal, status) in [("-KILL", None), ("-TERM", Some(75))] {
        let code = "import os\ndef compute_score(solution_str, **_):\n    os.symlink(str(os.getpid()), __file__ + '.pid')\n    while True: pass";
        let trial = four_rows().python_reward(code, "timeout_s: 600, workers: 1");
        let mut child = trial.command("exec 2>/dev/null;").spawn().unwrap();
        assert!(eventually(|| trial.path("code.py.pid").is_symlink()));
        std::process::Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap();
        assert_eq!(child.wait().unwrap().code(), status);
        assert!(eventually(|| !is_running(fs::read_link(trial.path("code.py.pid")).unwrap().to_str().unwrap())));
    }
}

#[test]
fn unscored_samples_leave_the_baseline_and_a_wrong_length_is_an_error() {
    let code = "def f(prompts, **_): return [[1, None, 0, 1], [None] * 4, [0.5] * 4, [1, float('nan'), 0, 0]][int(prompts[0])]";
    let check = |batch: Single<&Advantaged, Added<Advantaged>>, mut metrics: Single<&mut Metrics>| {
        let found =
            Vec::from_iter(batch.0.iter().map(|sample| (sample.advantages[0] * 3_f64.sqrt() * 1e3).round() / 1e3));
        assert_eq!(found, [1.0, -2.0, 1.0, 0.0, 0.0, 0.0, 0.0, 2.0, -1.0, -1.0]);
        metrics.set("checked", 1.0);
    };
    let outcome = four_rows()
        .python_reward(code, "")
        .run_with(|app| _ = app.add_systems(Update, check.in_set(AdvanceSystems::Record)));
    assert_eq!((outcome.metric(1, "checked"), outcome.metric(1, "train/reward")), (1.0, 0.5));
    assert!(
        outcome.metric(1, "train/grad_norm") > 0.0
            && outcome.rollouts.iter().filter(|one| one["reward"].is_null()).count() == 6
    );
    four_rows()
        .python_reward("def f(completions, **_): return [1]", "")
        .launch()
        .said(1, &["1 scores for 4 completions"]);
}

#[test]
fn an_edit_changes_neither_a_running_nor_a_resumed_run() {
    // The first worker exits after the edit, so that another has to load the code.
    let code = "import os, helper
def compute_score(solution_str, **_):
    if 'edited' not in open(__file__).read(6):
        for file in (__file__, helper.__file__): open(file, 'w').write('edited')
        os._exit(0)
    return helper.SCORE";
    let trial = four_rows().set("steps=2").python_reward(code, "workers: 1");
    fs::write(trial.path("helper.py"), "SCORE = 2").unwrap();
    trial.run_until(1);
    fs::write(trial.path("code.py"), code).unwrap();
    fs::write(trial.path("helper.py"), "SCORE = 3").unwrap();
    assert!(trial.refusal().contains("the files of `rewards[0].args.file` have changed"));
    assert_eq!(trial.outcome().rollouts.iter().filter(|one| one["reward"] == 2.0).count(), 15);
}

#[test]
fn a_group_is_scored_while_others_are_generated() {
    struct Counting(Arc<AtomicUsize>);
    impl RewardFunction for Counting {
        fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
            self.0.fetch_add(1, Ordering::SeqCst);
            Ok(vec![1.0.into(); attempts.len()])
        }
    }
    let trial = four_rows().set(r#"rewards=[(name: "counting")]"#);
    let calls = Arc::<AtomicUsize>::default();
    let shared = calls.clone();
    let watched = calls.clone();
    // The tick is held from before the world hears that generation has ended, so no job can have done this.
    let watch = move |app: &mut App| {
        let calls = watched.clone();
        app.add_observer(move |_: On<Add<Completions>>| assert!(eventually(|| calls.load(Ordering::SeqCst) == 4)));
    };
    trial
        .run_with_library(
            |library| library.rewards.register("counting", move |NoArgs| Ok(Box::new(Counting(shared.clone())))),
            watch,
        )
        .unwrap();
    assert_eq!(calls.load(Ordering::SeqCst), 4);
}

#[test]
fn an_http_reward_retries_a_bounded_number_of_times() {
    for (statuses, status, count) in [(&[503, 429, 200][..], 0, 3), (&[500], 1, 3), (&[400], 1, 1)] {
        let server = RewardServer::start(|_, number| {
            (statuses[number.min(statuses.len() - 1)], r#"{"scores": [1, 0, null, 0.5]}"#.into())
        });
        let url = &server.address;
        let trial = four_rows().set_all(&[
            "rollout.prompts_per_step=1",
            &format!(r#"rewards=[(name: "http", args: (url: "{url}", retries: 2, api_key_env: "KEY"))]"#),
        ]);
        Ended::from(trial.command("export KEY=secret;").output().unwrap())
            .said(status, &[if status == 0 { "reward  0.500" } else { "the server answered" }]);
        let requests = server.requests();
        assert!(
            requests.len() == count
                && requests[0].head.contains("Bearer secret")
                && !fs::read_to_string(trial.path("out/config.ron")).unwrap().contains("secret")
        );
        assert_eq!(
            (&requests[0].body["answer"], requests[0].body["completions"].as_array().unwrap().len()),
            (&json!("7"), 4)
        );
    }
}

#[test]
#[ignore = "needs pandas, datasets and math-verify; TIDEPOOL_GSM8K may name the real file"]
fn gsm8k_trains_as_it_is_and_as_verl_parquet_with_either_kind_of_reward() {
    let files = Trial::new("llama");
    let python = peer_python();
    let own = files.path("own.jsonl");
    fs::write(&own, (0..16).map(|n| format!("{}\n", json!({"question": format!("What is {n} less {n}, plus {}?", n % 9), "answer": format!("It is\n#### {}", n % 9)}))).collect::<String>()).unwrap();
    let raw = std::env::var("TIDEPOOL_GSM8K").map_or(own, Into::into);
    files.python("check_clients.py", &["parquet", raw.to_str().unwrap()]);
    for reward in ["verl_reward.py", "trl_reward.py"] {
        let code = fs::read_to_string(fixture("../reference").join(reward)).unwrap();
        let [raw, others @ ..] =
            [raw.clone(), files.path("pandas.parquet"), files.path("datasets.parquet")].map(|data| {
                let trial = Trial::new("llama")
                    .set_all(&[&format!("data.train={}", data.display()), "rollout.prompts_per_step=32"])
                    .python_reward(&code, "");
                Ended::from(trial.command(&format!("export TIDEPOOL_PYTHON={python};")).output().unwrap()).succeeded();
                let mut outcome = trial.outcome();
                // verl's layout names its own source, and stores only the result of a worked answer.
                for rollout in &mut outcome.rollouts {
                    rollout.as_object_mut().unwrap().retain(|key, _| key != "source" && key != "answer");
                }
                outcome
            });
        assert!(
            raw.series("train/grad_norm").iter().any(|&norm| norm > 0.0)
                && raw.rollouts.iter().all(|one| one["reward"].is_number())
        );
        others.iter().for_each(|other| other.assert_same_run(&raw));
    }
}

#[test]
fn a_worker_behaves_as_a_script_does() {
    let code = "import asyncio, statistics
asyncio.run(asyncio.sleep(0))
LOG = open(__file__ + '.log', 'w')
async def compute_score(solution_str, **_): return LOG.write(statistics.MINE)";
    let trial = four_rows().python_reward(code, "workers: 1");
    fs::write(trial.path("statistics.py"), "MINE = 'x'").unwrap();
    trial.launch().succeeded();
    assert_eq!(fs::read_to_string(trial.path("code.py.log")).unwrap().len(), 16);
    assert!(four_rows().set("data.answer_column=anwser").python_reward(DIGITS, "").refusal().contains("mean `answer`"));
}
