//! Real runs under a budget. Those that measure memory run the command, because the allocator serves a whole process.

use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;
use tch::{Kind, Tensor};
use tidepool::Plan;
use tidepool::prelude::{
    Access, Added, AdvanceSystems, App, Entity, IntoScheduleConfigs, Job, Query, RegisterKernel, Retry, Stage, Update,
};

use crate::support::*;

/// Settled by hand, so that they do not follow the budget.
const SHAPES: [&str; 4] = [
    "train.micro_batch_tokens=96",
    "train.vocabulary_slice=128",
    "rollout.decode_slots=16",
    "rollout.kv_cache_tokens=300",
];

fn run_command(trial: Trial) -> Outcome {
    trial.launch().succeeded();
    trial.outcome()
}

fn measured_peak(outcome: &Outcome) -> u64 {
    (0..outcome.metrics.len()).map(|step| outcome.metric(step, "memory/peak_bytes") as u64).max().unwrap()
}

#[test]
fn every_placement_gives_the_same_bits() {
    tidepool_torch::poison_cpu_memory();
    for precision in ["policy.precision=F32", "policy.precision=Bf16"] {
        let trial = || {
            Trial::new("qwen3").set_all(&SHAPES).set_all(&[KL_LOSS, precision, "steps=3", "train.updates_per_step=2"])
        };
        let unlimited = trial().run();
        assert_eq!(unlimited.series("memory/moved_bytes"), [0.0; 3]);
        let everything =
            r#"devices.offload=["weights", "gradients", "optimizer_state", "kv_cache", "activations", "experience"]"#;
        for (placed, moves) in [
            (with_least_budget(trial()), "memory/moved_disk_bytes"),
            (
                with_least_budget(trial().set_all(&["train.recompute=false", "devices.host_memory=100KiB"])),
                "memory/moved_host_bytes",
            ),
            (with_least_budget(trial().set("devices.pin=optimizer_state")), "memory/moved_disk_bytes"),
            (trial().set(everything), "memory/moved_disk_bytes"),
        ] {
            let settings = placed.overrides.clone();
            let outcome = placed.run();
            assert!(outcome.metric(3, moves) > 0.0, "{settings:?}");
            assert_eq!(relative_error(&outcome.weights(), &unlimited.weights()), 0.0, "{settings:?}");
            assert_eq!(outcome.rollouts, unlimited.rollouts, "{settings:?}");
            assert!(
                outcome.rollouts.iter().all(|line| line["weight_version"] == 2 * (line["step"].as_u64().unwrap() - 1))
            );
        }
    }
}

#[test]
fn logits_are_kept_only_with_memory_to_spare_which_saves_one_product_and_changes_no_bit() {
    let trial = || Trial::new("qwen3").set_all(&SHAPES).set_all(&[KL_LOSS, "steps=1", "train.recompute=false"]);
    let trials = [trial().set("rollout.temperature=0.7"), with_least_budget(trial().set("rollout.temperature=0.7"))];
    assert_eq!(trials.each_ref().map(|trial| plan(trial).to_json()["shapes"]["keep_logits"].take()), [true, false]);
    let just_short = plan(&with_budget(trial(), plan(&trial()).peak_bytes() - 1)).to_json();
    assert!(just_short["shapes"]["keep_logits"] == false && just_short["moved_bytes_per_step"] == 0, "{just_short}");
    let [kept, recomputed] = trials.map(Trial::run);
    assert_eq!(relative_error(&kept.weights(), &recomputed.weights()), 0.0);
    let config: serde_json::Value = read_json(model_folder("qwen3").join("config.json"));
    let per_row = 2.0 * config["vocab_size"].as_f64().unwrap() * config["hidden_size"].as_f64().unwrap();
    let rows = (recomputed.metric(1, "timing/train_flops") - kept.metric(1, "timing/train_flops")) / per_row;
    assert!(rows.fract() == 0.0 && (1.0..=kept.metric(1, "sample/generated_tokens")).contains(&rows), "{rows}");
}

