//! Learns a template's [`Dialect`] by rendering small conversations with it.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use tidepool_quote::{quote, shorten_message};

use super::dialect::{Dialect, PROBE_ANSWER, PROBE_QUESTION, PROBE_REASONING};
use super::turns::shared_length;
use super::{ChatTemplate, Ending};
use crate::conversation::channels::{CHANNEL, MESSAGE};
use crate::conversation::tool_calls::{Action, DEEPSEEK_CLOSE, GRANITE_OPEN, ToolCall, ToolCallFormat};
use crate::conversation::{Call, Message, Role, reasoning};

const PROBE_TOOL: &str = "find_tapir";
const PROBE_ARGUMENT: &str = "Upper Orinoco";
const PROBE_RESULT: &str = "Gaur";
/// Mistral's templates insist on nine letters or digits.
const PROBE_CALL_ID: &str = "call00001";

/// The dialect of `template`. Each step renders with what the steps before it have learned.
pub(super) fn learn_dialect(template: ChatTemplate) -> Dialect {
    let mut probe = DialectProbe(template);
    probe.learn_content_form();
    probe.learn_channels();
    probe.learn_reasoning();
    probe.learn_opening_tag();
    probe.learn_whether_tools_are_described();
    probe.learn_form_of_calls();
    probe.learn_own_call_format();
    probe.offer_tool(true);
    probe.learn_whether_calls_go_in_content();
    probe.dialect().tool_call_format = probe.find_tool_call_format();
    probe.0.dialect().clone()
}

/// A template whose dialect is being filled in.
struct DialectProbe(ChatTemplate);

impl DialectProbe {
    fn dialect(&mut self) -> &mut Dialect {
        Arc::make_mut(&mut self.0.source.dialect)
    }

    fn offer_tool(&mut self, is_offered: bool) {
        self.0.variables.insert("tools".into(), json!(is_offered.then(|| [tool()])));
    }

    /// The rendering of a question and what `follows` it. It is empty if the template fails.
    fn render(&self, follows: &[Message]) -> String {
        let messages = [&[question()], follows].concat();
        self.0.render(&messages, Ending::Closed).unwrap_or_default()
    }

    fn learn_content_form(&mut self) {
        if !self.render(&[]).contains(PROBE_QUESTION) {
            self.dialect().needs_content_parts = true;
            self.dialect().needs_content_parts = self.render(&[]).contains(PROBE_QUESTION);
        }
    }

    fn learn_channels(&mut self) {
        let text = self.render(&[Message::new(Role::Assistant, PROBE_ANSWER)]);
        self.dialect().writes_channels = text.contains(&format!("{CHANNEL}final{MESSAGE}{PROBE_ANSWER}"));
    }

    fn learn_reasoning(&mut self) {
        let in_field =
            Message { reasoning: Some(PROBE_REASONING.into()), ..Message::new(Role::Assistant, PROBE_ANSWER) };
        let mut in_tags = in_field.clone();
        in_tags.move_reasoning_to_content();

        let from_field = self.render(std::slice::from_ref(&in_field));
        let from_tags = self.render(std::slice::from_ref(&in_tags));
        let count_tags = |text: &str| text.matches(reasoning::CLOSE).count();
        let writes_field = from_field.contains(PROBE_REASONING);
        let before_call = self.render(&[Message { reasoning: in_field.reasoning.clone(), ..calling_turn() }]);
        self.dialect().writes_reasoning_field = writes_field || before_call.contains(PROBE_REASONING);
        self.dialect().needs_reasoning_field = writes_field && count_tags(&from_tags) > count_tags(&from_field);

        let earlier = if writes_field { in_field } else { in_tags };
        self.dialect().keeps_earlier_reasoning = self.render(&[earlier, question()]).contains(PROBE_REASONING);
    }

    /// Learns what the template does about the `<think>` tag of a last turn.
    fn learn_opening_tag(&mut self) {
        // This is `None` if the template drops the reasoning.
        let count_opening_tags = |content: String| {
            let text = self.render(&[Message::new(Role::Assistant, content)]);
            let (_, turn) = text.split_once(PROBE_QUESTION)?;
            let (before_reasoning, _) = turn.split_once(PROBE_REASONING)?;
            Some(before_reasoning.matches(reasoning::OPEN).count())
        };
        let unopened = format!("{PROBE_REASONING}{}{PROBE_ANSWER}", reasoning::CLOSE);
        let count_if_opened = count_opening_tags(format!("{}{unopened}", reasoning::OPEN));
        let count_if_unopened = count_opening_tags(unopened);
        self.dialect().needs_opening_tag = count_if_unopened == Some(0) && count_if_opened == Some(1);
        // A template that needs the reasoning field is never given the tags.
        let is_given_tags = !self.dialect().needs_reasoning_field;
        self.dialect().doubles_opening_tag = is_given_tags && count_if_opened == Some(2);
    }

    fn learn_whether_tools_are_described(&mut self) {
        self.offer_tool(false);
        let without_tools = self.render(&[]);
        // Some templates read a schema as OpenAI nests it, and others without that level.
        let changes_the_text = [tool(), tool()["function"].clone()].into_iter().any(|schema| {
            self.0.variables.insert("tools".into(), json!([schema]));
            self.render(&[]) != without_tools
        });
        self.dialect().describes_tools &= changes_the_text;
    }

