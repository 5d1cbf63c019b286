//! Ranks that split tensors, slice sequences or shard weights.

use serde_json::{Value, json};

use super::{PLAIN_DESCENT, PPO, assert_alike, finish, grpo, on_ranks, ppo, sampled, snapshot};
use crate::support::{
    Outcome, Trial, difference, fixture, plan, read_weights, relative_error, with_budget, with_least_budget,
};

const TENSOR: &str = "devices.tensor_parallel=2";
const CONTEXT: &str = "devices.context_parallel=2";
const SHARDED: &str = "devices.shard_weights=true";
const HELD_OUT: &str = "data.eval=[(path: \"builtin:sums/eval.jsonl\", take: 5)]";

fn laid_out(trial: Trial, ranks: usize, layout: &[&str]) -> Trial {
    on_ranks(trial, ranks).set_all(layout)
}

/// One step of continued pretraining on one row of `words`.
fn one_text(trial: Trial, words: usize) -> Trial {
    let path = trial.path("rows.jsonl");
    let text = String::from_iter((0..words).map(|word| format!("{} ", word * 7 % 10)));
    std::fs::write(&path, format!("{}\n", json!({"text": text}))).unwrap();
    trial
        .set_all(&["steps=1", "algorithm=(name: \"cpt\")", "rewards=[]", "rollout=(prompts_per_step: 1)"])
        .set(format!("data.train=[{path:?}]"))
}

#[test]
fn split_tensors_and_sliced_sequences_give_one_ranks_gradients_for_grpo_and_ppo() {
    for (trial, model, roles) in
        [(grpo as fn(&str) -> Trial, "llama_tied", &["policy"][..]), (ppo, "qwen3", &["policy", "critic"])]
    {
        let single = trial(model).run();
        for (ranks, layout) in
            [(2, &[TENSOR][..]), (2, &[CONTEXT]), (4, &[TENSOR]), (4, &[CONTEXT]), (4, &[TENSOR, CONTEXT, SHARDED])]
        {
            let outcome = finish(laid_out(trial(model), ranks, layout));
            eprintln!("{roles:?} on {ranks} ranks, {layout:?}: {:.1e}", assert_alike(&outcome, &single, model, roles));
            let saved = outcome.folder.join(format!("checkpoints/step_{}/policy", outcome.metrics.len() - 1));
            let mut saved = read_weights(&saved);
            saved.retain(|name, _| outcome.weights().contains_key(name));
            assert_eq!(relative_error(&outcome.weights(), &saved), 0.0);
        }
    }
}

#[test]
fn layouts_combine_with_adapters_clipping_entropy_recomputing_and_offload() {
    let trial = || {
        grpo("llama_tied").set_all(&[
            "steps=2",
            "policy.lora=(rank: 2)",
            "policy.optimizer=(kind: Sgd, lr: 1.0, momentum: 0.5, clip_grad_norm: 0.05)",
            "algorithm.entropy_loss=(name: \"default\", args: (entropy_coef: 0.1))",
            "train=(epochs: 2, micro_batch_tokens: 64, vocabulary_slice: 64, recompute: true)",
            "rollout.decode_slots=4",
            "rollout.top_p=0.9",
            "log.sum_pi_squared=true",
            HELD_OUT,
        ])
    };
    let single = trial().run();
    for (ranks, layout) in [(4, &[TENSOR, CONTEXT, SHARDED][..]), (3, &[SHARDED])] {
        let outcome = finish(with_least_budget(laid_out(trial(), ranks, layout)));
        assert!(outcome.metric(2, "memory/moved_bytes") > 0.0);
        assert_alike(&outcome, &single, "llama_tied", &["policy"]);
        assert!(relative_error(&outcome.weights(), &single.weights()) < 1e-5);
    }
}

#[test]
fn a_critic_can_adapt_the_policys_sharded_weights() {
    for model in ["llama", "llama_tied"] {
        let trial = || ppo(model).set_all(&["policy.lora=(rank: 2)", "critic.lora=(rank: 2)"]);
        let single = trial().run();
        let sharded = finish(laid_out(trial(), 2, &[SHARDED]));
        let [actual, expected] = [&sharded, &single].map(|outcome| outcome.metric(2, "critic/grad_norm"));
        assert!((actual / expected - 1.0).abs() < 1e-4, "{actual} and {expected}");
    }
}

