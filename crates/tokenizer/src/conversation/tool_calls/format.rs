//! The formats in which models write tool calls, and their tags.

use std::fmt;

use super::harmony;

pub(super) const OPEN: &str = "<tool_call>";
pub(super) const CLOSE: &str = "</tool_call>";
pub(super) const KEY_OPEN: &str = "<arg_key>";
pub(super) const KEY_CLOSE: &str = "</arg_key>";
pub(super) const VALUE_OPEN: &str = "<arg_value>";
pub(super) const VALUE_CLOSE: &str = "</arg_value>";
pub(crate) const GRANITE_OPEN: &str = "<|tool_call|>";
pub(super) const NEMOTRON_OPEN: &str = "<TOOLCALL>";
pub(super) const NEMOTRON_CLOSE: &str = "</TOOLCALL>";
pub(super) const DEEPSEEK_OPEN: &str = "<｜tool▁calls▁begin｜>";
pub(crate) const DEEPSEEK_CLOSE: &str = "<｜tool▁calls▁end｜>";
pub(super) const DEEPSEEK_CALL_OPEN: &str = "<｜tool▁call▁begin｜>";
pub(super) const DEEPSEEK_CALL_CLOSE: &str = "<｜tool▁call▁end｜>";
pub(super) const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";
/// The tags of every format but harmony. Some tokenizers count them as special tokens, which decoding would otherwise
/// drop.
pub(crate) const TAGS: [&str; 14] = [
    OPEN,
    CLOSE,
    KEY_OPEN,
    KEY_CLOSE,
    VALUE_OPEN,
    VALUE_CLOSE,
    GRANITE_OPEN,
    NEMOTRON_OPEN,
    NEMOTRON_CLOSE,
    DEEPSEEK_OPEN,
    DEEPSEEK_CLOSE,
    DEEPSEEK_CALL_OPEN,
    DEEPSEEK_CALL_CLOSE,
    DEEPSEEK_SEPARATOR,
];

/// How a model writes a tool call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolCallFormat {
    /// `<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>`, as Hermes and Qwen3 do.
    #[default]
    Hermes,
    /// `{"name": "add", "parameters": {"a": 2}}` as the whole reply, as Llama 3 does.
    BareJson,
    /// `<tool_call><function=add><parameter=a>2</parameter></function></tool_call>`, as Qwen3.5 does.
    FunctionXml,
    /// `<tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value></tool_call>`, as GLM does.
    KeyValueXml,
    /// `<|tool_call|>[{"name": "add", "arguments": {"a": 2}}]`, as Granite 3 does. The tag may also be `<tool_call>`.
    GraniteList,
    /// `<TOOLCALL>[{"name": "add", "arguments": {"a": 2}}]</TOOLCALL>`, as Nemotron Nano 2 does.
    NemotronList,
    /// `function<｜tool▁sep｜>add` and the arguments in a Markdown block of JSON, within DeepSeek's tags, as V3 does.
    DeepSeekFenced,
    /// `add<｜tool▁sep｜>{"a": 2}` within DeepSeek's tags, as V3.1 does.
    DeepSeekPlain,
    /// `<|channel|>commentary to=functions.add<|message|>{"a": 2}<|call|>`, as gpt-oss does. The recipient may also
    /// come before the channel.
    Harmony,
}

impl ToolCallFormat {
    pub(crate) const ALL: [Self; 9] = [
        Self::Hermes,
        Self::BareJson,
        Self::FunctionXml,
        Self::KeyValueXml,
        Self::GraniteList,
        Self::NemotronList,
        Self::DeepSeekFenced,
        Self::DeepSeekPlain,
        Self::Harmony,
    ];

    /// The offset and the text of the first tag in `text` that opens a call.
    ///
    /// Harmony has no such tag, so the text is empty where one of its calls begins.
    pub(super) fn find_opening_tag(self, text: &str) -> Option<(usize, &'static str)> {
        let tags: &[&str] = match self {
            Self::GraniteList => &[OPEN, GRANITE_OPEN],
            Self::NemotronList => &[OPEN, NEMOTRON_OPEN],
            Self::DeepSeekFenced | Self::DeepSeekPlain => &[OPEN, DEEPSEEK_OPEN],
            Self::Hermes | Self::BareJson | Self::FunctionXml | Self::KeyValueXml | Self::Harmony => &[OPEN],
        };
        let untagged = if self == Self::Harmony { harmony::find_call(text).map(|offset| (offset, "")) } else { None };
        tags.iter().filter_map(|&tag| Some((text.find(tag)?, tag))).chain(untagged).min()
    }

    /// How a call begins: up to the arguments of the tool `name`, or else up to where a name comes.
    pub(crate) fn call_opening(self, name: Option<&str>) -> String {
        const ARGUMENTS_KEY: &str = r#"", "arguments":"#;
        let (before_name, after_name) = match self {
            Self::Hermes => ("<tool_call>\n{\"name\": \"", ARGUMENTS_KEY),
            Self::BareJson => (r#"{"name": ""#, r#"", "parameters":"#),
            Self::FunctionXml => ("<tool_call>\n<function=", ">\n"),
            Self::KeyValueXml => (OPEN, ""),
            Self::GraniteList => (r#"<|tool_call|>[{"name": ""#, ARGUMENTS_KEY),
            Self::NemotronList => (r#"<TOOLCALL>[{"name": ""#, ARGUMENTS_KEY),
            Self::DeepSeekFenced => {
                ("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n")
            }
            Self::DeepSeekPlain => ("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", DEEPSEEK_SEPARATOR),
            Self::Harmony => ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
        };
        name.map_or_else(|| before_name.into(), |name| [before_name, name, after_name].concat())
    }

    /// How to write a call, as the rest of a sentence that begins "a call must be".
    pub(crate) fn usage(self) -> &'static str {
        match self {
            Self::Hermes => r#"JSON, as {"name": ..., "arguments": {...}}"#,
            Self::BareJson => r#"JSON, as {"name": ..., "parameters": {...}}"#,
            Self::FunctionXml => "written as <function=NAME><parameter=KEY>VALUE</parameter></function>",
            Self::KeyValueXml => "written as NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
            Self::GraniteList | Self::NemotronList => r#"in a JSON list, as [{"name": ..., "arguments": {...}}]"#,
            Self::DeepSeekFenced => {
                "written as <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n\
                 ```json\n{...}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            }
            Self::DeepSeekPlain => {
                "written as <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}\
                 <｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            }
            // Harmony's tags would end or split the message that holds this text.
            Self::Harmony => "a JSON object of arguments, sent on the commentary channel with to=functions.NAME",
        }
    }
}

impl fmt::Display for ToolCallFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Hermes => "Hermes",
            Self::BareJson => "bare JSON",
            Self::FunctionXml => "XML with <function=...>",
            Self::KeyValueXml => "XML with <arg_key>",
            Self::GraniteList => "JSON list after <|tool_call|>",
            Self::NemotronList => "JSON list in <TOOLCALL>",
            Self::DeepSeekFenced => "DeepSeek-V3",
            Self::DeepSeekPlain => "DeepSeek-V3.1",
            Self::Harmony => "harmony",
        })
    }
}
