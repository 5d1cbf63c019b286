//! Episodes of several turns.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use tidepool::algorithm::NoArgs;
use tidepool::anyhow::{Result, ensure};
use tidepool::experience::Samples;
use tidepool::prelude::*;
use tidepool::task::{Action, Attempt, Environment, Example, Mark, Observation, Prompt, RewardFunction, Session};
use tidepool_hub::ModelSource;
use tidepool_tokenizer::Tokenizer;

use crate::support::*;

/// Each turn earns 1 if it has a digit.
pub const GAME: &str = "
class Game:
    def __init__(self, turns): self.turns = turns
    def reset(self, seed): self.left = self.turns; return 'Go.'
    def step(self, action):
        self.left -= 1
        return f'{self.left} left', float(any(c in '0123456789' for c in action)), self.left == 0
";

pub fn game(code: &str) -> Trial {
    let trial = Trial::new("llama");
    fs::write(trial.path("game.py"), code).unwrap();
    let args = format!(r#"(file: {:?}, class: "Game", kwargs: {{"turns": 3}}, workers: 8)"#, trial.path("game.py"));
    trial
        .set(format!(r#"environment=(name: "python", args: {args}, max_turn_tokens: 4, lockstep: true)"#))
        .set_all(&["rewards=[]", "rollout.max_new_tokens=120"])
}

/// Answers with a tool's result, then as the user.
/// The episodes of the prompt `slow` wait for all the others to be scored.
#[derive(Clone, Default)]
struct Scripted {
    turns: usize,
    is_slow: bool,
    scored: Arc<AtomicUsize>,
}

impl Environment for Scripted {
    fn reset(&self, example: &Example, _: u64) -> Result<Box<dyn Session>> {
        Ok(Box::new(Self { is_slow: example.prompt.text() == "slow", ..self.clone() }))
    }
}

impl Session for Scripted {
    fn step(&mut self, action: &Action) -> Result<Observation> {
        ensure!(!self.is_slow || eventually(|| self.scored.load(Ordering::SeqCst) >= 12), "the others were held up");
        self.turns += 1;
        let answers = [Observation::message("tool", "49"), Observation::message("user", "More."), Observation::done()];
        Ok(answers[self.turns - 1].clone().rewarded(action.text.len() as f64))
    }
}

impl RewardFunction for Scripted {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        self.scored.fetch_add(attempts.len(), Ordering::SeqCst);
        Ok(vec![0.0.into(); attempts.len()])
    }
}

fn run_scripted(trial: Trial, plugin: impl Fn(&mut App) + Send + Sync + 'static) -> Outcome {
    let trial = trial.set_all(&[
        r#"environment=(name: "scripted", max_turn_tokens: 9, max_failure_rate: 0)"#,
        r#"rewards=[(name: "scripted")]"#,
        "steps=1",
        "rollout.max_new_tokens=160",
    ]);
    let register = |library: &mut Library| {
        let [environment, reward] = std::array::repeat(Scripted::default());
        library.environments.register("scripted", move |NoArgs| Ok(Box::new(environment.clone())));
        library.rewards.register("scripted", move |NoArgs| Ok(Box::new(reward.clone())));
    };
    trial.run_with_library(register, plugin).unwrap();
    trial.outcome()
}

#[test]
fn trained_ids_are_the_sampled_ids_and_answers_carry_no_loss() {
    // As in Qwen3's, an earlier message of the assistant's loses its reasoning, which here ends at any `e`.
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and not loop.last %}\
        {{ m.content.split('e')[-1] }}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}\
        {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    let keep = |app: &mut App| {
        app.add_observer(|added: On<Add<Samples>>, samples: Query<&Samples>, setup: Res<Kept>| {
            setup.0.set(samples.get(added.entity).unwrap().clone()).unwrap();
        });
    };
    #[derive(Resource, Clone, Default)]
    struct Kept(Arc<std::sync::OnceLock<Samples>>);
    let kept = Kept::default();
    let shared = kept.clone();
    let outcome = run_scripted(Trial::new("qwen3").set_file("data.chat_template", template), move |app| {
        keep(app.insert_resource(shared.clone()))
    });

    let tokenizer = Tokenizer::load(
        &ModelSource::open(model_folder("qwen3").to_str().unwrap(), None).unwrap(),
        &Default::default(),
    )
    .unwrap();
    let mut split_otherwise = 0;
    let samples = kept.0.get().unwrap().all();
    assert_eq!((samples.len(), outcome.metric(1, "episode/turns")), (16, 3.0));
    for (sample, logged) in samples.iter().zip(&outcome.rollouts) {
        let marked = Vec::from_iter(sample.response.iter().copied().zip(sample.mask.iter().copied()));
        let parts = Vec::from_iter(
            marked.chunk_by(|a, b| a.1 == b.1).map(|part| Vec::from_iter(part.iter().map(|&(id, _)| id))),
        );
        let spelt = |ids: &[u32]| String::from_iter(ids.iter().map(|&id| tokenizer.spell(&[id])));
        assert!(parts.len() == 5 && sample.mask[0] && json!(sample.response) == logged["completion_ids"]);
        for (at, answer) in [(1, "tool\n49"), (3, "user\nMore.")] {
            let expected = format!("<|im_end|>\n<|im_start|>{answer}<|im_end|>\n<|im_start|>assistant\n");
            let closed = Some(spelt(&parts[at - 1][parts[at - 1].len() - 1..])).filter(|last| last == "<|im_end|>");
            assert_eq!(closed.unwrap_or_default() + &spelt(&parts[at]), expected);
        }
        for turn in 0..3 {
            // This is the text that the environment was given.
            let text = tokenizer.decode(&parts[2 * turn]).unwrap();
            assert_eq!(
                (&logged["messages"][2 * turn]["content"], &logged["turn_rewards"][turn]),
                (&json!(text), &json!(text.len() as f64))
            );
            split_otherwise += usize::from(tokenizer.encode_plain(&text).unwrap() != parts[2 * turn]);
        }
    }
    assert!(split_otherwise > 8 && (outcome.metric(1, "train/token_mult_prob_error") - 1.0).abs() < 1e-4);
    assert_eq!(
        outcome.metric(1, "train/mean_gen_tokens_per_sample") * 16.0,
        samples.iter().map(|one| one.num_trained() as f64).sum::<f64>()
    );
}

#[test]
fn a_slow_episode_holds_up_neither_the_others_nor_their_rewards() {
    let rows = ["slow", "a", "b", "c"].map(|prompt| format!("{}\n", json!({"prompt": prompt}))).concat();
    let outcome = run_scripted(Trial::new("llama").set_file("data.train", &rows).set("data.shuffle=false"), |_| {});
    assert_eq!(outcome.metric(1, "episode/turns"), 3.0);
}

#[test]
fn step_rewards_are_learned_by_whole_episodes_and_by_turns() {
    for (name, samples) in [("grpo", None), ("multi_step_grpo", Some(48.0)), ("gigpo", Some(48.0))] {
        let outcome =
            game(GAME).set_all(&["steps=14", "policy.optimizer.lr=3e-3", &format!("algorithm.name={name}")]).run();
        let rewards = outcome.series("rewards/environment");
        assert!(rewards[11..].iter().sum::<f64>() > rewards[..3].iter().sum::<f64>() + 2.0, "{name}: {rewards:?}");
        assert_eq!(outcome.metrics[1].get("advantage/experience_count").and_then(Value::as_f64), samples);
        assert!((outcome.metric(1, "train/token_mult_prob_error") - 1.0).abs() < 1e-4);
        assert!(name != "gigpo" || outcome.metric(1, "advantage/gigpo/anchor_group_hit_ratio") == 1.0);
    }
}

#[test]
fn a_run_in_lockstep_resumes_to_the_bit() {
    let [unbroken, resumed] =
        [(); 2].map(|()| game(GAME).set_all(&["steps=3", "algorithm.name=gigpo", "data.eval_fraction=0.002"]));
    resumed.run_until(1);
    resumed.run().assert_same_run(&unbroken.run());
}

#[test]
fn episodes_keep_to_their_limits_and_rewards_see_them() {
    let reward = "def f(completions, environments, **_): return [len(one) + 10 * game.left for one, game in zip(completions, environments)]";
    let outcome = game(GAME).python_reward(reward, "").set("environment.max_turns=2").run();
    assert_eq!((outcome.metric(1, "episode/turns"), outcome.metric(1, "rewards/python")), (2.0, 13.0));
    let outcome = game(GAME).set("rollout.max_new_tokens=12").run();
    assert_eq!((outcome.metric(1, "episode/turns"), outcome.metric(1, "train/truncated_fraction")), (1.0, 1.0));
}

#[test]
fn a_failed_episode_earns_nothing_and_too_many_stop_the_run() {
    let failing = GAME.replace("self.left -= 1", "self.left -= 1; assert not action.isascii() or self.left, 'no way'");
    let outcome = game(&failing).set("environment.max_failure_rate=0.99").run();
    let with_nothing = outcome.rollouts.iter().filter(|one| one["step"] == 1 && one["reward"] == 0.0).count();
    assert!((1.0..=with_nothing as f64).contains(&outcome.metric(1, "rewards/environment/failures")));
    assert!(outcome.rollouts.iter().all(|one| one["reward"].is_number()));
    game(&failing)
        .set("environment.max_failure_rate=0")
        .launch()
        .said(1, &["the environment failed", "AssertionError: no way"]);
}

#[test]
fn tools_reach_the_prompt_whether_or_not_the_template_knows_them() {
    let tools = json!({"tools": [{"name": "add"}]});
    let spelt = |template: &str, messages: Value| {
        let trial = Trial::new("llama").set_file("data.chat_template", template);
        let tokenizer = Tokenizer::load(
            &ModelSource::open(model_folder("llama").to_str().unwrap(), None).unwrap(),
            &trial.config().run.data,
        )
        .unwrap();
        tokenizer
            .decode(
                &tokenizer
                    .with_variables(tools.as_object().unwrap())
                    .encode_prompt(&Prompt::try_from(messages).unwrap())
                    .unwrap(),
            )
            .unwrap()
    };
    assert_eq!(spelt("{{ tools[0].name }}: {{ messages[0].content }}", json!("a")).trim(), "add: a");
    let plain = spelt(
        "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}",
        json!([{"role": "user", "content": "a"}, {"role": "tool", "content": "7"}]),
    );
    assert!(
        plain.contains("<tools>\n{\"name\":\"add\"}\n</tools>")
            && plain.ends_with("user: a;user: <tool_response>\n7\n</tool_response>;"),
        "{plain}"
    );
}

#[test]
fn an_opening_keeps_the_rows_template_variables_and_its_truncation() {
    let row = json!({"prompt": "long ".repeat(100), "chat_template_kwargs": {"cue": "?"}}).to_string();
    let trial = game(GAME)
        .set_file("data.train", &row)
        .set_file("data.chat_template", "{{ messages | map(attribute='content') | join }}{{ cue }}");
    let rollout = trial
        .set_all(&["steps=1", "data.overlong=Truncate", "data.max_prompt_tokens=20"])
        .run()
        .rollouts_of(1)
        .remove(0);
    let tokenizer = Tokenizer::load(
        &ModelSource::open(model_folder("llama").to_str().unwrap(), None).unwrap(),
        &Default::default(),
    )
    .unwrap();
    assert!(rollout.prompt_ids.len() < 30 && tokenizer.decode(&rollout.prompt_ids).unwrap().ends_with("Go.?"));
}
