//! Replies on harmony's channels, with a small template that behaves as gpt-oss's does.

use serde_json::{Value, json};

use super::episode_tests::{learned, prompt_of, said};
use crate::conversation::channels;
use crate::testing::byte_tokenizer;
use crate::{Tokenizer, ToolCallFormat};

const TEMPLATE: &str = "{% for tool in tools or [] %}\
    {{ tool.function.name + ': ' + tool.function.description }}{% endfor %}\
    {% set last = namespace(name=none) %}{% for m in messages %}\
    {% if m.tool_calls %}{% set last.name = m.tool_calls[0].function.name %}\
    {% if m.thinking and m.content %}{{ raise_exception('both') }}{% elif m.thinking or m.content %}\
    <|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>{% endif %}\
    <|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>\
    {{ m.tool_calls[0].function.arguments | tojson }}<|call|>\
    {% elif m.role == 'assistant' %}{% set is_last = loop.last and not add_generation_prompt %}\
    {% if m.thinking and is_last %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}\
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}\
    {% elif m.role == 'tool' %}{% if not last.name %}{{ raise_exception('no call') }}{% endif %}\
    <|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>\
    {% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant{% endif %}";

/// Reasoning, and the start of the message that follows it.
const ANALYSIS: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
const ANSWER: &str = "<|channel|>final<|message|>Yes, 雨.<|return|>";
const CALL: &str = r#" to=functions.forecast<|channel|>commentary json<|message|>{"days": 3}<|call|>"#;
const CALL_WITH_CHANNEL_FIRST: &str =
    r#"<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{"days": 3}<|call|>"#;
const RESULT: &str =
    r#"<|start|>functions.forecast to=assistant<|channel|>commentary<|message|>"Rain"<|end|><|start|>assistant"#;

/// A tokenizer with one tool on offer, which has no description.
fn tokenizer() -> Tokenizer {
    let variables = json!({"tools": [{"type": "function", "function": {"name": "forecast"}}]});
    byte_tokenizer(TEMPLATE, &channels::TAGS).with_variables(variables.as_object().unwrap()).into_owned()
}

fn decode(tokenizer: &Tokenizer, sampled: &str) -> String {
    tokenizer.decode(&tokenizer.encode_rendered(sampled).unwrap()).unwrap()
}

/// Decodes as `serve` does: each new token with only those that gave the latest text.
fn decode_as_stream(tokenizer: &Tokenizer, sampled: &str) -> String {
    let mut text = String::new();
    let mut window = Vec::new();
    let mut num_decoded = 0;
    for id in tokenizer.encode_rendered(sampled).unwrap() {
        window.push(id);
        let before = tokenizer.decode(&window[..num_decoded]).unwrap();
        let after = tokenizer.decode(&window).unwrap();
        if after.len() > before.len() && !after.ends_with(char::REPLACEMENT_CHARACTER) {
            text += after.strip_prefix(&before).unwrap();
            window.drain(..num_decoded);
            num_decoded = window.len();
        }
    }
    text
}

fn message(tokenizer: &Tokenizer, sampled: &str) -> Value {
    tokenizer.read_action(decode(tokenizer, sampled)).to_message()
}

fn result() -> Value {
    json!({"role": "tool", "name": "forecast", "content": "Rain"})
}

#[test]
fn a_turn_ends_at_a_call_or_an_answer_but_not_after_reasoning() {
    let tokenizer = tokenizer();
    let mut endings = Vec::from_iter(tokenizer.end_of_sequence_ids().iter().map(|&id| tokenizer.spell(&[id])));
    endings.sort();
    assert_eq!(endings, ["</s>", "<|call|>", "<|return|>"]);
}

