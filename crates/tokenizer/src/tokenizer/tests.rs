//! Loading a tokenizer, and choosing its template.

use serde_json::json;
use tidepool_testing::{assert_mentions, folder, refusal};

use super::*;
use crate::Prompt;
use crate::testing::tokenizer;

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}\
    {% endfor %}{% if add_generation_prompt %}assistant{% endif %}";
const CHAT_MODEL: [(&str, &str); 2] = [
    ("chat_template.jinja", TEMPLATE),
    ("tokenizer_config.json", r#"{"bos_token": "<s>", "eos_token": {"content": "</s>"}}"#),
];

fn encode(files: &[(&str, &str)], data: &Data, prompt: Value) -> Result<Vec<u32>> {
    tokenizer(files, data)?.encode_prompt(&serde_json::from_value(prompt).unwrap())
}

fn conversation() -> Value {
    json!([{"role": "system", "content": "c"}, {"role": "user", "content": "a b"}])
}

#[test]
fn a_chat_prompt_has_one_beginning_of_sequence_token() {
    let data = Data::default();
    assert_eq!(encode(&CHAT_MODEL, &data, json!("a b")).unwrap(), [0, 4, 6, 7, 1, 5]);
    assert_eq!(encode(&CHAT_MODEL, &data, conversation()).unwrap(), [0, 3, 8, 1, 4, 6, 7, 1, 5]);
}

#[test]
fn plain_text_is_neither_truncated_nor_padded() {
    let mut data = Data::default();
    assert_eq!(encode(&[], &data, json!("a b c a")).unwrap(), [0, 6, 7, 8, 6]);
    assert_mentions(&refusal(encode(&[], &data, conversation())), &["no chat template", "data.chat_template"]);
    data.chat = false;
    assert_eq!(encode(&CHAT_MODEL, &data, json!("a b c a")).unwrap(), [0, 6, 7, 8, 6]);
    assert_eq!(encode(&CHAT_MODEL, &data, conversation()).unwrap().len(), 9);
}

#[test]
fn the_users_template_comes_before_the_file_and_the_file_before_the_config() {
    let mut data = Data::default();
    let named = r#"{"chat_template": [{"name": "tool_use", "template": "c"}, {"name": "default", "template": "a"}]}"#;
    let config = ("tokenizer_config.json", named);
    let file = ("chat_template.jinja", "b");
    assert_eq!(encode(&[("tokenizer_config.json", r#"{"chat_template": "c"}"#)], &data, json!("")).unwrap(), [8]);
    assert_eq!(encode(&[config], &data, json!("")).unwrap(), [6]);
    assert_eq!(encode(&[config, file], &data, json!("")).unwrap(), [7]);

    let own = folder(&[("own.jinja", "{% if enable_thinking is false %}a {% endif %}c")]);
    data.chat_template = Some(own.path().join("own.jinja"));
    assert_eq!(encode(&[config, file], &data, json!("")).unwrap(), [8]);
    data.chat_template_args.insert("enable_thinking".into(), false.into());
    assert_eq!(encode(&[config, file], &data, json!("")).unwrap(), [6, 8]);
}

#[test]
fn special_tokens_may_be_in_the_older_file() {
    let files = [("chat_template.jinja", TEMPLATE), ("special_tokens_map.json", CHAT_MODEL[1].1)];
    assert_eq!(encode(&files, &Data::default(), json!("a")).unwrap(), [0, 4, 6, 1, 5]);
}

#[test]
fn unusable_chat_settings_are_refused() {
    let mut data = Data::default();
    let broken = [("chat_template.jinja", "a\n{% if %}")];
    assert_mentions(&refusal(tokenizer(&broken, &data)), &["chat_template.jinja", "line 2"]);
    let raising = [("chat_template.jinja", "{{ raise_exception('No system role') }}")];
    assert_mentions(&refusal(encode(&raising, &data, conversation())), &["No system role"]);

    data.chat_template_args.insert("messages".into(), 1.into());
    assert_mentions(&refusal(tokenizer(&[], &data)), &["data.chat_template_args", "no chat template"]);
    assert_mentions(&refusal(tokenizer(&CHAT_MODEL, &data)), &["data.chat_template_args", "`messages`"]);
}

#[test]
fn end_of_sequence_ids_are_gathered_from_every_file() {
    let files = [
        CHAT_MODEL[1],
        ("config.json", r#"{"eos_token_id": 7}"#),
        ("generation_config.json", r#"{"eos_token_id": [8, 7]}"#),
    ];
    assert_eq!(tokenizer(&files, &Data::default()).unwrap().end_of_sequence_ids(), [1, 7, 8]);
    let files = [("config.json", r#"{"eos_token_id": "</s>"}"#)];
    assert_mentions(&refusal(tokenizer(&files, &Data::default())), &["`eos_token_id` in config.json"]);
}

#[test]
fn tokens_that_only_the_config_adds_are_in_the_vocabulary() {
    let config = r#"{"added_tokens_decoder": {"10": {"content": "<x>", "special": true}, "9": {"content": "<t>"}}}"#;
    let tokenizer = tokenizer(&[("tokenizer_config.json", config)], &Data::default()).unwrap();
    assert_eq!(tokenizer.vocabulary_size(), 11);
    assert_eq!(tokenizer.encode_prompt(&Prompt::Text("<t>a<x>".into())).unwrap(), [0, 9, 6, 10]);
    assert_eq!(tokenizer.decode(&[0, 9, 6, 10, 500, 1]).unwrap(), "<t> a");
}

#[test]
fn a_truncated_file_is_named() {
    let files = [("tokenizer.json", r#"{"model": {"type": "BPE", "vocab": {"a"#)];
    assert_mentions(&refusal(tokenizer(&files, &Data::default())), &["tokenizer.json is damaged"]);
}
