//! What a run makes of its rows: `preview`, stopping, the date, and rows that a template cannot hold.
//!
//! The way from a row to its tokens is tested in `tidepool-dataset`.

use std::fs;

use serde_json::{Value, json};
use tidepool_hub::ModelSource;
use tidepool_tokenizer::Tokenizer;

use crate::episodes::{GAME, game};
use crate::ranks::on_ranks;
use crate::support::*;

/// Leaves out every role but the user's and the assistant's.
const TWO_ROLES: &str = "{% for m in messages if m.role in ['user', 'assistant'] %}<|im_start|>{{ m.content }}<|im_end|>\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}";

fn tokenizer(model: &str) -> Tokenizer {
    let source = ModelSource::open(model_folder(model).to_str().unwrap(), None).unwrap();
    Tokenizer::load(&source, &Default::default()).unwrap()
}

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn preview_marks_learned_tokens_and_counts_rows_without_weights() {
    let trial = Trial::of_copy("qwen3");
    fs::remove_file(trial.path("model/model.safetensors")).unwrap();
    fs::write(trial.path("template.jinja"), TWO_ROLES).unwrap();
    let config = r#"Run(policy: (model: "./model"), algorithm: (name: "sft"), devices: (kind: Cuda),
        data: (train: ["rows.jsonl"], chat_template: "template.jinja", max_prompt_tokens: 30))"#;
    fs::write(trial.path("sft.ron"), config).unwrap();
    let mut rows = vec![
        json!({"prompt": "Hi\u{1b}[2J", "completion": "Yes"}),
        json!({"prompt": "long ".repeat(40), "completion": "No"}),
        json!({"messages": [{"role": "user", "content": "Nobody answers."}]}),
        json!({"prompt": "Unshown", "completion": "A"}),
    ];
    fs::write(trial.path("rows.jsonl"), lines(rows.clone())).unwrap();
    let shown = trial.tidepool("preview sft.ron --rows 1").said(
        0,
        &[
            r"<|im_start|>Hi\u{1b}[2J<|im_end|><|im_start|>⟦Yes<|im_end|>⟧",
            "4, of which 2 are used",
            "1 too long, 1 with nothing",
        ],
    );
    assert!(!shown.stdout.contains("Unshown"));

    rows.push(json!({"system": "Be brief.", "prompt": "Hi", "completion": "Yes"}));
    fs::write(trial.path("rows.jsonl"), lines(rows)).unwrap();
    trial.tidepool("preview sft.ron").said(2, &["rows.jsonl:5", "leaves out `Be brief.`", "stop at 1 row"]);
}