#[test]
fn a_reply_reads_the_same_whole_and_streamed() {
    let tokenizer = tokenizer();
    let preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant";
    let cases = [
        (ANSWER.to_owned(), "Yes, 雨.".to_owned()),
        (format!("{ANALYSIS}{ANSWER}"), "<think>Hm.</think>Yes, 雨.".into()),
        (format!("{ANALYSIS}{preamble}{CALL}"), format!("<think>Hm.\n\nLooking.</think>{CALL}")),
        (format!("{ANALYSIS}{CALL_WITH_CHANNEL_FIRST}"), format!("<think>Hm.</think>{CALL_WITH_CHANNEL_FIRST}")),
        (CALL.into(), CALL.into()),
        (format!("{ANALYSIS}<|channel|>fin"), "<think>Hm.".into()),
        ("<|channel|>final Yes.<|return|>".into(), "final Yes.".into()),
        (" it is wet.<|return|>".into(), " it is wet.".into()),
    ];
    for (sampled, expected) in cases {
        assert_eq!(decode(&tokenizer, &sampled), expected);
        assert_eq!(decode_as_stream(&tokenizer, &sampled), expected);
    }
}

#[test]
fn the_text_of_an_episode_keeps_its_messages_apart() {
    let text = decode(&tokenizer(), &[CALL, RESULT, ANALYSIS, ANSWER].concat());
    assert_eq!(text, format!("{CALL}\n\nfunctions.forecast: \"Rain\"\n\n<think>Hm.</think>Yes, 雨."));
}

#[test]
fn the_recipient_may_stand_before_or_after_the_channel() {
    let tokenizer = tokenizer();
    assert_eq!(tokenizer.tool_call_format().unwrap(), ToolCallFormat::Harmony);
    let calls = json!([{"type": "function", "function": {"name": "forecast", "arguments": {"days": 3}}}]);
    for call in [CALL, CALL_WITH_CHANNEL_FIRST] {
        for (analysis, content) in [("", ""), (ANALYSIS, "<think>Hm.</think>")] {
            let expected = json!({"role": "assistant", "content": content, "tool_calls": calls});
            assert_eq!(message(&tokenizer, &[analysis, call].concat()), expected);
        }
    }
}

#[test]
fn a_turn_is_closed_once_and_a_result_names_its_tool() {
    let tokenizer = tokenizer();
    let between = |stop: &str, message: Value| {
        let stopped_at = tokenizer.encode_rendered(stop).unwrap().pop();
        let ids = tokenizer.encode_between_turns(&prompt_of(&[said("user", "Wet?")]), stopped_at, &[message]);
        tokenizer.spell(&ids.unwrap())
    };
    assert_eq!(between("<|call|>", result()), RESULT);
    assert_eq!(between("", result()), format!("<|call|>{RESULT}"));
    assert_eq!(between("<|call|>", said("tool", "Rain")), RESULT.replace("forecast", "unknown"));

    let question = "<|start|>user<|message|>Sure?<|end|><|start|>assistant";
    assert_eq!(between("<|return|>", said("user", "Sure?")), question);
    assert_eq!(between("", said("user", "Sure?")), format!("<|end|>{question}"));
}

#[test]
fn a_reply_that_is_sent_back_gets_its_channels_again() {
    let tokenizer = tokenizer();
    let question = said("user", "Wet?");
    let prompt = tokenizer.render_messages(std::slice::from_ref(&question)).unwrap();
    for sampled in [[ANALYSIS, CALL].concat(), [ANALYSIS, ANSWER].concat()] {
        let text = learned(&tokenizer, &[question.clone(), message(&tokenizer, &sampled)]);
        assert_eq!(text, format!("{prompt}⟦{sampled}⟧"));
    }

    let mut messages = [question, message(&tokenizer, &[ANALYSIS, CALL].concat()), result()];
    assert_eq!(tokenizer.render_messages(&messages).unwrap(), [&prompt, ANALYSIS, CALL, RESULT].concat());
    messages[1]["content"] = "<think>Hm.</think>Looking.".into();
    assert!(tokenizer.render_messages(&messages).unwrap().contains("analysis<|message|>Hm.\n\nLooking.<|end|>"));
}
