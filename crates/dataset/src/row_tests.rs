//! From a row in a file to the tokens that are read and learned.

use proptest::prelude::*;
use serde_json::{Value, json};
use tidepool_config::{Data, Schema, Source};
use tidepool_testing::{assert_mentions, folder, refusal};
use tidepool_tokenizer::{Tokenizer, ToolCallFormat};

use crate::testing::byte_tokenizer;
use crate::{DataFormats, Dataset, EncodedPrompt};

/// Knows four roles and text content, and writes calls as Hermes does.
const CHAT: &str = "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}\
    {% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|start|>{{ m.role }}\n\
    {{ m.content if m.content is string }}\
    {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}";
/// Strips all reasoning, and opens it in the generation prompt, as DeepSeek-R1's does.
const STRIPPING: &str = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}";
/// Writes reasoning, even if there is none, only after the user's last message, as Qwen3.5's does.
const FORGETTING: &str = "{% for m in messages %}<|start|>{{ m.role }}\n\
    {% if m.role == 'assistant' and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}\
    <think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
    {% for call in m.tool_calls %}<tool_call>{{ call.function.name }}</tool_call>{% endfor %}<|end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}";

/// A model whose end-of-sequence token is not the one that ends its turns.
fn base_model(template: &str, data: &Data) -> Tokenizer {
    byte_tokenizer(&[("chat_template.jinja", template)], data).unwrap()
}

fn encode_file(
    name: &str,
    content: &str,
    schema: Schema,
    template: &str,
    data: &Data,
) -> anyhow::Result<EncodedPrompt> {
    let folder = folder(&[(name, content)]);
    let source = Source::from(folder.path().join(name).to_str().unwrap());
    let dataset = Dataset::open(schema, &mut [source], data, "data.train", &DataFormats::default())?;
    EncodedPrompt::new(&dataset.get(0).unwrap(), schema, &base_model(template, data), usize::MAX)
}

/// The row's sequences in short: `[user Hi.][assistant ⟦Hello.]⟧`.
fn shown_with(data: &Data, template: &str, schema: Schema, row: &Value) -> anyhow::Result<String> {
    let encoded = encode_file("rows.jsonl", &row.to_string(), schema, template, data)?;
    let tokenizer = base_model(template, data);
    let mut text = Vec::from_iter(encoded.transcripts.iter().map(|one| tokenizer.mark_learned(one))).join(" | ");
    if schema == Schema::Rollouts {
        text = tokenizer.spell(&encoded.ids);
    }
    let short = text.replace("<|start|>", "[").replace("<|end|>\n", "]").replace("<|end|>⟧\n", "]⟧");
    Ok(short.replace("<|end|>", "]").replace('\n', " "))
}

#[track_caller]
fn learned(template: &str, row: Value) -> String {
    shown_with(&Data::default(), template, Schema::Demonstrations, &row).unwrap()
}

#[track_caller]
fn prompt(template: &str, row: Value) -> String {
    shown_with(&Data::default(), template, Schema::Rollouts, &row).unwrap()
}

