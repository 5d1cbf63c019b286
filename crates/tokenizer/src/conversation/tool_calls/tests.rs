//! Reading calls in each format, whether they are well formed or not.

use super::format::{DEEPSEEK_CALL_CLOSE, DEEPSEEK_CALL_OPEN, DEEPSEEK_OPEN};
use super::*;

/// The name and arguments of each call, and null for one that is malformed.
fn calls(text: &str, format: ToolCallFormat) -> Value {
    let tools = [json!({"function": {"name": "a", "parameters": {"properties": {"zip": {"type": "string"}}}}})];
    let summary = |call: ToolCall| call.fault.is_none().then(|| json!([call.name, call.arguments]));
    json!(Vec::from_iter(Action::parse(text.into(), format, &tools).calls.into_iter().map(summary)))
}

/// A call of the tool `a`, with the string `zip` and the number 2 as `n`.
fn written_call(format: ToolCallFormat, zip: &str) -> String {
    let object = json!({"name": "a", "arguments": {"zip": zip, "n": 2}});
    let arguments = &object["arguments"];
    let in_deepseek_tags =
        |call: String| format!("{DEEPSEEK_OPEN}{DEEPSEEK_CALL_OPEN}{call}{DEEPSEEK_CALL_CLOSE}{DEEPSEEK_CLOSE}");
    match format {
        ToolCallFormat::DeepSeekFenced => {
            in_deepseek_tags(format!("function<｜tool▁sep｜>a\n```json\n{arguments}\n```"))
        }
        ToolCallFormat::DeepSeekPlain => in_deepseek_tags(format!("a<｜tool▁sep｜>{arguments}")),
        ToolCallFormat::Harmony => format!("to=functions.a<|channel|>commentary json<|message|>{arguments}<|call|>"),
        ToolCallFormat::Hermes => format!("<tool_call>\n{object}\n</tool_call>"),
        ToolCallFormat::BareJson => object.to_string(),
        ToolCallFormat::FunctionXml => format!(
            "<tool_call>\n<function=a>\n<parameter=zip>\n{zip}\n</parameter>\n<parameter=n>\n2\n</parameter>\n\
             </function>\n</tool_call>"
        ),
        ToolCallFormat::KeyValueXml => format!(
            "<tool_call>a\n<arg_key>zip</arg_key>\n<arg_value>{zip}</arg_value>\n<arg_key>n</arg_key>\n\
             <arg_value>2</arg_value>\n</tool_call>"
        ),
        ToolCallFormat::GraniteList => format!("<|tool_call|>[{object}]"),
        ToolCallFormat::NemotronList => format!("<TOOLCALL>[{object}]</TOOLCALL>"),
    }
}

