//! Every algorithm and every part, from a config to the end of a run.

use std::fs;

use tch::{Kind, Tensor};
use tidepool::algorithm::*;
use tidepool::anyhow::Result;
use tidepool::experience::Samples;
use tidepool::prelude::{Added, AdvanceSystems, App, IntoScheduleConfigs, Setup, Single, Update};

use crate::support::*;

const EXPERT: &str = "data.expert=builtin:sums/demonstrations.jsonl";
const OFFLINE: [&str; 3] = ["sft", "cpt", "dpo"];
const DISTILLING: [&str; 2] = ["on_policy_distill", "jsd"];

/// A random model starts with a digit in about one completion of twenty.
fn digits() -> Trial {
    let task = [
        "rewards.0.args.pattern=^[0-9]",
        "rollout=(prompts_per_step: 2, completions_per_prompt: 32, max_new_tokens: 2)",
    ];
    Trial::new("qwen3").set_all(&task).set_all(&[
        "policy.optimizer.lr=1e-2",
        "checkpoint.at_end=false",
        "log.rollouts=Off",
    ])
}

fn ends(series: &[f64]) -> (f64, f64) {
    let mean = |part: &[f64]| part.iter().sum::<f64>() / part.len() as f64;
    (mean(&series[..2]), mean(&series[series.len() - 2..]))
}

/// A model with the policy's tokenizer that has learned the task.
fn teacher() -> (Outcome, String) {
    let taught = digits().set("steps=12").run();
    let setting = format!("teacher.model={}", taught.folder.join("model").display());
    (taught, setting)
}

#[test]
fn every_algorithm_with_rewards_raises_them() {
    let library = Algorithms::default();
    assert_eq!(library.presets.names().len(), 24);
    for name in library.presets.names().into_iter().filter(|name| !OFFLINE.contains(name) && !DISTILLING.contains(name))
    {
        let trial = digits().set_all(&["steps=12", &format!("algorithm=(name: {name:?})"), "critic.optimizer.lr=1e-3"]);
        let (before, after) =
            ends(&if name.starts_with("mix") { trial.set(EXPERT) } else { trial }.run().series("train/reward"));
        assert!(before < 0.25 && after > before + 0.3, "{name}: from {before} to {after}");
    }
}

#[test]
fn distillation_moves_its_divergence_with_no_reward() {
    let (_folder, teacher) = teacher();
    let series = |settings: &[&str], key| {
        ends(&digits().set_all(&["steps=12", "rewards=[]", &teacher]).set_all(settings).run().series(key))
    };
    let (before, after) = series(&["algorithm=(name: \"on_policy_distill\")"], "advantage/kl/mean");
    assert!(after < before / 2.0, "from {before} to {after}");
    let (before, after) =
        series(&["algorithm=(name: \"jsd\", advantage: (args: (lambda_coef: 0)))"], "advantage/jsd/mean");
    assert!(after < before / 2.0, "from {before} to {after}");
    // Between 0 and 1 the reference's formula rewards disagreement, and the policy does seek that reward.
    let (before, after) = series(&["algorithm=(name: \"jsd\")"], "advantage/advantages/mean");
    assert!(after > before, "from {before} to {after}");
}

#[test]
fn every_part_is_reachable_and_changes_the_run() {
    let library = Algorithms::default();
    let (_folder, teacher) = teacher();
    let run = |settings: &[&str]| {
        let small = [
            "steps=3",
            "rollout=(prompts_per_step: 2, completions_per_prompt: 6, max_new_tokens: 6)",
            "train.updates_per_step=2",
        ];
        let rewards = r#"rewards=[(name: "regex", args: (pattern: "[0-9]")), (name: "regex", args: (pattern: "[a-m]"), weight: 0.3)]"#;
        digits().set_all(&small).set_all(&[rewards, "policy.optimizer.lr=1e-3", &teacher]).set_all(settings).run()
    };
    let plain = run(&[]).weights();
    let advantages = library
        .advantages
        .names()
        .into_iter()
        // `python` has no meaning without a file, and `python_parts` tests it with one.
        .filter(|name| !["none", "python"].contains(name))
        .map(|name| format!("advantage.name={name}"));
    let divergences = library.kl_fns.names().into_iter().filter(|&name| name != "none");
    let divergences = divergences.flat_map(|name| {
        ["kl_loss", "kl_penalty"].map(|field| format!("{field}=(name: {name:?}, args: (kl_coef: 0.5))"))
    });
    let others = [
        r#"advantage=(name: "clipb", args: (mu: 0.2))"#,
        r#"advantage=(name: "clipv", args: (mu: 0.1, max_frac: 0.5))"#,
        "advantage.args.rank_penalty=0.5",
        "advantage.args=(std_threshold: 0.3, duplicate_experiences: true)",
        r#"importance_sampling=(name: "icepop", args: (ratio_max: 0.5))"#,
        r#"importance_sampling=(name: "seq-mask-tis", args: (ratio_min: 1.5))"#,
        r#"reward_shaping=(name: "stop_properly")"#,
        r#"reward_scaling=(name: "linear", args: (source_max: 0.2))"#,
        "overlong_filtering=true",
    ];
    // These are GRPO on episodes of one turn with no outlier, so that is what they must give.
    let like_grpo = ["grpo", "grpo_verl", "step_wise_grpo"].map(|name| format!("advantage.name={name}"));
    for setting in advantages.chain(divergences).chain(others.map(String::from)) {
        let change = relative_error(&run(&[&format!("algorithm.{setting}")]).weights(), &plain);
        let may_be_either = ["advantage.name=clipb", "advantage.name=clipv"].contains(&&*setting);
        assert!(
            change.is_finite() && (may_be_either || (change > 1e-6) != like_grpo.contains(&setting)),
            "{setting}: {change}"
        );
    }
    assert!(relative_error(&run(&["algorithm.importance_sampling.name=untruncated"]).weights(), &plain) < 1e-4);
}

