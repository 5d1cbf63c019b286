//! Tools with small templates that behave as DeepSeek's do: they write calls and results, but describe no tools.

use serde_json::json;

use super::episode_tests::{learned, prompt_of, said};
use crate::conversation::tool_calls::TAGS;
use crate::testing::byte_tokenizer;
use crate::{Tokenizer, ToolCallFormat};

/// `CALL` stands for what differs between the releases. Only a turn of calls makes the next results open a list.
const TEMPLATE: &str = "{% set results = namespace(is_first=true) %}{% for m in messages %}\
    {% if m.role == 'user' %}<｜User｜>{{ m.content }}<｜Assistant｜>\
    {% elif m.role == 'tool' %}{{ '<results>' if results.is_first }}{% set results.is_first = false %}[{{ m.content }}]\
    {% elif m.tool_calls %}{% set results.is_first = true %}{{ m.content }}<｜tool▁calls▁begin｜>\
    {% for call in m.tool_calls %}<｜tool▁call▁begin｜>CALL<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜></s>\
    {% else %}{{ m.content }}{{ '</s>' if m.role == 'assistant' }}{% endif %}{% endfor %}";
const V3_CALL: &str = "function<｜tool▁sep｜>{{ call.function.name + '\n```json\n' + call.function.arguments }}\n```";
const V3_1_CALL: &str = "{{ call.function.name + '<｜tool▁sep｜>' + call.function.arguments }}";

fn tokenizer(template: &str) -> Tokenizer {
    let function = json!({"name": "forecast", "description": "Looks ahead.", "parameters": {"type": "object"}});
    let variables = json!({"tools": [{"type": "function", "function": function}]});
    byte_tokenizer(template, &TAGS).with_variables(variables.as_object().unwrap()).into_owned()
}

#[test]
fn tools_are_described_and_called_in_the_templates_own_format() {
    let cases = [
        (V3_CALL, ToolCallFormat::DeepSeekFenced, "function<｜tool▁sep｜>forecast\n```json\n{\"days\": 3}\n```"),
        (V3_1_CALL, ToolCallFormat::DeepSeekPlain, "forecast<｜tool▁sep｜>{\"days\": 3}"),
    ];
    for (call_template, format, call) in cases {
        let tokenizer = tokenizer(&TEMPLATE.replace("CALL", call_template));
        assert_eq!(tokenizer.tool_call_format().unwrap(), format);
        let sampled = format!(
            "So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>\
            <｜tool▁calls▁end｜></s>"
        );
        let ids = tokenizer.encode_rendered(&sampled).unwrap();
        let reply = tokenizer.read_action(tokenizer.decode(&ids).unwrap()).to_message();
        assert_eq!(reply["tool_calls"][0]["function"], json!({"name": "forecast", "arguments": {"days": 3}}));

        let messages = [said("system", "Help."), said("user", "Wet?"), reply, said("tool", "Rain")];
        let prompt = tokenizer.render_messages(&messages[..2]).unwrap();
        assert!(prompt.starts_with("Help.\n\n## Tools\n") && prompt.contains("Looks ahead."), "{prompt}");
        assert_eq!(tokenizer.render_messages(&messages).unwrap(), format!("{prompt}{sampled}<results>[Rain]"));
        assert_eq!(learned(&tokenizer, &messages[..3]), format!("{prompt}⟦{sampled}⟧"));

        // The longer prompt has a round of calls already.
        for prompt in [&messages[..2], &messages] {
            let between = tokenizer.encode_between_turns(&prompt_of(prompt), ids.last().copied(), &messages[3..]);
            assert_eq!(tokenizer.spell(&between.unwrap()), "<results>[Rain]");
        }
    }
}

#[test]
fn a_template_that_drops_some_calls_gets_hermes_calls() {
    let template = TEMPLATE.replace("CALL", V3_CALL).replace("elif m.tool_calls", "elif m.content is none");
    assert_eq!(tokenizer(&template).tool_call_format().unwrap(), ToolCallFormat::Hermes);
}