#[test]
fn a_row_that_the_template_cuts_saves_and_stops_the_run_when_it_is_reached() {
    // The start-up sample has the first rows and the longest, and this row is neither.
    let row = |number| json!({"prompt": if number == 70 { "a|b".into() } else { format!("Row {number}.") }, "completion": "A"});
    for ranks in [1, 2] {
        let trial = Trial::new("qwen3")
            .set_all(&[r#"algorithm=(name: "sft")"#, "rewards=[]", "rollout=()", "train.prompts_per_step=32"])
            .set_all(&["steps=5", "data.shuffle=false"])
            .set_file("data.train", &lines((0..160).map(row)))
            .set_file("data.chat_template", &TWO_ROLES.replace("m.content", "m.content.split('|')[0]"));
        let trial = on_ranks(trial, ranks);
        trial.launch().said(2, &[":71", "leaves out `a|b`"]);
        // Ranks end the step that they have begun, with later rows.
        assert_eq!(trial.checkpoints(), [if ranks == 1 { "step_2" } else { "step_3" }]);
    }
}

#[test]
fn a_completion_ends_with_the_token_that_completes_a_stop_string() {
    let trial = || Trial::new("qwen3").set("steps=1");
    let tokenizer = tokenizer("qwen3");
    let free = trial().run().rollouts;
    let is_plain = |ids: &&[u32]| tokenizer.spell(ids).chars().all(|character| character.is_ascii_graphic());
    let all_ids = Vec::from_iter(free.iter().map(|rollout| ids(&rollout["completion_ids"])));
    let stop = tokenizer.spell(all_ids.iter().flat_map(|ids| ids[..ids.len() - 1].windows(2)).find(is_plain).unwrap());

    let stopped = trial().set(format!("rollout.stop=[{stop:?}]")).run().rollouts;
    for (whole, rollout) in all_ids.iter().zip(&stopped) {
        let length = (1..=whole.len()).find(|&length| tokenizer.spell(&whole[..length]).contains(&stop));
        assert_eq!(ids(&rollout["completion_ids"]), whole[..length.unwrap_or(whole.len())]);
        assert!(length.is_none() || rollout["finish_reason"] == "stop");
    }
    trial().set(r#"rollout.stop=[""]"#).launch().said(2, &["rollout.stop", "1 to 256 bytes"]);
}

#[test]
fn the_export_stops_where_the_run_did_and_has_every_named_template() {
    let trial = Trial::of_copy("qwen3").set_all(&["steps=1", "rollout.stop_token_ids=[7]"]);
    // A base model, which lists only the end of a text.
    fs::write(trial.path("model/generation_config.json"), r#"{"eos_token_id": 295, "top_k": 20}"#).unwrap();
    for (file, field, value) in
        [("config.json", "eos_token_id", json!(295)), ("tokenizer_config.json", "eos_token", Value::Null)]
    {
        let path = trial.path("model").join(file);
        let mut config: Value = read_json(&path);
        config[field] = value;
        fs::write(path, config.to_string()).unwrap();
    }
    fs::create_dir(trial.path("model/additional_chat_templates")).unwrap();
    fs::write(trial.path("model/additional_chat_templates/tool_use.jinja"), TWO_ROLES).unwrap();

    trial.launch().succeeded();
    trial.tidepool("export out --to again").succeeded();
    for folder in ["out/model", "again"].map(|name| trial.path(name)) {
        let config: Value = read_json(folder.join("generation_config.json"));
        assert_eq!(config, json!({"eos_token_id": [295, 7, 297], "top_k": 20}));
        assert_eq!(fs::read_to_string(folder.join("additional_chat_templates/tool_use.jinja")).unwrap(), TWO_ROLES);
    }
}

#[test]
fn a_resumed_run_keeps_the_moment_that_its_template_first_printed() {
    let template = "{{ strftime_now('%F %T%.f') }}|{{ messages[0].content }}";
    let trial = Trial::new("qwen3").set_file("data.chat_template", template);
    trial.run_until(1);
    let stored = fs::read_to_string(trial.path("out/config.ron")).unwrap();
    // The clock has to move on, or a resumed run that read it again would pass.
    assert!(eventually(|| !stored.contains(&tidepool_tokenizer::current_date())));

    let tokenizer = tokenizer("qwen3");
    for rollout in trial.run().rollouts {
        let prompt = tokenizer.spell(&ids(&rollout["prompt_ids"]));
        let date = prompt.split_once('|').unwrap().0.replace(' ', "T");
        assert!(stored.contains(&format!("template_date: {date:?}")), "{date} {stored}");
    }
}

#[test]
fn messages_from_reset_are_the_prompt() {
    let messages = "[{'role': 'user', 'content': 'Go'}, {'role': 'assistant', 'content': 'No'}, {'role': 'user', 'content': 'Do'}]";
    let trial = game(&GAME.replace("'Go.'", messages)).set_all(&[
        "steps=1",
        "data.system_prompt=Play",
        "rollout.max_new_tokens=160",
    ]);
    let prompt = tokenizer("llama").spell(&trial.run().rollouts_of(1)[0].prompt_ids);
    let turns = [("system", "Play"), ("user", "Go"), ("assistant", "No"), ("user", "Do")];
    let turns = turns.map(|(role, text)| format!("<|header|>{role}\n\n{text}<|end_of_turn|>")).concat();
    assert_eq!(prompt, format!("<|begin_of_text|>{turns}<|header|>assistant\n\n"));
}

#[test]
fn tools_whose_calls_cannot_be_read_are_refused_at_the_start() {
    let template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}\
        {% for call in m.tool_calls %}[{{ call.function.name }}()]{% endfor %}{% endfor %}";
    let trial = Trial::new("qwen3").set_file("data.chat_template", template);
    fs::write(trial.path("tools.py"), "def add(a: int): return a").unwrap();
    let setting =
        format!(r#"environment=(name: "python", args: (file: {:?}, tools: ["add"]))"#, trial.path("tools.py"));
    let message = trial.set(setting).refusal();
    assert!(message.contains("tools cannot be used") && message.contains("[find_tapir()]"), "{message}");
}

#[test]
fn a_sentencepiece_completion_keeps_its_first_space() {
    let trial = Trial::of_copy("llama_tied");
    let mut file: Value = read_json(trial.path("model/tokenizer.json"));
    let strip_first_space = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    file["decoder"] = json!({"type": "Sequence", "decoders": [file["decoder"], strip_first_space]});
    fs::write(trial.path("model/tokenizer.json"), file.to_string()).unwrap();
    let server = Server::start(&trial.path("model"), &[]);

    let tokenizer = tokenizer("llama_tied");
    let prompt = tokenizer.encode_plain("Add").unwrap();
    let body = json!({"prompt": "Add", "max_tokens": 1, "n": 128, "seed": 0, "logprobs": 0, "return_token_ids": true});
    let reply: Value = server.request("completions", &body).send().unwrap().json().unwrap();

    let mut with_space = 0;
    for choice in reply["choices"].as_array().unwrap() {
        let whole = tokenizer.decode(&[prompt.clone(), ids(&choice["token_ids"])].concat()).unwrap();
        let Some(added) = whole.strip_prefix("Add").filter(|added| added.starts_with(' ')) else { continue };
        assert_eq!([&choice["text"], &choice["logprobs"]["tokens"][0]], [added, added]);
        with_space += 1;
    }
    assert!(with_space > 0);
}

#[test]
fn a_run_resumes_with_the_encoding_that_it_now_has_to_state() {
    let text = lines((0..4).map(|number| json!({"prompt": format!("Row {number}.")})));
    let trial = Trial::new("llama").set_file("data.train", &text);
    trial.run_until(1);
    let path = trial.config().run.data.train[0].path.clone();
    let trial = trial.set("data.train.0.encoding=latin1");
    assert!(trial.refusal().contains("the files of `data.train` have changed"));

    fs::write(path, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    trial.set("data.train.0.encoding=utf-16le").launch().said(0, &["resumed from", "encoding stated anew"]);
}
