//! Checks that a rendering holds all that its messages say.

use std::sync::Once;

use anyhow::Result;
use serde_json::Value;
use tidepool_config::input_error;
use tidepool_quote::quote;

use super::{ChatTemplate, Ending, marker};
use crate::conversation::tool_calls::function_of;
use crate::conversation::{IMAGE_MARK, Message};

impl ChatTemplate {
    /// Fails if `text`, the rendering of `messages`, lacks any of their answers, calls or tools.
    ///
    /// Reasoning is left to the caller, since templates rightly drop that of earlier turns.
    pub(super) fn verify(&self, messages: &[Message], ending: Ending, text: &str) -> Result<()> {
        for (index, message) in messages.iter().enumerate() {
            if let Some(lost) = self.required_texts(message).find_map(|required| find_words(text, required).err()) {
                return Err(self.loses(lost, messages, index));
            }
        }
        self.verify_every_place_is_written(messages, ending)?;
        if let Some(name) = self.first_unnamed_tool(text) {
            return Err(input_error!(
                "the chat template in {} leaves out the tool {}; write its schema as OpenAI does, or set data.chat_template",
                self.origin(),
                quote(name)
            ));
        }
        if messages.iter().flat_map(|message| &message.calls).any(|call| !call.arguments.is_empty())
            && !self.writes_arguments()
        {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!("the chat template in {} writes calls without their arguments", self.origin())
            });
        }
        Ok(())
    }

    /// The first of the tools whose name is not in `text`.
    pub fn first_unnamed_tool(&self, text: &str) -> Option<&str> {
        self.tools().iter().filter_map(|tool| function_of(tool)["name"].as_str()).find(|name| !text.contains(name))
    }

    /// The texts of `message` that every rendering must hold.
    pub(super) fn required_texts<'a>(&self, message: &'a Message) -> impl Iterator<Item = &'a str> {
        let writes_arguments = self.writes_arguments();
        let of_calls = message.calls.iter().flat_map(move |call| {
            let keys = call.arguments.iter().filter(move |(_, value)| writes_arguments && !value.is_null());
            [call.name.as_str()].into_iter().chain(keys.map(|(key, _)| key.as_str()))
        });
        message.answer().split(IMAGE_MARK).chain(of_calls)
    }

    /// The error for `lost` text of the message at `index`.
    pub(super) fn loses(&self, lost: &str, messages: &[Message], index: usize) -> anyhow::Error {
        input_error!(
            "the chat template in {} leaves out {}, from message {} (role {}); change the row, or set data.chat_template",
            self.origin(),
            quote(lost.trim()),
            index + 1,
            quote(messages[index].role.name())
        )
    }

    fn writes_arguments(&self) -> bool {
        let dialect = self.dialect();
        dialect.writes_arguments || (!dialect.describes_tools && !self.tools().is_empty())
    }

    /// A short text such as `7` may be in a rendering by chance. So the messages are also rendered with a marker in
    /// place of each text, which shows whether the template writes that place at all.
    fn verify_every_place_is_written(&self, messages: &[Message], ending: Ending) -> Result<()> {
        let mut skeleton = messages.to_vec();
        let mut places = Vec::new();
        for (index, (message, real)) in skeleton.iter_mut().zip(messages).enumerate() {
            let mut mark = |real_text| {
                places.push((index, real_text));
                marker("place", places.len() - 1)
            };
            if !real.answer().trim().is_empty() {
                message.content = mark(real.answer());
            }
            for (call, real_call) in message.calls.iter_mut().zip(&real.calls) {
                call.name = mark(&real_call.name);
            }
        }
        // A template that inspects what a message says may refuse the markers. The real text has been checked.
        let Ok(text) = self.render(&skeleton, ending) else { return Ok(()) };
        match places.iter().enumerate().find(|(place, _)| !text.contains(&marker("place", *place))) {
            Some((_, &(index, real_text))) => Err(self.loses(real_text, messages, index)),
            None => Ok(()),
        }
    }
}

/// Where `wanted` ends in `text`, or else the part of it from the first word that is missing.
///
/// A template may change the spacing, quote the text as JSON, or take out a switch such as `/no_think`.
pub(super) fn find_words<'a>(text: &str, wanted: &'a str) -> Result<usize, &'a str> {
    let wanted = wanted.trim();
    let end_of = |part: &str| text.find(part).map(|start| start + part.len());
    let as_json = || {
        let quoted = Value::from(wanted).to_string();
        end_of(&quoted[1..quoted.len() - 1])
    };
    if let Some(end) = end_of(wanted).or_else(as_json) {
        return Ok(end);
    }

    let mut end = 0;
    let mut rest = wanted;
    while let Some(word) = rest.split_whitespace().next() {
        if !["/think", "/no_think", "/nothink", "/system_override"].contains(&word) {
            end += text[end..].find(word).ok_or(rest)? + word.len();
        }
        rest = rest[word.len()..].trim_start();
    }
    Ok(end)
}