#[test]
fn ten_swaps_at_a_rate_of_0_change_nothing() {
    tidepool_torch::poison_cpu_memory();
    for (model, lora) in ["llama", "llama_tied"].into_iter().flat_map(|model| [(model, "None"), (model, "(rank: 2)")]) {
        let settings = ["steps=10", "policy.optimizer.lr=0", KL_LOSS, &format!("policy.lora={lora}")];
        let trial = || Trial::new(model).set_all(&SHAPES).set_all(&settings);
        let swapped = with_least_budget(
            trial().set_all(&[r#"devices.offload=["weights", "adapters"]"#, "devices.host_memory=60KiB"]),
        )
        .run();
        assert!(swapped.series("memory/moved_bytes").iter().all(|&bytes| bytes > 0.0));
        assert_eq!(relative_error(&swapped.weights(), &trial().set("steps=0").run().weights()), 0.0);
        assert_eq!(swapped.rollouts, trial().set("policy.lora=None").run().rollouts);
    }
}

#[test]
fn the_budget_holds_through_evaluation_and_steps_with_nothing_to_train() {
    for precision in ["policy.precision=F32", "policy.precision=Bf16"] {
        // So few completions match that in some steps none does.
        let trial = || {
            let settings = [
                "steps=6",
                "rewards.0.args.pattern=^[a-d]",
                "eval=(every_steps: 2, max_new_tokens: 3)",
                "checkpoint.every_steps=3",
                precision,
            ];
            Trial::mid_sized().set_all(&settings).set_file("data.eval", &"{\"prompt\": \"Add 1 and 2.\"}\n".repeat(20))
        };
        let least = plan(&trial()).least_budget_bytes();
        for budget in [least, 2 * least] {
            let outcome = run_command(with_budget(trial(), budget));
            assert!(measured_peak(&outcome) <= budget, "{precision}: {} of {budget}", measured_peak(&outcome));
            let idle_shares = outcome.series("train/zero_variance_fraction");
            assert!(idle_shares.contains(&1.0) && idle_shares.iter().any(|&share| share < 1.0), "{idle_shares:?}");
            assert!(outcome.metric(6, "memory/moved_bytes") > 0.0 && outcome.metrics[6]["eval/reward"].is_number());
        }
    }
}

#[test]
fn memory_and_open_files_are_flat_over_a_long_run() {
    let trial = with_least_budget(Trial::new("llama").set_all(&SHAPES).set_all(&[
        KL_LOSS,
        "steps=500",
        "rollout.prompts_per_step=1",
        "rollout.max_new_tokens=3",
        "devices.host_memory=100KiB",
        "log.rollouts=Off",
        "checkpoint.every_steps=7",
    ]));
    let mut child = trial.command("").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let process = format!("/proc/{}", child.id());
    let mut samples = Vec::new();
    for line in std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap())).map(Result::unwrap) {
        if ["step  20/", "step 447/"].iter().any(|start| line.starts_with(start)) {
            let status = fs::read_to_string(format!("{process}/status")).unwrap();
            let kibibytes = status
                .lines()
                .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse::<i64>().ok());
            samples.push((kibibytes.unwrap(), fs::read_dir(format!("{process}/fd")).unwrap().count()));
        }
    }
    assert!(child.wait().unwrap().success());
    let [(early_memory, early_files), (late_memory, late_files)] = samples[..] else { panic!("{samples:?}") };
    // A log or a checkpoint's file may be open at either moment.
    assert!(late_memory - early_memory < 4096 && late_files <= early_files + 3, "{samples:?}");
    assert_eq!(fs::read_dir(trial.path("out")).unwrap().count(), 9, "no spill file is left");
}

#[test]
fn nothing_moves_with_room_and_about_the_shortfall_without() {
    let trial = || {
        Trial::mid_sized().set_all(&SHAPES).set_all(&[
            "steps=3",
            "train.recompute=false",
            "algorithm.entropy_loss.args.entropy_coef=0.01",
        ])
    };
    let needed = plan(&trial()).peak_bytes();
    assert_eq!(with_budget(trial(), needed).run().series("memory/moved_bytes"), [0.0; 3]);
    // Out and back, to within the size of one layer's moments.
    let shortfall = needed as f64 / 10.0;
    let shard = 2e6;
    let moved = with_budget(trial(), needed - needed / 10).run().metric(3, "memory/moved_bytes") / 2.0;
    assert!((shortfall - shard..shortfall + shard).contains(&moved), "{moved} moved for {shortfall}");
}

