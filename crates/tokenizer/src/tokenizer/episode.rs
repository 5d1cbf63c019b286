//! The tokens around the turns of an episode. What the policy sampled is never tokenised again.

use anyhow::Result;
use serde_json::Value;
use tidepool_config::input_error;

use super::Tokenizer;
use super::prompt::PromptForm;
use crate::conversation::{Message, Role, channels};
use crate::{Action, Prompt, ToolCallFormat};

impl Tokenizer {
    /// How the model writes tool calls. It is an error if its template has tools that cannot be read back.
    pub fn tool_call_format(&self) -> Result<ToolCallFormat> {
        let Some(template) = self.template.as_ref().filter(|template| !template.tools().is_empty()) else {
            return Ok(ToolCallFormat::default());
        };
        template.dialect().tool_call_format.clone().map_err(|cause| {
            input_error!(
                "tools cannot be used with the chat template in {}: {cause}; set data.chat_template to one that can call them",
                template.origin()
            )
        })
    }

    /// Finds the tool calls in `text`, which the model wrote.
    pub fn read_action(&self, text: String) -> Action {
        let tools = self.template.as_ref().map_or(&[][..], |template| template.tools());
        Action::parse(text, self.tool_call_format().unwrap_or_default(), tools)
    }

    /// The ids of `prompt`, with `opening` added to the user's last message.
    pub fn encode_opened(&self, prompt: &Prompt, opening: &str) -> Result<Vec<u32>> {
        let joined = |text: &str| if text.is_empty() { opening.into() } else { format!("{text}\n\n{opening}") };
        match self.form_of(prompt)? {
            PromptForm::Plain(text) => self.encode_plain(&joined(&text)),
            PromptForm::Templated(_) => Err(input_error!(
                "the prompt is templated already, so what `reset` returned cannot be added to it; write it as messages"
            )),
            PromptForm::Chat(template, mut messages) => {
                let last = messages.iter().rposition(|message| message.role != Role::Assistant).unwrap_or(0);
                messages[last].content = joined(&messages[last].content);
                self.encode_rendered(&template.render_prompt(messages)?)
            }
        }
    }

    /// The ids that close the policy's turn, give `messages`, and open the next turn.
    ///
    /// `stopped_at` is the token with which the policy ended its turn, unless that was cut off.
    pub fn encode_between_turns(
        &self,
        prompt: &Prompt,
        stopped_at: Option<u32>,
        messages: &[Value],
    ) -> Result<Vec<u32>> {
        let messages = Message::read_all(messages)?;
        let text = match self.form_of(prompt)? {
            PromptForm::Plain(_) => {
                let contents = messages.iter().map(|message| message.content.as_str());
                return self.encode_rendered(&String::from_iter(contents));
            }
            PromptForm::Templated(_) => self.require_template()?.render_after_reply(Vec::new(), messages)?,
            PromptForm::Chat(template, prompt) => template.render_after_reply(prompt, messages)?,
        };
        self.encode_after_turn(&text, stopped_at)
    }

    /// The ids of `text`, which the template writes after a turn that the policy has ended with `stopped_at`.
    pub(super) fn encode_after_turn(&self, text: &str, stopped_at: Option<u32>) -> Result<Vec<u32>> {
        let mut ids = self.encode_rendered(text)?;
        // The policy has closed its turn itself. A template may put a space before that token.
        let closing = ids.iter().take(2).position(|&id| stopped_at.is_some_and(|stop| self.closes_as(stop, id)));
        if let Some(at) = closing.filter(|&at| self.spell(&ids[..at]).trim().is_empty()) {
            ids.drain(..=at);
        }
        Ok(ids)
    }

    /// Whether the token `sampled` does the work of the template's token `written`.
    fn closes_as(&self, sampled: u32, written: u32) -> bool {
        // A harmony message has one closing tag, and the template writes `<|end|>` where the model wrote `<|return|>`.
        let closing_tags = [channels::END, channels::CALL, channels::RETURN];
        let closes_message = |id| closing_tags.iter().any(|tag| self.backend.token_to_id(tag) == Some(id));
        sampled == written || (self.writes_channels() && closes_message(sampled) && closes_message(written))
    }
}
