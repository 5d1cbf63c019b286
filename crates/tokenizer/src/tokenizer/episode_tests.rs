//! Episodes and served conversations with tools, on small templates that behave as each family's does.

use serde_json::{Value, json};
use tidepool_config::Schema;

use crate::testing::byte_tokenizer;
use crate::{Prompt, Tokenizer, ToolCallFormat};

const SPECIAL_TOKENS: [&str; 11] = [
    "<|start|>",
    "<|end|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "<TOOLCALL>",
];
const TOOL_LIST: &str = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}";

/// A model's template, and one turn in which the model calls a tool.
struct Family {
    template: &'static str,
    format: ToolCallFormat,
    /// What the model samples after the generation prompt, up to the token at which it stops.
    sampled: &'static str,
    /// What must follow the sampled text when the tool's result is `Rain`.
    between_turns: &'static str,
}

/// Writes reasoning in tags of its own, and opens it in the generation prompt.
const QWEN_3_5: Family = Family {
    template: "{% for m in messages %}<|start|>{{ m.role }}:\
        {% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}\
        <think>{{ m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') }}</think>\
        {{ parts[-1] }}{% else %}{{ m.content }}{% endif %}\
        {% for call in m.tool_calls %}<tool_call><function={{ call.function.name }}>\
        {% for key, value in call.function.arguments.items() %}<parameter={{ key }}>\n{{ value }}\n</parameter>\
        {% endfor %}</function></tool_call>{% endfor %}<|end|>{% endfor %}\
        {% if add_generation_prompt %}<|start|>assistant:<think>{% endif %}",
    format: ToolCallFormat::FunctionXml,
    sampled: "Hm.</think><tool_call><function=forecast><parameter=zip>\n150\n</parameter>\
        <parameter=days>\n3\n</parameter></function></tool_call><|end|>",
    between_turns: "<|start|>tool:Rain<|end|><|start|>assistant:<think>",
};

/// Opens reasoning in the generation prompt, but writes a turn's tags only as its content has them.
const NEMOTRON_3: Family = Family {
    template: "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}\
        {% for call in m.tool_calls %}<tool_call><function={{ call.function.name }}>\
        {% for key, value in call.function.arguments.items() %}<parameter={{ key }}>\n{{ value }}\n</parameter>\
        {% endfor %}</function></tool_call>{% endfor %}<|end|>{% endfor %}\
        {% if add_generation_prompt %}<|start|>assistant:<think>{% endif %}",
    ..QWEN_3_5
};

/// Takes `/no_think` from the first message, and opens the reasoning of a last turn itself.
const NEMOTRON_NANO_2: Family = Family {
    template: "{% set opening = '<think></think>' if '/no_think' in messages[0].content else '<think>' %}\
        {% for m in messages %}<|start|>{{ m.role }}:\
        {% if m.role == 'assistant' and (loop.last or m.tool_calls) %}{{ opening }}{% endif %}{{ m.content }}\
        {% if m.tool_calls %}<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>\
        {% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant:{{ opening }}{% endif %}",
    format: ToolCallFormat::NemotronList,
    sampled: r#"Hm.</think><TOOLCALL>[{"name": "forecast", "arguments": {"zip": "150", "days": 3}}]</TOOLCALL><|end|>"#,
    between_turns: "<|start|>tool:Rain<|end|><|start|>assistant:<think>",
};

/// Ends a turn only with the token of the next role.
const GLM_4_5: Family = Family {
    template: "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>{{ m.content }}\
        {% for call in m.tool_calls %}<tool_call>{{ call.function.name }}\
        {% for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key>\
        <arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>{% endfor %}{% endfor %}\
        {% if add_generation_prompt %}<|assistant|>{% endif %}",
    format: ToolCallFormat::KeyValueXml,
    sampled: "<think>Hm.</think><tool_call>forecast<arg_key>zip</arg_key><arg_value>150</arg_value>\
        <arg_key>days</arg_key><arg_value>3</arg_value></tool_call><|observation|>",
    between_turns: "Rain<|assistant|>",
};

