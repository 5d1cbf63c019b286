//! Training on given responses, in each of TRL's layouts.

use serde_json::{Value, json};
use tch::Tensor;
use tidepool::algorithm::Sample;
use tidepool_hub::ModelSource;
use tidepool_tokenizer::{Prompt, Tokenizer};

use crate::support::*;

fn trial(model: &str, algorithm: &str, rows: &[Value]) -> Trial {
    let lines: String = rows.iter().map(|row| format!("{row}\n")).collect();
    let settings = [
        &format!("algorithm=(name: {algorithm:?})"),
        "rewards=[]",
        "rollout=()",
        &format!("train.prompts_per_step={}", rows.len()),
    ];
    Trial::new(model).set_all(&settings).set_all(&["steps=1", "data.shuffle=false"]).set_file("data.train", &lines)
}

fn tokenizer(model: &str) -> Tokenizer {
    Tokenizer::load(&ModelSource::open(model_folder(model).to_str().unwrap(), None).unwrap(), &Default::default())
        .unwrap()
}

/// The text of each run of learned tokens, with `$` for an end-of-sequence token.
fn learned(model: &str, sample: &Sample) -> Vec<String> {
    let tokenizer = tokenizer(model);
    let tokens = Vec::from_iter(sample.response.iter().zip(&sample.mask));
    let text = |run: &[(&u32, &bool)]| {
        let ids = Vec::from_iter(run.iter().map(|(id, _)| **id));
        tokenizer.decode(&ids).unwrap()
            + if tokenizer.end_of_sequence_ids().contains(ids.last().unwrap()) { "$" } else { "" }
    };
    tokens.chunk_by(|a, b| a.1 == b.1).filter(|run| *run[0].1).map(text).collect()
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn only_the_assistants_tokens_are_learned_and_the_loss_is_their_likelihood() {
    let [question, answer, more, last] =
        [("user", "Add 1 and 2."), ("assistant", "It is 3."), ("user", "And 4?"), ("assistant", "7")]
            .map(|(role, text)| message(role, text));
    let rows = [
        json!({"prompt": "Add 1 and 2.", "completion": "It is 3."}),
        json!({"prompt": [question, answer, more], "completion": [last]}),
        json!({"messages": [question, answer, more, last]}),
        json!({"text": "Plain text."}),
    ];
    for model in ["llama", "qwen2", "qwen3"] {
        let (Replayed { samples, gradients, .. }, _) = trial(model, "sft", &rows).record();
        let texts = Vec::from_iter(samples.iter().map(|sample| learned(model, sample)));
        assert_eq!(texts[..3], [&["It is 3.$"][..], &["7$"], &["It is 3.$", "7$"]], "{model}");
        assert!(texts[3][0].ends_with("ain text.$"), "{model}: {texts:?}");
        assert_eq!(
            samples[0].prompt,
            tokenizer(model).encode_prompt(&Prompt::Text("Add 1 and 2.".into())).unwrap(),
            "{model}"
        );

        let twin = Twin::load(&model_folder(model));
        let rollouts =
            Vec::from_iter(samples.iter().map(|sample| Rollout::new(0, &sample.prompt, sample.response.clone(), 0.0)));
        let scores = twin.score(&rollouts, 1.0).into_iter().zip(&samples);
        let logprobs = Vec::from_iter(
            scores.map(|(scores, sample)| scores.logprobs.masked_select(&Tensor::from_slice(&sample.mask))),
        );
        assert!(
            relative_error(&gradients[0], &twin.gradients(&-Tensor::cat(&logprobs, 0).mean(None))) < 1e-4,
            "{model}"
        );
    }
    let (Replayed { samples, .. }, _) =
        trial("llama_tied", "sft", &[json!({"prompt": "One and two:", "completion": " three"})]).record();
    assert_eq!(learned("llama_tied", &samples[0]), [" three$"]);
}

#[test]
fn long_text_is_cut_so_that_every_token_is_learned_once() {
    let rows = [json!({"text": "Add 10 and 16. ".repeat(20)})];
    let whole = trial("qwen2", "cpt", &rows).record().0.samples;
    let pieces = trial("qwen2", "cpt", &rows).set("data.max_prompt_tokens=30").record().0.samples;
    assert!(whole.len() == 1 && pieces.len() > 3 && pieces.iter().all(|piece| piece.response.len() < 30));
    assert!(pieces.iter().flat_map(|piece| &piece.response).eq(&whole[0].response));
}

#[test]
fn preferences_are_read_alike_in_every_layout() {
    let [question, good, bad] = [("user", "Add 1 and 2."), ("assistant", "3"), ("assistant", "No idea.")]
        .map(|(role, text)| message(role, text));
    let rows = [
        json!({"prompt": "Add 1 and 2.", "chosen": "3", "rejected": "No idea."}),
        json!({"prompt": [question], "chosen": [good], "rejected": [bad]}),
        json!({"chosen": [question, good], "rejected": [question, bad]}),
        json!({"prompt": "Add 1 and 2.", "chosen": [question, good], "rejected": [question, bad]}),
    ];
    let (Replayed { samples, .. }, outcome) = trial("qwen2", "dpo", &rows).record();
    assert!(samples.len() == 8 && samples.iter().all(|sample| sample.prompt == samples[0].prompt));
    assert!(
        samples
            .chunks(2)
            .all(|pair| learned("qwen2", &pair[0]) == ["3$"] && learned("qwen2", &pair[1]) == ["No idea.$"])
    );
    assert!((outcome.metric(1, "actor/dpo_loss") - 2_f64.ln()).abs() < 1e-6);
}

#[test]
fn each_lowers_its_loss_on_held_out_rows_over_the_epochs_asked_for() {
    let sums = |row: fn(String, usize) -> Value, range: std::ops::Range<usize>| {
        Vec::from_iter(range.map(|n| row(format!("Add {n} and 1."), n + 1)))
    };
    let layouts: [(&str, fn(String, usize) -> Value); 3] = [
        ("sft", |prompt, sum| json!({"prompt": prompt, "completion": format!("It is {sum}.")})),
        ("cpt", |prompt, sum| json!({"text": format!("{prompt} It is {sum}.")})),
        ("dpo", |prompt, sum| json!({"prompt": prompt, "chosen": format!("It is {sum}."), "rejected": "No idea."})),
    ];
    for (name, row) in layouts {
        let mut trial = trial("qwen3", name, &sums(row, 0..16))
            .set_file("data.eval", &sums(row, 20..30).iter().map(|row| format!("{row}\n")).collect::<String>());
        trial.overrides.retain(|setting| setting != "steps=1");
        let outcome = trial.set_all(&["epochs=2.5", "train.prompts_per_step=4", "policy.optimizer.lr=1e-2"]).run();
        assert!(
            outcome.metrics.len() == 11 && outcome.metric(10, "eval/loss") < outcome.metric(0, "eval/loss") * 0.6,
            "{name}: {}",
            outcome.metrics[10]
        );
        assert!(name != "dpo" || outcome.metric(10, "eval/accuracy") == 1.0);
    }
}

#[test]
fn rows_of_another_layout_are_refused() {
    for (algorithm, row, words) in [
        ("sft", json!({"prompt": "a", "reply": "b"}), "data.completion_column"),
        ("sft", json!({"prompt": "a", "completion": "b", "label": false}), "`label` is false"),
        ("sft", json!({"prompt": "a", "completion": {}}), "a string or a list of messages"),
        ("sft", json!({"messages": [message("user", "a")]}), "nothing to learn"),
        ("dpo", json!({"prompt": "a", "chosen": "b"}), "`rejected`"),
        ("dpo", json!({"chosen": "a", "rejected": "b"}), "data.prompt_column"),
    ] {
        let message = trial("qwen2", algorithm, &[row]).refusal();
        assert!(message.contains(words) && message.contains("data.train:1"), "{message}");
    }
}

#[test]
fn a_turn_ends_where_the_template_closes_it_and_a_rows_tools_reach_the_template() {
    // As Qwen3's, it gives only the last turn an empty reasoning block. What closes a turn is no end-of-sequence token.
    let template = "{{ tools[0].name if tools }}{% for m in messages %} {{ m.role }}:\
        {{ ' (a long pause to think)' if loop.last and m.role == 'assistant' }} {{ m.content }};{% endfor %}{{ ' assistant:' if add_generation_prompt }}";
    let messages =
        [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")].map(|(role, text)| message(role, text));
    let rows = [json!({"messages": messages, "tools": [{"name": "add"}]})];
    let (Replayed { samples, .. }, _) = trial("qwen2", "sft", &rows).set_file("data.chat_template", template).record();
    assert_eq!(learned("qwen2", &samples[0]), [" b;", " (a long pause to think) d;"]);
    assert_eq!(tokenizer("qwen2").decode(&samples[0].prompt).unwrap(), "add user: a; assistant:");
}

#[test]
fn a_pair_of_whole_texts_or_conversations_has_its_prompt_once() {
    let whole = |answer| json!([message("system", "s"), message("user", "q"), message("assistant", answer)]);
    let rows = [
        json!({"chosen": "Is it? Yes", "rejected": "Is it? Yawn"}),
        json!({"prompt": "Is it?", "chosen": " Yes", "rejected": " Yawn"}),
        json!({"prompt": "q", "chosen": whole("a"), "rejected": whole("b")}),
        json!({"chosen": whole("a"), "rejected": whole("b")}),
    ];
    let (Replayed { samples, .. }, _) = trial("qwen2", "dpo", &rows).record();
    let ids = Vec::from_iter(samples.iter().map(|sample| (&sample.prompt, &sample.response)));
    assert!(ids[..2] == ids[2..4] && ids[4..6] == ids[6..]);
}