#[test]
fn the_plan_is_close_above_the_measured_peak() {
    for settings in [
        &["policy.precision=F32"][..],
        &["policy.precision=Bf16"],
        &["train.recompute=true"],
        &["rollout.top_p=0.9"],
        &["policy.lora=(rank: 16)"],
    ] {
        // The plan is for completions of full length, which only some steps come near.
        let trial = Trial::mid_sized().set_all(&[KL_LOSS, "steps=5", "rollout.max_new_tokens=40"]).set_all(settings);
        let planned = plan(&trial).peak_bytes();
        let ratio = planned as f64 / measured_peak(&run_command(trial)) as f64;
        assert!((1.0..1.15).contains(&ratio), "{settings:?}: {ratio}");
    }
}

#[test]
fn a_plan_needs_only_config_json_and_knows_cards_by_name() {
    let trial = Trial::new("llama").set("policy.precision=Auto");
    let config = json!({
        "model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
        "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4,
    });
    fs::write(trial.path("config.json"), config.to_string()).unwrap();
    let setting = format!("policy.model={}", trial.folder.path().display());
    let config = trial.set_all(&[&setting, "devices.host_memory=200GiB"]);
    let plan = Plan::new(&config.config(), Some("h100")).unwrap().to_json();
    // Qwen2.5-7B has 7,615,616,512 parameters.
    let state = json!({"gradients": 30_462_466_048_u64, "master_weights": 30_462_466_048_u64, "optimizer_state": 60_924_932_096_u64, "weights": 15_231_233_024_u64});
    assert_eq!(
        (&plan["fits"], &plan["model_state_bytes"], &plan["peak_disk_bytes"]),
        (&json!(true), &state, &json!(0))
    );
    assert!(
        plan["peak_bytes"].as_u64() <= plan["budget_bytes"].as_u64() && plan["moved_bytes_per_step"].as_u64() > Some(0)
    );
    let too_hopeful = Plan::new(&config.set("devices.memory=80GiB").config(), Some("L4")).unwrap();
    assert!(too_hopeful.peak_bytes() <= 21 << 30);
    assert!(
        Plan::new(&Trial::new("llama").config(), Some("H10")).is_err_and(|error| error.to_string().contains("`H100`"))
    );
}

#[test]
fn a_run_that_cannot_fit_is_refused_with_a_budget_that_does() {
    let trial = Trial::mid_sized().set("devices.memory=1MiB");
    let output = trial.command("").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(2) && message.contains("policy.lora") && !trial.path("out").exists(),
        "{message}"
    );
    let least = plan(&trial).least_budget_bytes();
    assert!(!plan(&with_budget(Trial::mid_sized(), least - 1)).fits());
    run_command(trial.set(format!("devices.memory={}", message.split('"').nth(1).unwrap())));
}

#[test]
fn shapes_shrink_with_the_budget_and_every_budget_from_the_least_up_fits() {
    let trial = Trial::mid_sized().set_all(&["rollout.max_new_tokens=100", KL_LOSS]);
    let mut config = trial.config();
    let least = plan(&trial).least_budget_bytes();
    let shapes = [10, 11, 13, 20, 30, 50, 100].map(|tenths| {
        config.run.devices.memory = Some(tidepool_config::ByteSize(least * tenths / 10));
        let plan = Plan::new(&config, None).unwrap();
        assert!(plan.fits() && plan.peak_bytes() <= least * tenths / 10);
        plan.to_json()["shapes"].take()
    });
    let [tight, .., ample] = &shapes;
    assert!(shapes.iter().any(|shapes| shapes["recompute"] == true) && ample["recompute"] == false, "{shapes:?}");
    for shape in ["micro_batch_tokens", "decode_slots", "kv_cache_tokens"] {
        assert!(tight[shape].as_u64() < ample[shape].as_u64(), "{shapes:?}");
    }
}