/// Writes each call as JSON in tags.
const QWEN_3: Family = Family {
    template: "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}\
        {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>\
        {% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}",
    format: ToolCallFormat::Hermes,
    sampled: "<think>Hm.</think>\
        <tool_call>{\"name\": \"forecast\", \"arguments\": {\"zip\": \"150\", \"days\": 3}}</tool_call><|end|>",
    between_turns: "<|start|>tool:Rain<|end|><|start|>assistant:",
};

/// Asks for calls, but never writes any.
const GRANITE_3: Family = Family {
    template: "{% if tools %}Call them with <|tool_call|> and a list.{% endif %}\
        {% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}\
        {% if add_generation_prompt %}<|start|>assistant:{% endif %}",
    format: ToolCallFormat::GraniteList,
    sampled: r#"<|tool_call|>[{"name": "forecast", "arguments": {"zip": "150", "days": 3}}]<|end|>"#,
    between_turns: "<|start|>tool:Rain<|end|><|start|>assistant:",
};

const FAMILIES: [Family; 6] = [QWEN_3_5, NEMOTRON_3, NEMOTRON_NANO_2, GLM_4_5, QWEN_3, GRANITE_3];

impl Family {
    /// Its tokenizer, with one tool on offer.
    fn tokenizer(&self) -> Tokenizer {
        let properties = json!({"zip": {"type": "string"}, "days": {"type": "integer"}});
        let function = json!({"name": "forecast", "parameters": {"properties": properties}});
        let variables = json!({"tools": [{"type": "function", "function": function}]});
        let tokenizer = byte_tokenizer(&format!("{TOOL_LIST}{}", self.template), &SPECIAL_TOKENS);
        tokenizer.with_variables(variables.as_object().unwrap()).into_owned()
    }

    /// The sampled turn as a message, which is how an episode records it and how `serve` returns it.
    fn sampled_message(&self, tokenizer: &Tokenizer) -> Value {
        let ids = tokenizer.encode_rendered(self.sampled).unwrap();
        tokenizer.read_action(tokenizer.decode(&ids).unwrap()).to_message()
    }
}

pub(super) fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

pub(super) fn prompt_of(messages: &[Value]) -> Prompt {
    serde_json::from_value(json!(messages)).unwrap()
}

/// The text that gives the result `Rain` after a turn that ended at `stopped_at`.
fn between_turns(tokenizer: &Tokenizer, prompt: &[Value], stopped_at: Option<u32>) -> String {
    let ids = tokenizer.encode_between_turns(&prompt_of(prompt), stopped_at, &[said("tool", "Rain")]).unwrap();
    tokenizer.spell(&ids)
}

/// The text of `messages` as a demonstration, with the learned tokens marked.
pub(super) fn learned(tokenizer: &Tokenizer, messages: &[Value]) -> String {
    let transcripts = tokenizer.encode_transcripts(&prompt_of(messages), &[], Schema::Demonstrations, usize::MAX);
    tokenizer.mark_learned(&transcripts.unwrap()[0])
}

#[test]
fn a_sampled_call_is_read_and_answered() {
    for family in FAMILIES {
        let tokenizer = family.tokenizer();
        assert_eq!(tokenizer.tool_call_format().unwrap(), family.format);
        let expected = json!({"name": "forecast", "arguments": {"zip": "150", "days": 3}});
        assert_eq!(family.sampled_message(&tokenizer)["tool_calls"][0]["function"], expected);

        let last_id = *tokenizer.encode_rendered(family.sampled).unwrap().last().unwrap();
        assert!(tokenizer.end_of_sequence_ids().contains(&last_id), "{} does not stop", family.sampled);
        assert_eq!(between_turns(&tokenizer, &[said("user", "Wet?")], Some(last_id)), family.between_turns);
    }
}

#[test]
fn a_reply_that_a_client_sends_back_is_rendered_as_it_was_sampled() {
    for family in FAMILIES {
        let tokenizer = family.tokenizer();
        let messages = [said("user", "Wet?"), family.sampled_message(&tokenizer), said("tool", "Rain")];
        let prompt = tokenizer.render_messages(&messages[..1]).unwrap();
        let episode = [&prompt, family.sampled, family.between_turns].concat();
        assert_eq!(tokenizer.render_messages(&messages).unwrap(), episode);
    }
}