#[test]
fn finds_hermes_calls_and_marks_broken_ones() {
    let text = r#"<think><tool_call>no</tool_call></think>So <tool_call>
            {"name": "a", "arguments": {"x": "</tool_call>"}}
            </tool_call><tool_call>{'name': 1}</tool_call><tool_call>{"name": "b", "arguments": "{\"y\": 2}"}"#;
    assert_eq!(calls(text, ToolCallFormat::Hermes), json!([["a", {"x": "</tool_call>"}], null, ["b", {"y": 2}]]));

    for format in ToolCallFormat::ALL {
        let message = Action::parse(r#"Wait. <tool_call>{"name": "a"}</tool_call>"#.into(), format, &[]).to_message();
        assert_eq!(message["content"], "Wait.");
        assert_eq!(message["tool_calls"][0]["function"]["name"], "a");
    }
}

#[test]
fn bare_json_is_a_call_only_with_a_name_and_parameters() {
    let read = |text| calls(text, ToolCallFormat::BareJson);
    let two = r#" {"name": "a", "parameters": {"x": 1}}; {"type": "function", "name": "b", "arguments": {}}"#;
    assert_eq!(read(two), json!([["a", {"x": 1}], ["b", {}]]));
    assert_eq!(read(r#"{"name": "a", "parameters": {"x": "#), json!([null]));
    assert_eq!(read(r#"{"name": "Ada", "age": 36}"#), json!([]));
    assert_eq!(calls(two, ToolCallFormat::Hermes), json!([]));
}

#[test]
fn xml_values_are_typed_by_the_schema() {
    let expected = json!([["a", {"zip": "1234", "n": 2, "on": true, "code": "  x\n"}], null]);
    let function = "<tool_call>\n<function=a>\n<parameter=zip>\n1234\n</parameter>\n<parameter=n>\n2\n</parameter>\n\
            <parameter=on>\nTrue\n</parameter>\n<parameter=code>\n  x\n\n</parameter>\n</function>\n</tool_call>\
            <tool_call>\n<function=a>\n<parameter=n>\n2";
    assert_eq!(calls(function, ToolCallFormat::FunctionXml), expected);

    let key_value = "<tool_call>a\n<arg_key>zip</arg_key>\n<arg_value>1234</arg_value><arg_key>n</arg_key>\
            <arg_value>2</arg_value><arg_key>on</arg_key><arg_value>true</arg_value><arg_key>code</arg_key>\
            <arg_value>  x\n</arg_value>\n</tool_call><tool_call>a<arg_key>n</arg_key></tool_call>";
    assert_eq!(calls(key_value, ToolCallFormat::KeyValueXml), expected);
}

#[test]
fn a_schema_may_allow_a_string_in_many_ways() {
    let cases = [
        (json!({"type": ["string", "null"]}), "12", json!("12")),
        (json!({"type": ["string", "null"]}), "None", json!(null)),
        (json!({"type": ["string", "integer"]}), "12", json!(12)),
        (json!({"type": ["string", "integer"]}), "1.10", json!("1.10")),
        (json!({"type": ["string", "number"]}), "12", json!(12)),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "true", json!("true")),
        (json!({"anyOf": [{"type": "string"}, {"type": "array"}]}), "[1]", json!([1])),
        (json!({"type": "string", "nullable": true}), "null", json!(null)),
        (json!({"type": "string"}), "None", json!("None")),
        (json!({"type": "string"}), "\"quoted\"", json!("\"quoted\"")),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/Zip"}), "12", json!("12")),
        (json!({"$ref": "#/properties/x"}), "12", json!(12)),
        // The tool is left to refuse a value of the wrong type.
        (json!({"type": "integer"}), "twelve", json!("twelve")),
    ];
    for (schema, text, expected) in cases {
        let parameters = json!({"properties": {"x": schema}, "$defs": {"Zip": {"type": "string"}}});
        let tools = [json!({"name": "a", "parameters": parameters})];
        assert_eq!(argument_types::typed_argument(text, &tools, "a", "x"), expected, "{text} as {schema}");
    }
}

#[test]
fn a_list_may_hold_several_calls_and_broken_ones() {
    let list = r#"[{"arguments": {"x": 1}, "name": "a"}, 7, {"name": "b"}]"#;
    let expected = json!([["a", {"x": 1}], null, ["b", {}]]);
    assert_eq!(calls(&format!("<|tool_call|>{list}"), ToolCallFormat::GraniteList), expected);
    assert_eq!(calls(&format!("<tool_call>{list}"), ToolCallFormat::GraniteList), expected);
    assert_eq!(calls(&format!("<TOOLCALL>{list}</TOOLCALL>"), ToolCallFormat::NemotronList), expected);

    let action = Action::parse(r#"So <|tool_call|>[{"name": "a"}] then"#.into(), ToolCallFormat::GraniteList, &[]);
    assert_eq!(action.to_message()["content"], "So then");
}

#[test]
fn a_deepseek_list_may_hold_several_calls_and_broken_ones() {
    let bodies = [r#"a<｜tool▁sep｜>{"n": 1}"#, "a<｜tool▁sep｜>[1]", "a", "b<｜tool▁sep｜>{}"];
    let list = bodies.map(|body| format!("{DEEPSEEK_CALL_OPEN}{body}{DEEPSEEK_CALL_CLOSE}")).join("\n");
    let read = |list: &str| calls(&format!("{DEEPSEEK_OPEN}{list}{DEEPSEEK_CLOSE}"), ToolCallFormat::DeepSeekPlain);
    assert_eq!(read(&list), json!([["a", {"n": 1}], null, null, ["b", {}]]));
    assert_eq!(read(""), json!([null]));
}

#[test]
fn a_harmony_call_needs_a_recipient_and_an_object() {
    let read = |text| calls(text, ToolCallFormat::Harmony);
    assert_eq!(read("<|channel|>commentary to=functions.a <|constrain|>json<|message|>{}<|call|>"), json!([["a", {}]]));
    assert_eq!(read("<|channel|>commentary to=functions.<|message|>{}<|call|>"), json!([null]));
    assert_eq!(read("<|channel|>analysis to=python<|message|>print(1)<|call|>"), json!([null]));
    assert_eq!(read("<think>{}<|call|>"), json!([null]));
    assert_eq!(read("Write to=functions.a"), json!([]));
}

#[test]
fn an_argument_may_quote_a_closing_tag() {
    for format in ToolCallFormat::ALL {
        for zip in ["a </tool_call> b", "a </think> b", "a </TOOLCALL> b", "a ```<｜tool▁call▁end｜> b", "a <|call|> b"]
        {
            let call = written_call(format, zip);
            let expected = json!([["a", {"zip": zip, "n": 2}]]);
            assert_eq!(calls(&call, format), expected, "{call}");
            assert_eq!(calls(&format!("Hm.</think>{call}"), format), expected, "{call}");
        }
    }
}

#[test]
fn a_call_that_the_reasoning_drafts_is_not_made() {
    for format in ToolCallFormat::ALL {
        let draft = written_call(format, "draft");
        for length in (0..=draft.len()).filter(|&length| draft.is_char_boundary(length)) {
            let reasoning = format!("Maybe {}\n</think>", &draft[..length]);
            let text = format!("{reasoning}\n\n{}", written_call(format, "final"));
            assert_eq!(calls(&text, format), json!([["a", {"zip": "final", "n": 2}]]), "{text}");
            assert_eq!(Action::parse(text, format, &[]).to_message()["content"], reasoning);
        }
    }
}

#[test]
fn a_call_counts_if_the_reasoning_is_never_closed() {
    let text = format!("<think>\nHm.\n{}", written_call(ToolCallFormat::FunctionXml, "1"));
    assert_eq!(calls(&text, ToolCallFormat::FunctionXml), json!([["a", {"zip": "1", "n": 2}]]));
}

#[test]
fn a_call_that_would_lose_an_argument_is_malformed() {
    let cases = [
        (ToolCallFormat::FunctionXml, "<function=a><parameter=zip>1<parameter=n>2</parameter></function>"),
        (ToolCallFormat::FunctionXml, "<function=a><parameter=n>1</parameter><parameter=n>2</parameter></function>"),
        (ToolCallFormat::FunctionXml, "<function=a\n<parameter=n></function>"),
        (
            ToolCallFormat::KeyValueXml,
            "a<arg_key>zip</arg_key><arg_value>1<arg_key>n</arg_key><arg_value>2</arg_value>",
        ),
        (ToolCallFormat::KeyValueXml, "a<arg_key>zip<arg_key>n</arg_key><arg_value>2</arg_value>"),
        (ToolCallFormat::KeyValueXml, "a\n{\"n\": 2}"),
        (ToolCallFormat::GraniteList, r#"{"name": "a"}, {"name": "b"}"#),
        (ToolCallFormat::GraniteList, "[]"),
    ];
    for (format, body) in cases {
        let text = format!("<tool_call>{body}</tool_call>{}", written_call(format, "1"));
        assert_eq!(calls(&text, format), json!([null, ["a", {"zip": "1", "n": 2}]]), "{text}");
    }
}

#[test]
fn a_call_that_is_cut_off_is_either_whole_or_kept_as_text() {
    for format in ToolCallFormat::ALL {
        let call = written_call(format, "Å 雨");
        for (length, _) in call.char_indices() {
            let text = &call[..length];
            if calls(text, format) != json!([["a", {"zip": "Å 雨", "n": 2}]]) {
                let message = Action::parse(text.into(), format, &[]).to_message();
                assert_eq!(message, json!({"role": "assistant", "content": text}));
            }
        }
    }
}

#[test]
fn no_jumble_of_tags_panics_or_loses_text() {
    let others = ["</think>", "<function=a>", "</function>", "<parameter=n>", "</parameter>", "[", "{", "雨", " "];
    let pieces = [
        &TAGS[..],
        &["to=a", "<|channel|>", "<|message|>", "<|call|>"],
        &others,
        &[r#"{"name": "a", "arguments": {}}"#],
    ]
    .concat();
    let mut texts = vec![String::new()];
    for _ in 0..3 {
        texts = texts.iter().flat_map(|text| pieces.iter().map(move |piece| format!("{text}{piece}"))).collect();
    }
    for format in ToolCallFormat::ALL {
        for text in &texts {
            let message = Action::parse(text.clone(), format, &[]).to_message();
            assert!(message["tool_calls"].is_array() || message["content"] == *text, "{text}");
        }
    }
}