#[test]
fn a_run_that_is_said_to_fit_survives_prompts_that_its_sample_missed() {
    let rows = |text: String, count| format!("{}\n", json!({"prompt": text})).repeat(count);
    let short = rows("Add 1 and 2.".into(), 64);
    // The longest rows are over the context, or have fewer tokens than some shorter ones.
    for (data, is_small) in [
        ([short.clone(), rows("7".repeat(3000), 64), rows("7".repeat(900), 200)], false),
        ([short, rows("Add and ".repeat(60), 64), rows("7".repeat(470), 200)], true),
    ] {
        let trial = Trial::new("qwen2")
            .set_all(&["rollout.prompts_per_step=8", "rollout.kv_cache_tokens=2000"])
            .set_file("data.train", &data.concat());
        let least = plan(&trial).least_budget_bytes();
        assert_eq!(least < 4 << 20, is_small, "{least}");
        assert_eq!(with_budget(trial, least).run().metrics.len(), 3);
    }
}

#[test]
fn a_spill_disk_that_fills_up_is_a_clear_error() {
    // A limit on file size makes writes fail as a full disk does, and needs no privilege.
    let trial = with_least_budget(Trial::mid_sized());
    let output = trial.command("trap '' XFSZ; ulimit -f 2000;").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    let last = message.lines().last().unwrap();
    assert!(
        output.status.code() == Some(1)
            && last.starts_with("error: cannot spill to out: ")
            && last.contains("`devices.spill_folder`"),
        "{message}"
    );
}

#[test]
fn a_spill_folder_in_memory_is_reported() {
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let trial =
        with_least_budget(Trial::new("llama")).set(format!("devices.spill_folder={}", in_memory.path().display()));
    let output = trial.command("").output().unwrap();
    assert!(output.status.success() && String::from_utf8(output.stderr).unwrap().contains("is itself in memory"));
    let not_a_folder = trial.set_file("devices.spill_folder", "");
    assert!(Plan::new(&not_a_folder.config(), None).is_err_and(|error| error.to_string().contains("not a folder")));
}

/// Makes an allocation fail in the middle of the first `failures` jobs of `phase`.
fn fail_allocations(phase: &'static str, failures: usize) -> impl FnOnce(&mut App) {
    struct Hog;
    let count = AtomicUsize::new(0);
    move |app| {
        let sabotage = move |mut jobs: Query<&mut Job, Added<Job>>| {
            for mut job in jobs.iter_mut().filter(|job| job.phase == phase && count.fetch_add(1, SeqCst) < failures) {
                let middle = job.stages.len() * 3 / 4;
                job.stages.insert(middle, Stage::new(Hog));
            }
        };
        app.add_systems(Update, sabotage.in_set(AdvanceSystems::Record)).register_kernel(|Hog, context| {
            let _ = Tensor::empty(1_i64 << 55, (Kind::Float, context.device()));
            Ok(())
        });
    }
}

#[test]
fn a_failed_allocation_is_retried_in_smaller_shapes() {
    let trial = |shapes: &[&str]| {
        Trial::new("qwen3").set_all(&SHAPES).set_all(&[KL_LOSS, "train.updates_per_step=2"]).set_all(shapes)
    };
    for (phase, halved) in [
        ("train", "train.micro_batch_tokens=48"),
        ("reference", "train.micro_batch_tokens=48"),
        ("generate", "rollout.decode_slots=8"),
    ] {
        let expected = trial(&[halved]).run();
        for placed in [trial(&[]), with_least_budget(trial(&["devices.host_memory=100KiB"]))] {
            let outcome = placed.run_with(fail_allocations(phase, 1));
            assert_eq!(outcome.metric(1, "memory/retries"), 1.0);
            for key in ["train/loss", "train/grad_norm", "train/kl"] {
                assert!((outcome.metric(2, key) / expected.metric(2, key) - 1.0).abs() < 1e-3, "{phase}: {key}");
            }
            assert!(
                (outcome.metric(1, "train/loss") - expected.metric(1, "train/loss")).abs() < 1e-5,
                "nothing is counted twice"
            );
        }
    }
    // For ever, or once the weights have begun to change, it is an error.
    for (phase, failures) in [("train", usize::MAX), ("update", 1)] {
        let error = format!("{:#}", trial(&[]).try_run_with(fail_allocations(phase, failures)).unwrap_err());
        assert!(error.contains("out of memory") && error.contains("lower `devices.memory`"), "{error}");
    }
}