#[test]
fn a_recorded_call_is_learned_as_it_was_sampled() {
    for family in FAMILIES {
        let tokenizer = family.tokenizer();
        let messages = [said("user", "Wet?"), family.sampled_message(&tokenizer)];
        let prompt = tokenizer.render_messages(&messages[..1]).unwrap();
        assert_eq!(learned(&tokenizer, &messages), format!("{prompt}⟦{}⟧", family.sampled));
    }
}

#[test]
fn reasoning_is_opened_once() {
    for family in [QWEN_3_5, NEMOTRON_3, NEMOTRON_NANO_2] {
        for reply in ["<think>Hm.</think>Yes.", "Hm.</think>Yes."] {
            let text = learned(&family.tokenizer(), &[said("user", "Wet?"), said("assistant", reply)]);
            assert!(text.ends_with("assistant:<think>⟦Hm.</think>Yes.<|end|>⟧"), "{text}");
        }
    }
}

#[test]
fn a_switch_in_the_prompt_holds_for_every_turn() {
    let prompt = [said("system", "/no_think"), said("user", "Wet?")];
    let text = between_turns(&NEMOTRON_NANO_2.tokenizer(), &prompt, None);
    assert_eq!(text, "<|end|><|start|>tool:Rain<|end|><|start|>assistant:<think></think>");
}

#[test]
fn a_prompt_need_not_end_with_a_question() {
    let tokenizer = QWEN_3.tokenizer();
    let with_prefill = [said("user", "Wet?"), said("assistant", "Well,")];
    for prompt in [&with_prefill[..], &[said("system", "Play.")], &[said("user", "")]] {
        assert_eq!(between_turns(&tokenizer, prompt, tokenizer.end_of_turn_id()), QWEN_3.between_turns);
    }
}

#[test]
fn a_result_gets_its_role_even_if_the_turn_ended_with_another() {
    let tokenizer = GLM_4_5.tokenizer();
    let user_id = tokenizer.encode_rendered("<|user|>").unwrap()[0];
    for stopped_at in [Some(user_id), None] {
        assert_eq!(between_turns(&tokenizer, &[said("user", "Wet?")], stopped_at), "<|observation|>Rain<|assistant|>");
    }
}

#[test]
fn a_reply_that_starts_as_a_demanded_call_is_read_as_one() {
    for family in FAMILIES {
        let tokenizer = family.tokenizer();
        let arguments = match family.format {
            ToolCallFormat::Hermes => r#" {"days": 3}}</tool_call>"#,
            ToolCallFormat::FunctionXml => "<parameter=days>\n3\n</parameter></function></tool_call>",
            ToolCallFormat::KeyValueXml => "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
            ToolCallFormat::NemotronList => r#" {"days": 3}}]</TOOLCALL>"#,
            _ => r#" {"days": 3}}]"#,
        };
        for prompt in ["<|start|>assistant:", "<|start|>assistant:<think>"] {
            let mut ids = tokenizer.encode_call_opening(prompt, Some("forecast")).unwrap();
            ids.extend(tokenizer.encode_rendered(arguments).unwrap());
            let message = tokenizer.read_action(tokenizer.decode(&ids).unwrap()).to_message();
            assert_eq!(message["tool_calls"][0]["function"], json!({"name": "forecast", "arguments": {"days": 3}}));
        }
    }
}

#[test]
fn a_call_that_a_client_sends_back_is_known_unless_it_has_changed() {
    for family in FAMILIES {
        let tokenizer = family.tokenizer();
        let reply = tokenizer.decode(&tokenizer.encode_rendered(family.sampled).unwrap()).unwrap();
        // OpenAI's clients hold the arguments as text, and each call has an id.
        let with_arguments = |arguments: &str| {
            let mut message = family.sampled_message(&tokenizer);
            message["tool_calls"][0]["id"] = json!("call_1");
            message["tool_calls"][0]["function"]["arguments"] = json!(arguments);
            message
        };
        assert!(tokenizer.repeats_reply(&with_arguments(r#"{"zip": "150", "days": 3}"#), &reply));
        assert!(!tokenizer.repeats_reply(&with_arguments(r#"{"zip": "150", "days": 4}"#), &reply));
        assert!(!tokenizer.repeats_reply(&said("user", &reply), &reply));
    }
}
