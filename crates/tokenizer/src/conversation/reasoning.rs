//! An assistant's reasoning, which rows store in a field of its own or in `<think>` tags before the answer.

use super::{Message, Role};

pub(crate) const OPEN: &str = "<think>";
pub(crate) const CLOSE: &str = "</think>";

impl Message {
    /// The reasoning in the content, without its tags. The opening tag may be missing, as some prompts end with it.
    pub fn tagged_reasoning(&self) -> Option<&str> {
        let (reasoning, _) = self.split_content()?;
        Some(reasoning.trim_start().strip_prefix(OPEN).unwrap_or(reasoning))
    }

    /// The content that follows any reasoning.
    pub fn answer(&self) -> &str {
        self.split_content().map_or(&self.content, |(_, answer)| answer)
    }

    /// The reasoning, wherever it is stored.
    pub fn all_reasoning(&self) -> impl Iterator<Item = &str> {
        self.reasoning.as_deref().into_iter().chain(self.tagged_reasoning()).filter(|text| !text.trim().is_empty())
    }

    /// Writes the reasoning field into the content, spaced as Qwen3 and DeepSeek-R1 space it.
    pub fn move_reasoning_to_content(&mut self) {
        if let Some(reasoning) = self.reasoning.take() {
            let tagged = format!("{OPEN}\n{}\n{CLOSE}\n\n", reasoning.trim_matches('\n'));
            self.content = tagged + self.content.trim_start_matches('\n');
        }
    }

    /// Takes the reasoning out of the content, unless the field is in use.
    pub fn move_reasoning_to_field(&mut self) {
        if let (None, Some(reasoning)) = (&self.reasoning, self.tagged_reasoning()) {
            self.reasoning = Some(reasoning.trim_matches('\n').to_owned()).filter(|text| !text.is_empty());
            self.content = self.answer().trim_start_matches('\n').into();
        }
    }

    /// Makes the content the end of the reasoning field.
    pub(crate) fn make_content_reasoning(&mut self) {
        let content = std::mem::take(&mut self.content);
        let parts = Vec::from_iter(self.reasoning.take().into_iter().chain([content]).filter(|part| !part.is_empty()));
        self.reasoning = (!parts.is_empty()).then(|| parts.join("\n\n"));
    }

    /// Adds `word` to the end of the reasoning, wherever that is stored.
    pub fn extend_reasoning(&mut self, word: &str) {
        if let Some((reasoning, _)) = self.split_content() {
            self.content.insert_str(reasoning.len(), word);
        }
        if let Some(reasoning) = &mut self.reasoning {
            *reasoning += word;
        }
    }

    /// Whether the content closes reasoning that it does not open, as happens when the prompt ends with `<think>`.
    pub(crate) fn has_unopened_reasoning(&self) -> bool {
        self.split_content().is_some_and(|(reasoning, _)| !reasoning.contains(OPEN))
    }

    /// Whether the content opens or closes reasoning.
    pub fn has_reasoning_tag(&self) -> bool {
        self.content.trim_start().starts_with(OPEN) || self.split_content().is_some()
    }

    fn split_content(&self) -> Option<(&str, &str)> {
        self.content.rsplit_once(CLOSE).filter(|_| self.role == Role::Assistant)
    }
}