/// A stage that runs out of memory its first few times.
struct Flaky {
    failures_left: AtomicUsize,
    /// What it asks to change before it fails.
    written: Option<Entity>,
}

/// Puts `make`'s stage into the first job of `phase`, late in it, and gives `make` the stage that will follow.
fn insert_flaky(phase: &'static str, make: impl Fn(&Stage) -> Stage + Send + Sync + 'static) -> impl FnOnce(&mut App) {
    let num_seen = AtomicUsize::new(0);
    let insert = move |mut jobs: Query<&mut Job, Added<Job>>| {
        for mut job in jobs.iter_mut().filter(|job| job.phase == phase && num_seen.fetch_add(1, SeqCst) == 0) {
            let index = job.stages.len() * 3 / 4;
            let stage = make(&job.stages[index]);
            job.stages.insert(index, stage);
        }
    };
    |app| {
        app.add_systems(Update, insert.in_set(AdvanceSystems::Record)).register_kernel(|stage: &Flaky, context| {
            if let Some(resource) = stage.written {
                context.write(resource)?;
            }
            if stage.failures_left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
                let _ = Tensor::empty(1_i64 << 55, (Kind::Float, context.device()));
            }
            Ok(())
        });
    }
}

fn flaky(failures: usize, written: Option<Entity>) -> Stage {
    Stage::new(Flaky { failures_left: failures.into(), written })
        .needs(Access::Write, written)
        .retry(Retry::BeforeWriting)
}

#[test]
fn a_stage_that_may_be_repeated_is_retried_after_evicting_and_changes_no_bit() {
    tidepool_torch::poison_cpu_memory();
    let trial = || Trial::new("qwen3").set_all(&SHAPES).set_all(&[KL_LOSS, "train.updates_per_step=2"]);
    let unbroken = trial().run();
    for (phase, step) in [("load_policy", 0), ("train", 1), ("update", 1)] {
        for placed in [trial(), with_least_budget(trial().set("devices.host_memory=100KiB"))] {
            let outcome = placed.run_with(insert_flaky(phase, |_| flaky(2, None)));
            assert_eq!(outcome.metric(step, "memory/retries"), 2.0, "{phase}");
            assert!(outcome.metric(2, "memory/moved_bytes") > 0.0, "{phase}");
            outcome.assert_same_run(&unbroken);
        }
    }
}

#[test]
fn an_update_is_not_repeated_for_ever_or_once_it_has_written() {
    let for_ever: fn(&Stage) -> Stage = |_| flaky(usize::MAX, None);
    let after_writing: fn(&Stage) -> Stage = |next| {
        let weights = next.needs.iter().find(|need| need.access == Access::Write).unwrap();
        flaky(1, Some(weights.resource))
    };
    for make in [for_ever, after_writing] {
        let error = format!("{:#}", Trial::new("qwen3").try_run_with(insert_flaky("update", make)).unwrap_err());
        assert!(error.contains("`update` failed") && error.contains("lower `devices.memory`"), "{error}");
    }
}

#[test]
fn the_doctor_tests_the_device_offline_and_alone() {
    let variables = [("HF_HUB_OFFLINE", "1"), ("RANK", "1"), ("WORLD_SIZE", "2")];
    let output = Command::new(env!("CARGO_BIN_EXE_tidepool")).arg("doctor").envs(variables).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() && report.contains("\nlibtorch ") && report.contains("ok      offloads to disk"),
        "{report}"
    );
}