#[track_caller]
fn refused(template: &str, row: Value) -> String {
    refusal(shown_with(&Data::default(), template, Schema::Demonstrations, &row))
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn calling(arguments: Value) -> Value {
    json!({"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}]})
}

#[test]
fn parts_are_joined_and_roles_are_mapped() {
    let parts = json!([{"type": "text", "text": "2+"}, {"type": "text", "text": "2?", "image": null}]);
    let messages =
        [said("developer", "Sum."), said("Human", parts), said("gpt", json!([{"type": "text", "text": "4"}]))];
    assert_eq!(learned(CHAT, json!({"messages": messages})), "[system Sum.][user 2+2?][assistant ⟦4]⟧");

    let wants_parts = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}";
    assert_eq!(prompt(wants_parts, json!({"prompt": "Hi"})), "Hi;");
}

#[test]
fn text_that_a_template_drops_is_an_error_that_names_it() {
    let with_narrator =
        |text| json!({"messages": [said("user", "Hi"), said("narrator", text), said("assistant", "Yes")]});
    assert_mentions(
        &refused(CHAT, with_narrator("It rains.")),
        &["rows.jsonl:1", "`It rains.`", "message 2", "`narrator`"],
    );
    // This text is in the rendering by chance.
    assert_mentions(&refused(CHAT, with_narrator("user")), &["message 2"]);

    let about_tags = json!({"prompt": "End with </think> please", "completion": "No"});
    assert_mentions(&refused(STRIPPING, about_tags), &["`End with </think> please`", "message 1"]);
    let call = json!({"messages": [said("user", "Go"), calling(json!({}))]});
    assert_mentions(&refused(STRIPPING, call), &["leaves out `f`", "message 2"]);
    let sound = json!({"prompt": [said("user", json!([{"type": "audio", "url": "a.wav"}]))], "completion": "A cat"});
    assert_mentions(&refused(CHAT, sound), &["not text", "a.wav"]);
}

#[test]
fn reasoning_is_learned_even_if_the_template_strips_it() {
    let expected = "[user 2+2?][assistant <think> ⟦Add. </think>  4]⟧";
    for completion in [
        json!("<think>\nAdd.\n</think>\n\n4"),
        json!("Add.\n</think>\n\n4"),
        json!([{"role": "assistant", "content": "4", "reasoning_content": "Add."}]),
        json!([{"role": "assistant", "content": "4", "thinking": "Add."}, said("user", "Thanks")]),
    ] {
        assert_eq!(learned(STRIPPING, json!({"prompt": "2+2?", "completion": completion})), expected);
    }
    let in_field = json!([{"role": "assistant", "content": "4", "reasoning": "Add."}]);
    assert_eq!(
        learned(CHAT, json!({"prompt": "2+2?", "completion": in_field})),
        "[user 2+2?][assistant ⟦<think> Add. </think>  4]⟧"
    );

    let pair = json!({"prompt": "?", "chosen": "<think>Add.</think>4", "rejected": "<think>Guess.</think>4"});
    assert_eq!(
        shown_with(&Data::default(), STRIPPING, Schema::Preferences, &pair).unwrap(),
        "[user ?][assistant <think> ⟦Add.</think>4]⟧ | [user ?][assistant <think> ⟦Guess.</think>4]⟧"
    );
}

#[test]
fn reasoning_that_the_answer_repeats_or_that_is_cut_off_is_learned() {
    let shown = |completion| learned(STRIPPING, json!({"prompt": "?", "completion": completion}));
    assert_eq!(shown("<think>4</think>It is 4."), "[user ?][assistant <think> ⟦4</think>It is 4.]⟧");
    assert_eq!(shown("<think>\nOn and on"), "[user ?][assistant <think> ⟦On and on]⟧");
}

#[test]
fn a_structured_result_is_encoded_once() {
    let messages = [said("user", "Go"), calling(json!({})), said("tool", json!([{"a": 1}])), said("assistant", "Ok")];
    let encoding = CHAT.replace("{{ m.content if", "{{ m.content | tojson if m.role == 'tool' else m.content if");
    for template in [CHAT, &encoding] {
        assert_mentions(&learned(template, json!({"messages": messages})), &[r#"[tool [{"a": 1}]]"#]);
    }
}

#[test]
fn other_columns_do_not_displace_a_prompt_and_its_response() {
    let history = json!([said("user", "Old"), said("assistant", "Older")]);
    for row in [
        json!({"prompt": "Q", "response": "R", "conversation": "id-17", "system": {"version": 2}}),
        json!({"question": "Q", "answer": "R", "conversations": history}),
        json!({"instruction": "Q", "output": "R", "answer": "4"}),
    ] {
        assert_eq!(learned(CHAT, row), "[user Q][assistant ⟦R]⟧");
    }
    let with_input = json!({"question": "Q", "input": "I", "output": "R"});
    assert_mentions(&refused(CHAT, with_input), &["data.completion_column"]);
}

#[test]
fn every_turn_is_learned_when_the_template_rewrites_earlier_ones() {
    let reasoned = |mut message: Value| {
        message["reasoning_content"] = "Hm.".into();
        message
    };
    let round = |question| {
        [
            said("user", question),
            reasoned(calling(json!({}))),
            said("tool", "7"),
            said("assistant", "<think>So.</think><b>7"),
        ]
    };
    assert_eq!(
        learned(FORGETTING, json!({"messages": ([round("A?"), round("B?")].concat())})),
        "[user A?][assistant ⟦<tool_call>f</tool_call>]⟧[tool 7][assistant ⟦<b>7]⟧\
         [user B?][assistant <think>⟦Hm.</think><tool_call>f</tool_call>]⟧[tool 7][assistant <think>⟦So.</think><b>7]⟧"
    );
}

#[test]
fn an_end_token_that_a_reply_quotes_does_not_end_it() {
    let row =
        json!({"messages": [said("assistant", "Hi"), said("user", "HTML?"), said("assistant", "<s>old</s> new")]});
    assert_eq!(learned(CHAT, row), "[assistant ⟦Hi]⟧[user HTML?][assistant ⟦<s>old</s> new]⟧");
}

#[test]
fn arguments_are_decoded_and_lose_only_their_padding() {
    let row = |arguments| json!({"messages": [said("user", "Go"), calling(arguments)]});
    let call = |arguments| {
        format!(r#"[user Go][assistant ⟦<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>]⟧"#)
    };
    assert_eq!(learned(CHAT, row(json!(r#"{"city":"Oslo"}"#))), call(r#"{"city": "Oslo"}"#));
    assert_eq!(learned(CHAT, row(json!({"limit": null}))), call(r#"{"limit": null}"#));
    assert_mentions(&refused(CHAT, row(json!("Oslo"))), &["message 2", "`arguments`"]);

    let mut padded = row(json!({"limit": null, "time": null}));
    padded["tools"] = json!([{"name": "f", "parameters": {"properties": {"limit": {"enum": null}, "time": null}}}]);
    let tools = r#"[system [{"name": "f", "parameters": {"properties": {"limit": {}}}}]]"#;
    assert_eq!(learned(CHAT, padded), tools.to_owned() + &call(r#"{"limit": null}"#));
}

#[test]
fn a_null_template_variable_leaves_the_configs_in_force() {
    let mut data = Data::default();
    data.chat_template_args.insert("mood".into(), "calm".into());
    let shown = |kwargs| {
        let row = json!({"prompt": "Hi", "chat_template_kwargs": kwargs});
        shown_with(&data, "{{ messages[0].content }} {{ mood }}", Schema::Rollouts, &row).unwrap()
    };
    assert_eq!([shown(json!({"mood": null})), shown(json!({"mood": "sad"}))], ["Hi calm", "Hi sad"]);
}

#[test]
fn sharegpt_and_alpaca_rows_need_no_setting() {
    let turn = |from, value| json!({"from": from, "value": value});
    let call = r#"{"name": "f", "arguments": {}}"#;
    let turns = [turn("human", "Go"), turn("function_call", call), turn("observation", "7"), turn("gpt", "Seven")];
    assert_eq!(
        learned(CHAT, json!({"conversations": turns})),
        format!("[user Go][assistant ⟦<tool_call>{call}</tool_call>]⟧[tool 7][assistant ⟦Seven]⟧")
    );
    let asked = json!({"conversations": [turn("human", "Go"), turn("gpt", "Seven")]});
    let encoded = encode_file("rows.jsonl", &asked.to_string(), Schema::Rollouts, CHAT, &Data::default()).unwrap();
    assert_eq!(encoded.example.answers, ["Seven"]);
    assert_eq!(prompt(CHAT, asked), "[user Go][assistant ");
    let pair =
        json!({"conversations": [turn("human", "Go")], "chosen": turn("gpt", "A"), "rejected": turn("gpt", "B")});
    assert_eq!(
        shown_with(&Data::default(), CHAT, Schema::Preferences, &pair).unwrap(),
        "[user Go][assistant ⟦A]⟧ | [user Go][assistant ⟦B]⟧"
    );

    let alpaca = json!({"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello"]]});
    assert_eq!(learned(CHAT, alpaca), "[user Hi][assistant Hello][user Add.  1, 2][assistant ⟦3]⟧");
    assert_eq!(learned(CHAT, json!({"instruction": "Add.", "input": "", "output": 3})), "[user Add.][assistant ⟦3]⟧");
}

#[test]
fn a_turn_of_weight_zero_is_read_but_not_learned() {
    let row = |field: &str, weight: Value| {
        let wrong = json!({"role": "assistant", "content": "8", field: weight});
        json!({"messages": [said("user", "Prime?"), wrong, said("user", "No"), said("assistant", "7")]})
    };
    for (field, zero) in [("weight", json!(0)), ("weight", json!("0.0")), ("step_loss_mask", json!(false))] {
        assert_eq!(learned(CHAT, row(field, zero)), "[user Prime?][assistant 8][user No][assistant ⟦7]⟧");
    }
    assert_mentions(&refused(CHAT, row("weight", json!(0.5))), &["message 2", "0 or 1"]);
}

#[test]
fn a_system_column_is_used() {
    let mut data = Data::default();
    data.system_prompt = Some("Config.".into());
    let shown = |data: &Data, row| shown_with(data, CHAT, Schema::Rollouts, &row).unwrap();
    assert_eq!(shown(&data, json!({"system": "Own.", "prompt": "Hi"})), "[system Own.][user Hi][assistant ");
    assert_eq!(shown(&data, json!({"System_Prompt": "Own.", "prompt": "Hi"})), "[system Own.][user Hi][assistant ");
    assert_eq!(shown(&data, json!({"system": "", "prompt": "Hi"})), "[system Config.][user Hi][assistant ");
    data.system_column = String::new();
    assert_eq!(shown(&data, json!({"system": "Own.", "prompt": "Hi"})), "[system Config.][user Hi][assistant ");

    let mut data = Data::default();
    data.chat = false;
    assert_eq!(shown(&data, json!({"system": "Own.", "prompt": "Hi"})), "<s>Own.  Hi");
    data.prompt_template = Some("{{ system }}: {{ prompt }}".into());
    assert_eq!(shown(&data, json!({"system": "Own.", "prompt": "Hi"})), "<s>Own.: Hi");
}

#[test]
fn templated_text_is_taken_as_it_is() {
    let templated = "<|start|>user\nHi<|end|>\n<|start|>assistant\n";
    assert_eq!(prompt(CHAT, json!({"prompt": templated})), "[user Hi][assistant ");
    assert_eq!(prompt(CHAT, json!({"prompt": [said("user", templated)]})), "[user Hi][assistant ");
    assert_eq!(prompt(CHAT, json!({"prompt": "What is <|start|>?"})), "[user What is [?][assistant ");
    for completion in [json!("Yes"), json!("Yes<|end|>"), json!("Yes<|end|>\n"), json!([said("assistant", "Yes")])] {
        assert_eq!(learned(CHAT, json!({"prompt": templated, "completion": completion})), "[user Hi][assistant ⟦Yes]⟧");
    }
    let with_system = json!({"system": "Be brief.", "prompt": templated, "completion": "Yes"});
    assert_mentions(&refused(CHAT, with_system), &["templated already", "Be brief."]);

    let judged = "Human: Hi\n\nAssistant: Yes\n\nRate it.";
    assert_eq!(prompt(CHAT, json!({"prompt": judged})), "[user Human: Hi  Assistant: Yes  Rate it.][assistant ");
    let transcript = |reply| format!("\n\nHuman: Hi\n\nAssistant: {reply}");
    let pair = json!({"chosen": transcript("Yes"), "rejected": transcript("No")});
    assert_eq!(
        shown_with(&Data::default(), CHAT, Schema::Preferences, &pair).unwrap(),
        "<s>  Human: Hi  Assistant:⟦ Yes</s>⟧ | <s>  Human: Hi  Assistant:⟦ No</s>⟧"
    );
}

#[test]
fn a_prompt_that_ends_in_the_assistants_words_is_continued() {
    let started = |words| json!([said("user", "Hi"), said("assistant", words)]);
    assert_eq!(prompt(CHAT, json!({"prompt": started("Well, ")})), "[user Hi][assistant Well, ");
    assert_eq!(
        prompt(STRIPPING, json!({"prompt": started("<think>A</think>So")})),
        "[user Hi][assistant <think>A</think>So"
    );
    assert_eq!(prompt(FORGETTING, json!({"prompt": started("<think>Hm")})), "[user Hi][assistant <think>Hm");
    assert_eq!(
        learned(CHAT, json!({"prompt": started("Well, "), "completion": "yes"})),
        "[user Hi][assistant Well, ⟦yes]⟧"
    );
    assert_eq!(
        learned(STRIPPING, json!({"prompt": started("<think>Hm"), "completion": ", so.</think>Yes"})),
        "[user Hi][assistant <think> Hm⟦, so.</think>Yes]⟧"
    );
}

#[test]
fn a_prefill_with_reasoning_is_never_learned() {
    let row = json!({"prompt": [said("user", "Hi"), said("assistant", "<think></think>So")], "completion": " 4"});
    assert_eq!(learned(STRIPPING, row.clone()), "[user Hi][assistant <think> </think>So⟦ 4]⟧");
    assert_eq!(learned(FORGETTING, row), "[user Hi][assistant <think></think>So⟦ 4]⟧");
}

#[test]
fn a_model_with_no_template_reads_a_system_column_before_the_prompt() {
    let rows = crate::testing::dataset(r#"{"system": "Own.", "prompt": "Hi"}"#).unwrap();
    let tokenizer = byte_tokenizer(&[], &Data::default()).unwrap();
    let encoded = EncodedPrompt::new(&rows.get(0).unwrap(), Schema::Rollouts, &tokenizer, usize::MAX).unwrap();
    assert_eq!(tokenizer.spell(&encoded.ids), "<s>Own.\n\nHi");
}

#[test]
fn a_sequence_has_one_beginning_and_one_end() {
    let with_bos = format!("{{{{ bos_token }}}}{CHAT}");
    assert_eq!(learned(&with_bos, json!({"text": "<s><|start|>user\nHi<|end|>"})), "<s>⟦[user Hi]⟧");
    assert_eq!(learned(&with_bos, json!({"text": "Hi"})), "<s>⟦Hi</s>⟧");
    for text in [
        "Hi",
        "<s>Hi",
        "<s><|start|>user\nHi<|end|>\n<|start|>assistant\n",
        "<|start|>user\nHi<|end|>\n<|start|>assistant\n",
    ] {
        assert_eq!(prompt(&with_bos, json!({"prompt": text})), "<s>[user Hi][assistant ");
    }
    assert_eq!(prompt(&with_bos, json!({"system": "S", "prompt": "<s>Hi"})), "<s>[system S][user Hi][assistant ");
    let mut data = Data::default();
    data.chat = false;
    assert_eq!(shown_with(&data, &with_bos, Schema::Rollouts, &json!({"prompt": "<s>Hi"})).unwrap(), "<s>Hi");
}

#[test]
fn the_token_that_closes_a_turn_ends_completions_and_is_not_doubled() {
    let tokenizer = base_model(CHAT, &Data::default());
    assert_eq!(tokenizer.spell(tokenizer.end_of_sequence_ids()), "</s><|end|>");
    let between = |stopped_at| {
        let question = tidepool_tokenizer::Prompt::Text("Hi".into());
        tokenizer.spell(&tokenizer.encode_between_turns(&question, stopped_at, &[said("user", "More")]).unwrap())
    };
    assert_eq!(between(tokenizer.end_of_turn_id()), "\n<|start|>user\nMore<|end|>\n<|start|>assistant\n");
    let line_break = tokenizer.encode_plain("\n").unwrap().last().copied();
    for stopped_at in [None, line_break] {
        assert!(between(stopped_at).starts_with("<|end|>\n<|start|>user"));
    }

    // Here nothing closes a turn but the next one's opening.
    let open_ended = "{% for m in messages %}{{ '<|start|>' if m.role == 'user' else ':' }}{{ m.content }}{% endfor %}\
        {% if add_generation_prompt %}:{% endif %}";
    let messages = [said("user", "A"), said("assistant", "B"), said("user", "C"), said("assistant", "D")];
    assert_eq!(learned(open_ended, json!({"messages": messages})), "[A:⟦B[⟧C:⟦D[⟧");
}

#[test]
fn tool_calls_are_read_in_the_format_that_the_template_writes() {
    let mut data = Data::default();
    data.chat_template_args.insert("tools".into(), json!([{"name": "f"}]));
    let hermes = "<tool_call>{{ call.function | tojson }}</tool_call>";
    let writing = |call: &str| base_model(&CHAT.replace(hermes, call), &data);
    let bare = r#"{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}"#;
    let xml = "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}\
        <parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>";
    for (call, format, text) in [
        (hermes, ToolCallFormat::Hermes, r#"<tool_call>{"name": "f", "arguments": {"n": 2}}</tool_call>"#),
        (bare, ToolCallFormat::BareJson, r#"{"name": "f", "parameters": {"n": 2}}"#),
        (xml, ToolCallFormat::FunctionXml, "<tool_call><function=f><parameter=n>2</parameter></function></tool_call>"),
    ] {
        let tokenizer = writing(call);
        assert_eq!(tokenizer.tool_call_format().unwrap(), format);
        // This tokenizer counts the tags as special tokens.
        let decoded = tokenizer.decode(&tokenizer.encode_plain(text).unwrap()).unwrap();
        assert_eq!(tokenizer.read_action(decoded).calls[0].arguments, json!({"n": 2}));
    }
    let unreadable = writing("{{ call.function.name }}()").tool_call_format();
    assert_mentions(&refusal(unreadable), &["tools cannot be used", "find_tapir()"]);
    assert_mentions(&refusal(writing("").tool_call_format()), &["leaves tool calls out"]);
}

#[test]
fn a_row_with_tools_gets_the_template_named_tool_use() {
    let usual = "usual {{ messages[0].content }}";
    let for_tools = "{{ tools[0].name }} {{ messages[0].content }}";
    let listed =
        json!({"chat_template": [{"name": "default", "template": usual}, {"name": "tool_use", "template": for_tools}]});
    let in_files = [("chat_template.jinja", usual), ("additional_chat_templates/tool_use.jinja", for_tools)];
    for files in [&[("tokenizer_config.json", listed.to_string().as_str())][..], &in_files] {
        let tokenizer = byte_tokenizer(files, &Data::default()).unwrap();
        let spelt = |variables: Value| {
            let ids = tokenizer.with_variables(variables.as_object().unwrap()).encode_messages(&[said("user", "Hi")]);
            tokenizer.spell(&ids.unwrap())
        };
        assert_eq!([spelt(json!({})), spelt(json!({"tools": [{"name": "f"}]}))], ["usual Hi", "f Hi"]);
    }
}

#[test]
fn a_template_prints_the_date_that_is_set() {
    let template = "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}";
    let mut data = Data::default();
    for date in ["2026-03-14", "2026-03-14T23:59:59"] {
        data.template_date = Some(date.into());
        assert_eq!(shown_with(&data, template, Schema::Rollouts, &json!({"prompt": "Hi"})).unwrap(), "14 Mar 2026 Hi");
    }
    data.template_date = Some("03/14/2026".into());
    assert_mentions(&refusal(byte_tokenizer(&[], &data)), &["data.template_date", "03/14/2026"]);
}

#[test]
fn special_tokens_are_split_if_the_tokenizer_config_says_so() {
    let count = |config| {
        let tokenizer = byte_tokenizer(&[("tokenizer_config.json", config)], &Data::default()).unwrap();
        tokenizer.encode_plain("<|end|>").unwrap().len()
    };
    assert_eq!([count("{}"), count(r#"{"split_special_tokens": true}"#)], [2, 8]);
}

/// One exchange in every layout that can hold it.
fn layouts(system: &str, question: &str, reply: &str) -> Vec<Value> {
    let parts = |text| json!([{"type": "text", "text": text}]);
    let turn = |from, value| json!({"from": from, "value": value});
    let templated = format!("<|start|>system\n{system}<|end|>\n<|start|>user\n{question}<|end|>\n<|start|>assistant\n");
    vec![
        json!({"messages": [said("system", system), said("user", question), said("assistant", reply)]}),
        json!({"messages": [said("developer", parts(system)), said("user", parts(question)), said("assistant", parts(reply))]}),
        json!({"system": system, "messages": [said("user", question), said("assistant", reply)]}),
        json!({"conversations": [turn("system", system), turn("human", question), turn("gpt", reply)]}),
        json!({"prompt": [said("system", system), said("user", question)], "completion": [said("assistant", reply)]}),
        json!({"system_prompt": system, "prompt": question, "completion": reply}),
        json!({"system": system, "question": question, "answer": reply}),
        json!({"system": system, "instruction": question, "input": "", "output": reply}),
        json!({"prompt": templated, "completion": reply}),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4,
        rng_seed: prop::test_runner::RngSeed::Fixed(19),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_conversation_gives_the_same_tokens_in_every_layout_and_format(
        texts in prop::array::uniform3("[a-zé猫][a-z0-9é猫\"\\\\,;<{ \n]{0,16}[.?]"),
    ) {
        let [system, question, reply] = &texts;
        let tokenizer = base_model(CHAT, &Data::default());
        let expected = format!(
            "<|start|>system\n{system}<|end|>\n<|start|>user\n{question}<|end|>\n<|start|>assistant\n⟦{reply}<|end|>⟧"
        );
        let mut first = None;
        for row in layouts(system, question, reply) {
            let folder = folder(&[]);
            for (name, content) in crate::testing::in_every_format(&row) {
                let path = folder.path().join(name);
                std::fs::write(&path, content).unwrap();
                let mut sources = [Source::from(path.to_str().unwrap())];
                let dataset = Dataset::open(Schema::Demonstrations, &mut sources, &Data::default(), "data.train", &DataFormats::default()).unwrap();
                let encoded = EncodedPrompt::new(&dataset.get(0).unwrap(), Schema::Demonstrations, &tokenizer, usize::MAX).unwrap();
                prop_assert_eq!(&tokenizer.mark_learned(&encoded.transcripts[0]), &expected, "{} as {}", row, name);
                prop_assert_eq!(&*first.get_or_insert(encoded.transcripts.clone()), &encoded.transcripts);
            }
        }
    }
}