#[test]
fn what_cannot_work_is_refused_before_any_model_is_looked_at() {
    for (settings, words) in [
        (&["algorithm.policy_loss.name=dpo"][..], "the policy loss takes no advantages"),
        (&["algorithm.policy_loss.name=dpo", "algorithm.advantage.name=none"], "needs pairs"),
        (&["algorithm.advantage.name=none"], "the policy loss needs advantages"),
        (&["algorithm.name=dpo", "algorithm.policy_loss.name=sft"], "would train on rejected responses"),
        (&["algorithm.name=sft", "algorithm.policy_loss.name=ppo", "algorithm.advantage.name=grpo"], "needs rollouts"),
        (&["algorithm.name=on_policy_distill"], "teacher: is required"),
        (&["algorithm.name=raft", "algorithm.kl_penalty.name=k1"], "does not read"),
        (&["algorithm.name=mix"], "data.expert: needs at least one file"),
        (&["algorithm.policy_loss.name=mix"], "use both or neither"),
        (&[EXPERT], "read only by the sample strategy `mix`"),
        (
            &["algorithm.kl_loss=(name: \"k2\", args: (adaptive: true, target_kl: 1, horizon: 9))"],
            "only a `kl_penalty` can be adaptive",
        ),
        (&["algorithm.importance_sampling.name=tis", "algorithm.old_logprobs=Sampler"], "must be `Trainer`"),
        (&["algorithm.name=dapo", "rollout.completions_per_prompt=1"], "must be at least 2"),
        (&["algorithm.loss_scale_factor=9"], "applies only to the mode"),
        (&["rewards=[]"], "needs at least one reward"),
        (&["policy.optimizer.momentum=0.9"], "is SGD's"),
        (&["epochs=2", "steps=3"], "`steps` is set too"),
    ] {
        let trial = Trial::new("llama").set("policy.model=/absent").set_all(settings);
        let outcome = tidepool::Config::from_file(&trial.path("config.ron"), &trial.overrides);
        let message = outcome.map_or_else(|error| format!("{error:#}"), |_| trial.refusal());
        assert!(message.contains(words), "{settings:?}: {message}");
    }
    let other_family = format!("teacher.model={}", model_folder("llama").display());
    assert!(
        Trial::new("qwen3")
            .set_all(&["algorithm.name=jsd", &other_family])
            .refusal()
            .contains("its tokenizer is not the policy's")
    );
}

#[test]
fn arguments_merge_and_a_presets_own_defaults_take_effect() {
    let resolved = |algorithm: &str| {
        let trial = Trial::new("llama").set_all(&[&format!("algorithm={algorithm}"), "rollout=(max_new_tokens: 10)"]);
        drop(trial.set_up().unwrap());
        tidepool::Config::from_file(&trial.path("out/config.ron"), &[]).unwrap().run
    };
    let dapo = resolved("(name: \"dapo\", policy_loss: (args: (clip_range: 0.1)))");
    assert!(
        dapo.algorithm
            .policy_loss
            .unwrap()
            .to_string()
            .starts_with("ppo (clip_range: 0.1, clip_range_low: None, clip_range_high: 0.28,")
    );
    assert_eq!(dapo.rollout.completions_per_prompt, Some(16));
    assert_eq!(
        [dapo.algorithm.group_filter, dapo.algorithm.reward_shaping].map(|part| part.unwrap().name),
        ["dynamic_sampling", "overlong"]
    );
    assert_eq!(resolved("(name: \"gspo\")").algorithm.loss_agg_mode.unwrap(), "seq-mean-token-mean");
}