#[test]
fn heads_vocabularies_and_sequences_need_not_divide_evenly() {
    // Four query heads share one key-value head, and 298 tokens are split four ways.
    let three = ["devices.context_parallel=3"];
    assert_alike(&finish(laid_out(ppo("qwen2"), 3, &three)), &ppo("qwen2").run(), "qwen2", &["policy", "critic"]);
    // Fewer tokens than ranks leave the last slice empty.
    let short = || one_text(Trial::new("llama"), 1).set(format!("policy.optimizer={PLAIN_DESCENT}"));
    assert_alike(&finish(laid_out(short(), 3, &three)), &short().run(), "llama", &["policy"]);

    let drawn =
        || grpo("llama_tied").set_all(&["policy.load_weights=false", "policy.config_overrides={\"vocab_size\": 301}"]);
    let split = finish(laid_out(drawn(), 4, &["devices.tensor_parallel=4"]));
    let single = drawn().run();
    assert_eq!(sampled(&split), sampled(&single));
    assert!(relative_error(&split.weights(), &single.weights()) < 1e-5);
}

#[test]
fn a_push_slices_the_weights_again_for_another_layout() {
    for adapters in ["policy.lora=None", "policy.lora=(rank: 2)"] {
        let trial = || grpo("llama").set_all(&["steps=2", "policy.optimizer.lr=0.1", adapters]);
        let single = trial().run();
        for (generators, layout) in [
            (1, [TENSOR, "devices.generation_tensor_parallel=1"]),
            (2, [SHARDED, "devices.generation_tensor_parallel=2"]),
        ] {
            let apart =
                laid_out(trial(), 2 + generators, &layout).set(format!("devices.generation_ranks={generators}"));
            assert_alike(&finish(apart.set("sync.bucket=5KiB")), &single, "llama", &["policy"]);
        }
    }
}

#[test]
fn a_checkpoint_moves_between_layouts() {
    let trial = |ranks, layout: &[&str]| {
        let settings = ["steps=5", "checkpoint=(every_steps: 1, keep: 0)"];
        laid_out(Trial::new("qwen3").set_all(&PPO).set_all(&settings), ranks, layout)
    };
    let saved = |outcome: &Outcome, step: usize| outcome.folder.join(format!("checkpoints/step_{step}"));
    let unbroken = finish(trial(1, &[]));
    // Each layout takes one step from the checkpoint of the one before.
    let layouts = [(2, &[TENSOR][..]), (3, &[SHARDED]), (4, &[TENSOR, CONTEXT, SHARDED]), (1, &[])];
    let mut chain: Vec<Outcome> = Vec::new();
    for ((ranks, layout), step) in layouts.into_iter().zip(2..) {
        let origin = saved(chain.last().unwrap_or(&unbroken), step - 1);
        let resume = format!("checkpoint.resume=From({origin:?})");
        let outcome = finish(trial(ranks, layout).set_all(&[&resume, &format!("steps={step}")]));
        for role in ["policy", "critic"] {
            let change = |after: &Outcome, before: &std::path::Path| {
                difference(&read_weights(&saved(after, step).join(role)), &read_weights(&before.join(role)))
            };
            let error = relative_error(&change(&outcome, &origin), &change(&unbroken, &saved(&unbroken, step - 1)));
            assert!(error < 1e-3, "{role} on {layout:?}: {error}");
        }
        chain.push(outcome);
    }
    assert_eq!(sampled(&chain[3]), sampled(&unbroken));
}

#[test]
fn split_or_sharded_weights_take_half_the_memory() {
    // Without moments, all that the allocator has out at the end is weights.
    let held = |ranks, layout: &[&str]| {
        let trial = laid_out(Trial::mid_sized().set_all(&["steps=1", "policy.optimizer.kind=Sgd"]), ranks, layout);
        trial.launch().succeeded();
        let allocated = |device: &Value| device["measured"]["allocated_bytes"].as_f64().unwrap();
        Vec::from_iter(snapshot(&trial, "out")["devices"].as_array().unwrap().iter().map(allocated))
    };
    let whole = held(1, &[])[0];
    for layout in [TENSOR, SHARDED] {
        let shares = Vec::from_iter(held(2, &[layout]).iter().map(|bytes| bytes / whole));
        eprintln!("{layout}: {shares:?} of {whole}");
        assert!(shares.len() == 2 && shares.iter().all(|share| (0.49..0.52).contains(share)));
    }
}

