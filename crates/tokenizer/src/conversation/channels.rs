//! Writes a reply in gpt-oss's harmony format as other models' replies read: `<think>`, reasoning, `</think>`, answer.
//!
//! Such a reply is a series of messages, each `<|start|>assistant<|channel|>NAME<|message|>TEXT<|end|>`. The prompt
//! holds the first one's `<|start|>assistant`, and the last ends with `<|return|>` or `<|call|>`.
//!
//! A stream is decoded a few tokens at a time. So more tokens only ever add to the text, and what a header adds to a
//! well-formed reply depends on nothing but the header and the token before it.

use super::reasoning;

const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
pub(crate) const CALL: &str = "<|call|>";
pub(crate) const RETURN: &str = "<|return|>";
pub(crate) const TAGS: [&str; 7] = [START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN];
/// What comes before the name of a message's recipient.
pub(crate) const RECIPIENT: &str = "to=";

/// What a message is for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// The channel `analysis`, or `commentary` with no recipient. The template has one place for both.
    Reasoning,
    Answer,
    Call,
    /// A message from someone else, as between the turns of an episode.
    Input,
}

/// The text of a reply, built from its tags and the text between them.
#[derive(Default)]
pub(crate) struct ReplyText {
    text: String,
    /// The header that is being read, with its tags. It adds nothing to the text until it is whole.
    header: Option<String>,
    /// The purpose of the latest message, if that is known.
    purpose: Option<Purpose>,
}

impl ReplyText {
    pub fn push_text(&mut self, text: &str) {
        self.header.as_mut().unwrap_or(&mut self.text).push_str(text);
    }

    /// Adds one of [`TAGS`].
    pub fn push_tag(&mut self, tag: &str) {
        match tag {
            START | CHANNEL | CONSTRAIN => self.header.get_or_insert_default().push_str(tag),
            MESSAGE => self.open_message(),
            _ => self.close_message(tag),
        }
    }

    pub fn finish(self) -> String {
        self.text
    }

    fn open_message(&mut self) {
        let header = self.header.take().unwrap_or_default();
        let purpose = self.purpose_of(&header);
        let separator = match (self.purpose, purpose) {
            (None, _) => "",
            (Some(Purpose::Reasoning), Purpose::Reasoning) => "\n\n",
            (Some(Purpose::Reasoning), _) => reasoning::CLOSE,
            (Some(_), _) => "\n\n",
        };
        self.text += separator;
        match purpose {
            Purpose::Reasoning if self.purpose != Some(Purpose::Reasoning) => self.text += reasoning::OPEN,
            Purpose::Reasoning | Purpose::Answer => {}
            // A call keeps its tags, as in every other format.
            Purpose::Call => self.text.extend([without_author(&header), MESSAGE]),
            Purpose::Input => self.text.extend([word_after(&header, START).unwrap_or_default(), ": "]),
        }
        self.purpose = Some(purpose);
    }

    fn close_message(&mut self, tag: &str) {
        // With no `<|message|>`, all that the model said is in the header.
        if let Some(header) = self.header.take() {
            let words = TAGS.iter().fold(without_author(&header).to_owned(), |words, tag| words.replace(tag, " "));
            self.text += words.trim();
        }
        if tag == CALL {
            self.text += CALL;
        }
        // An answer ends with `<|return|>`, so a message whose header is out of sight was reasoning.
        if tag == END {
            self.purpose.get_or_insert(Purpose::Reasoning);
        }
    }

    fn purpose_of(&self, header: &str) -> Purpose {
        let author = word_after(header, START);
        let channel = word_after(header, CHANNEL);
        // A first message may name its recipient before any tag. That is in the text then, or its last part is.
        let follows_text = author.is_none() && self.purpose.is_none() && !self.text.is_empty();
        let follows_recipient =
            follows_text && (channel == Some("commentary") || self.text.trim_start().starts_with(RECIPIENT));
        if author.is_some_and(|author| author != "assistant") {
            Purpose::Input
        } else if follows_recipient || recipient(header).is_some() {
            Purpose::Call
        } else if matches!(channel, Some("analysis" | "commentary")) {
            Purpose::Reasoning
        } else {
            Purpose::Answer
        }
    }
}

/// Whom `header` addresses, such as `functions.add`.
pub(crate) fn recipient(header: &str) -> Option<&str> {
    word_after(header, RECIPIENT)
}

/// What follows `prefix` in `header`, up to white space or a tag.
fn word_after<'a>(header: &'a str, prefix: &str) -> Option<&'a str> {
    let (_, rest) = header.split_once(prefix)?;
    rest.trim_start().split(|character: char| character.is_whitespace() || character == '<').next()
}

fn without_author(header: &str) -> &str {
    header.strip_prefix(START).map_or(header, |rest| rest.strip_prefix("assistant").unwrap_or(rest))
}