#[test]
fn remax_and_clipv_get_their_inputs() {
    let trial = Trial::new("qwen3").set_all(&["steps=1", "train.vocabulary_slice=50", "log.sum_pi_squared=true"]);
    let (Replayed { samples, .. }, outcome) = trial.set("algorithm.advantage.name=clipv").record();
    let twin = Twin::load(&model_folder("qwen3"));
    for sample in &samples {
        let all = twin.distributions(&[&sample.prompt[..], &sample.response].concat()).narrow(
            0,
            sample.prompt.len() as i64 - 1,
            sample.response.len() as i64,
        );
        let over_vocabulary = |terms: Tensor| terms.sum_dim_intlist(1, true, Kind::Double);
        let squares = (&all * 2_f64).exp();
        let entropies = -over_vocabulary(all.exp() * &all);
        let expected = [over_vocabulary(&squares * (&entropies + &all)), over_vocabulary(squares), entropies];
        for (actual, expected) in [&sample.necs, &sample.sum_pi_squared, &sample.entropies].into_iter().zip(expected) {
            assert!(Tensor::from_slice(actual).allclose(&expected.view(-1), 1e-4, 1e-6, false));
        }
    }
    assert!(!samples.is_empty() && outcome.metric(1, "actor/sum_pi_squared") > 0.0);

    let letters = || {
        Trial::new("qwen3").set_all(&[
            "steps=1",
            "rewards.0.args.pattern=[a-f]",
            "rollout=(prompts_per_step: 12, completions_per_prompt: 2, max_new_tokens: 3)",
        ])
    };
    let greedy = letters().set("rollout.top_k=1").run().rollouts_of(1);
    let (Replayed { samples, .. }, _) = letters().set("algorithm.advantage.name=remax").record();
    assert!(greedy.iter().any(|one| one.reward != greedy[0].reward), "the baselines are all the same");
    for (sample, greedy) in samples.iter().zip(greedy) {
        assert_eq!(sample.advantages[0], sample.reward - greedy.reward.unwrap());
    }
}

#[test]
fn the_multi_step_algorithms_train_on_given_episodes() {
    // Two episodes of two turns from one start. The middle of each response is a tool's.
    fn substitute(mut samples: Single<&mut Samples, Added<Samples>>) {
        let turn = |run: usize, turn: usize| {
            let mut sample = Sample::new(vec![20; 3 + turn], vec![30 + run as u32, 40, 50 + run as u32]);
            sample.run = run;
            sample.turn = turn;
            sample.mask[1] = false;
            sample.reward = f64::from(run == 0 && turn == 1);
            sample.state_hash = Some(format!("state {}", turn * (run + 1)));
            sample
        };
        **samples = Samples::new([vec![turn(0, 0), turn(0, 1), turn(1, 0), turn(1, 1)]]);
    }
    let half = 0.5_f64.sqrt();
    for (name, expected) in [("multi_step_grpo", [half, half, -half, -half]), ("gigpo", [1.0, 0.5, -1.0, -0.5])] {
        let trial = Trial::new("llama").set_all(&["steps=1", &format!("algorithm.name={name}")]);
        let mut app = trial.app(|plugins| plugins);
        app.add_systems(Update, substitute.after(AdvanceSystems::Gather).before(AdvanceSystems::Score));
        let (Replayed { samples, gradients, .. }, _) = trial.record_in(app);
        let twin = Twin::load(&model_folder("llama"));
        let rollouts =
            Vec::from_iter(samples.iter().map(|sample| Rollout::new(0, &sample.prompt, sample.response.clone(), 0.0)));
        let terms = twin
            .score(&rollouts, 1.0)
            .into_iter()
            .zip(expected)
            .map(|(scores, advantage)| (scores.logprobs.get(0) + scores.logprobs.get(2)) * advantage);
        assert!(relative_error(&gradients[0], &twin.gradients(&(terms.sum::<Tensor>() / -8))) < 1e-4, "{name}");
    }
}