#[test]
fn slices_of_a_long_sequence_take_half_the_memory() {
    let peak = |ranks, layout: &[&str], words| {
        let trial = one_text(Trial::mid_sized(), words).set_all(&[
            "policy.config_overrides={\"max_position_embeddings\": 8192}",
            "train=(recompute: false, micro_batch_tokens: 8192)",
        ]);
        let trial = laid_out(trial, ranks, layout);
        let planned = plan(&trial).peak_bytes() as f64;
        let longest = plan(&trial).to_string();
        assert!(words == 2 || longest.contains("up to 4096 tokens"), "{longest}");
        let measured = finish(trial).metric(1, "memory/train_peak_bytes");
        assert!(measured <= planned, "{measured} was planned as {planned}");
        measured
    };
    let activations = |ranks, layout: &[&str]| peak(ranks, layout, 2048) - peak(ranks, layout, 2);
    let whole = activations(1, &[]);
    let sliced = activations(2, &[CONTEXT]);
    eprintln!("{sliced} of {whole}");
    assert!((0.45..0.56).contains(&(sliced / whole)));
}

#[test]
fn on_one_device_layers_stream_through_a_budget_below_the_weights() {
    let trial = || {
        one_text(Trial::mid_sized(), 30)
            .set_all(&["steps=2", "train=(micro_batch_tokens: 64, vocabulary_slice: 64, recompute: false)"])
    };
    let unlimited = trial().run();
    let weight_bytes: usize = unlimited.weights().values().map(|tensor| 4 * tensor.numel()).sum();
    let limited = with_budget(trial(), weight_bytes as u64 * 2 / 3).run();
    assert_eq!(relative_error(&limited.weights(), &unlimited.weights()), 0.0);
}

#[test]
fn a_layout_that_does_not_divide_is_refused_with_those_that_do() {
    let refusal = |model, ranks, layout: &[&str]| {
        format!("{:#}", tidepool::Plan::new(&laid_out(Trial::new(model), ranks, layout).config(), None).err().unwrap())
    };
    for (model, ranks, layout, words) in [
        (
            "llama",
            4,
            &["devices.tensor_parallel=4"][..],
            "2 key-value head(s), 48 MLP columns and 298 tokens; on 4 ranks, use 1 or 2",
        ),
        ("llama", 3, &[TENSOR], "2 does not divide the 3 training rank(s); use 1 or 3"),
        ("llama", 2, &[TENSOR, CONTEXT], "context_parallel"),
        ("llama", 2, &["devices.tensor_parallel=0"], "0 does not divide"),
        ("llama", 3, &[TENSOR, "devices.generation_ranks=1"], "the 1 generating rank(s)"),
        ("llama", 2, &["devices.generation_tensor_parallel=2"], "no rank only generates"),
    ] {
        let message = refusal(model, ranks, layout);
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_plan_whose_weights_do_not_fit_advises_a_layout_in_which_they_do() {
    let model = format!("policy.model={}", fixture("shapes/llama3_70b").display());
    let trial =
        Trial::new("llama").set_all(&[&model, "policy.precision=Bf16", "devices.host_memory=200GiB", "steps=1"]);
    let planned = |trial: &Trial| tidepool::Plan::new(&trial.config(), Some("32xH100")).unwrap().to_json();
    let plain = planned(&trial);
    assert!(plain["streamed_weight_bytes"].as_u64() > Some(60 << 30), "{plain}");
    let advised = plain["advised_settings"].as_array().unwrap().iter().map(|setting| setting.as_str().unwrap());
    let advised = planned(&trial.set_all(&Vec::from_iter(advised)));
    assert!(advised["fits"] == true && advised["moved_bytes_per_step"] == 0, "{advised}");
    assert_eq!(advised["streamed_weight_bytes"], 0);
}

#[test]
fn the_recipes_for_gpus_fit_their_cards() {
    for (recipe, model, cards) in
        [("node", "qwen3_8b", "8xH100"), ("experts_node", "qwen3_30b_a3b", "8xH100"), ("slurm", "qwen3_32b", "16xH100")]
    {
        let settings = [
            &format!("policy.model={}", fixture("shapes").join(model).display()),
            "data.train=[\"builtin:sums/train.jsonl\"]",
            "devices.host_memory=100GiB",
            "steps=1",
        ];
        let path = fixture("../../assets/configs").join(recipe).with_extension("ron");
        let config = tidepool::Config::from_file(&path, &settings.map(String::from)).unwrap();
        let plan = tidepool::Plan::new(&config, Some(cards)).unwrap().to_json();
        assert!(plan["fits"] == true && plan["peak_disk_bytes"] == 0, "{plan}");
    }
}