    fn learn_form_of_calls(&mut self) {
        // A row may have calls and no tools. The template then writes the calls itself, even if it describes no tools.
        self.offer_tool(self.0.dialect().describes_tools);
        // The usual form comes first, and stays if no other makes the template write the arguments.
        for (as_text, with_null) in [(false, false), (true, false), (false, true), (true, true), (false, false)] {
            self.dialect().needs_arguments_as_text = as_text;
            self.dialect().needs_null_beside_calls = with_null;
            self.dialect().writes_arguments = self.render(&[calling_turn()]).contains(PROBE_ARGUMENT);
            if self.dialect().writes_arguments {
                break;
            }
        }
        let quoted_result = format!("\"{PROBE_RESULT}\"");
        self.dialect().encodes_results = self.render(&[calling_turn(), result_turn()]).contains(&quoted_result);
    }

    /// Learns whether a template that describes no tools can be left to write DeepSeek's calls.
    ///
    /// The earliest ones cannot: they drop a call that has words beside it, or do not open a second turn of calls.
    fn learn_own_call_format(&mut self) {
        if self.0.dialect().describes_tools {
            return;
        }
        let turn = Message { content: PROBE_ANSWER.into(), ..calling_turn() };
        let text = self.render(&[turn.clone(), result_turn(), turn, result_turn()]);
        let has_both_rounds =
            [PROBE_ANSWER, DEEPSEEK_CLOSE, PROBE_RESULT].iter().all(|part| text.matches(part).count() == 2);
        let reads_back = |format: &ToolCallFormat| {
            let calls = Action::parse(text.clone(), *format, &[]).calls;
            has_both_rounds && calls.len() == 2 && calls.iter().all(is_probe_call)
        };
        self.dialect().own_call_format =
            [ToolCallFormat::DeepSeekFenced, ToolCallFormat::DeepSeekPlain].into_iter().find(reads_back);
    }

    fn learn_whether_calls_go_in_content(&mut self) {
        let asks_for_granite_list = self.render(&[]).contains(GRANITE_OPEN);
        if asks_for_granite_list && !self.dialect().writes_arguments {
            self.dialect().needs_calls_in_content = true;
            self.dialect().writes_arguments = true;
        }
    }

    fn find_tool_call_format(&self) -> Result<ToolCallFormat, String> {
        let failure = |error: anyhow::Error| format!("it cannot write a tool's call and result ({error})");
        let answered = [question(), calling_turn(), result_turn()];
        if !self.0.render(&answered, Ending::GenerationPrompt).map_err(failure)?.contains(PROBE_RESULT) {
            return Err("it leaves out the results of tools".into());
        }

        let prompt = self.0.render(&answered[..1], Ending::GenerationPrompt).map_err(failure)?;
        let called = self.0.render(&answered[..2], Ending::Closed).map_err(failure)?;
        let reply = &called[shared_length(&called, &prompt)..];
        let reads_back = |format: &ToolCallFormat| match &Action::parse(reply.into(), *format, &[tool()]).calls[..] {
            [call] => is_probe_call(call),
            _ => false,
        };
        // Decoding keeps harmony's tags only if the template writes channels.
        let is_decoded =
            |format: &ToolCallFormat| *format != ToolCallFormat::Harmony || self.0.dialect().writes_channels;
        match ToolCallFormat::ALL.into_iter().filter(is_decoded).find(reads_back) {
            Some(format) => Ok(format),
            None if reply.contains(PROBE_TOOL) => Err(format!(
                "it writes a call as `{}`, and Tidepool reads Hermes, bare JSON, JSON lists and XML calls, \
                 and those of DeepSeek-V3 and gpt-oss",
                shorten_message(reply.trim())
            )),
            // SmolLM3's tells the model how to call a tool, but expects the call as part of the content.
            None if prompt.contains("<tool_call>") => Ok(ToolCallFormat::Hermes),
            None => Err(format!("it leaves tool calls out of a turn, and writes {}", quote(reply))),
        }
    }
}

fn question() -> Message {
    Message::new(Role::User, PROBE_QUESTION)
}

fn tool() -> Value {
    let properties = json!({
        "place": {"type": "string", "description": "Where."},
        "count": {"type": "integer", "description": "How many."},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["place"]});
    json!({"type": "function", "function": {"name": PROBE_TOOL, "description": "Finds.", "parameters": parameters}})
}

fn arguments() -> Map<String, Value> {
    Map::from_iter([("place".into(), PROBE_ARGUMENT.into()), ("count".into(), 3.into())])
}

fn is_probe_call(call: &ToolCall) -> bool {
    call.name == PROBE_TOOL && call.arguments == Value::from(arguments())
}

fn calling_turn() -> Message {
    let other_fields = Map::from_iter([("id".into(), PROBE_CALL_ID.into())]);
    let call = Call { name: PROBE_TOOL.into(), arguments: arguments(), other_fields };
    Message { calls: vec![call], ..Message::new(Role::Assistant, "") }
}

fn result_turn() -> Message {
    let other_fields =
        Map::from_iter([("name".into(), PROBE_TOOL.into()), ("tool_call_id".into(), PROBE_CALL_ID.into())]);
    Message { other_fields, ..Message::new(Role::Tool, PROBE_RESULT) }
}