#[test]
fn sgd_and_schedules_give_pytorchs_steps() {
    let schedule = "schedule: (warmup_steps: 2, init_lr_ratio: 0.5, decay: Linear, weight_decay_rise: Linear, end_weight_decay: 0.4)";
    let optimizer = format!("policy.optimizer=(kind: Sgd, lr: 0.1, momentum: 0.9, clip_grad_norm: 0, {schedule})");
    let (Replayed { gradients, .. }, outcome) = Trial::new("llama").set_all(&["steps=4", &optimizer]).record();
    let rates = [0.05, 0.075, 0.1, 0.05];
    let decays = [0.0, 0.1, 0.2, 0.3];
    let close = |key, expected: [f64; 4]| outcome.series(key).iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12);
    assert!(close("train/lr", rates) && close("train/weight_decay", decays));
    let first = read_weights(&model_folder("llama"));
    let mut weights = read_weights(&model_folder("llama"));
    for (name, weight) in &mut weights {
        let mut velocity = weight.zeros_like();
        for step in 0..4 {
            velocity = velocity * 0.9 + &gradients[step][name];
            *weight = &*weight * (1.0 - rates[step] * decays[step]) - &velocity * rates[step];
        }
    }
    assert!(relative_error(&difference(&outcome.weights(), &first), &difference(&weights, &first)) < 1e-5);
}

#[test]
fn a_users_own_algorithm_is_registered_as_the_built_in_ones_are() {
    struct Sign;
    impl AdvantageFn for Sign {
        fn needs(&self) -> Needs {
            [Need::Rewards].into()
        }
        fn compute(&self, samples: &mut Vec<Sample>, _: &mut AdvantageContext<'_>) -> Result<()> {
            samples.iter_mut().for_each(|sample| sample.set_score(if sample.reward > 0.0 { 1.0 } else { -0.05 }));
            Ok(())
        }
    }
    struct Plain;
    impl PolicyLossFn for Plain {
        fn needs(&self) -> Needs {
            [Need::Advantages].into()
        }
        fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
            batch.aggregate_as("plain_loss", &(-&columns.advantages * &columns.logprobs))
        }
    }
    let mut whole = tidepool::Library::default();
    let library = &mut whole.algorithms;
    library.advantages.register("sign", |NoArgs| Ok(Some(Box::new(Sign))));
    library.policy_losses.register("plain", |NoArgs| Ok(Box::new(Plain)));
    let parts = r#"(advantage: (name: "sign"), policy_loss: (name: "plain"))"#;
    library.presets.register("mine", move |NoArgs| Ok(Box::new(Preset::new(Schema::Rollouts, 4, parts)?)));
    assert!(library.to_string().contains("4 per prompt, advantage: sign, policy_loss: plain"));

    let trial = digits().set_all(&["steps=12", "algorithm=(name: \"mine\")"]);
    let setup = Setup::with_library(&trial.config(), Some(&trial.path("out")), &whole).unwrap();
    tidepool::run(App::new().add_plugins(setup.plugins())).unwrap();
    let outcome = trial.outcome();
    assert!(
        ends(&outcome.series("train/reward")).1 > 0.5
            && outcome.metric(1, "actor/plain_loss") == outcome.metric(1, "train/loss")
    );
}

#[test]
fn every_recipe_runs_on_a_tiny_model_and_every_part_is_listed_and_documented() {
    let recipes = fs::read_dir(fixture("../../assets/configs")).unwrap().map(|entry| entry.unwrap().path());
    // These need data that is not shipped, a Python package, or several processes.
    let others =
        ["agent.ron", "gsm8k.ron", "async.ron", "experts_node.ron", "hybrid.ron", "node.ron", "slurm.ron", "vllm.ron"];
    for recipe in recipes.filter(|path| !others.iter().any(|name| path.ends_with(name))) {
        let model = if recipe.ends_with("shapes.ron") { "idefics3" } else { "qwen2" };
        let trial = Trial::new(model).set_all(&[
            "steps=1",
            "devices=(threads: 1, kind: Cpu)",
            "eval.before_training=false",
            "checkpoint.at_end=false",
        ]);
        let code = format!("{}/", fixture("../../assets/python").display());
        fs::write(trial.path("config.ron"), fs::read_to_string(&recipe).unwrap().replace("../python/", &code)).unwrap();
        let outcome = trial.set(format!("teacher.model={}", model_folder("qwen2").display())).run();
        assert!(
            outcome.metrics[0].get("eval/reward").is_none() && outcome.metrics[1]["eval/reward"].is_number(),
            "{recipe:?}"
        );
    }
    let listing = Trial::new("llama").tidepool("algorithms").succeeded().stdout;
    let manual = include_str!("../docs/algorithms.md");
    for line in listing.lines().filter(|line| line.starts_with("  ")) {
        let (name, defaults) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let arguments = defaults
            .split(['(', ','])
            .filter_map(|argument| Some(argument.split_once(':')?.0.trim()))
            .filter(|word| !word.contains(' '));
        [name].into_iter().chain(arguments).for_each(|word| {
            assert!(manual.contains(&format!("`{word}`")), "`{word}` of `{name}` is not in the manual")
        });
    }
}
