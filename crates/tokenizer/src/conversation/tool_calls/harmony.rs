//! Calls as gpt-oss writes them: a message whose header names a recipient, before or after the channel.

use super::json::leading_json;
use super::{Reading, ToolCall};
use crate::conversation::channels::{CALL, CHANNEL, MESSAGE, RECIPIENT, recipient};
use crate::conversation::reasoning;

/// The offset of the first call in `text`. A decoded reply has harmony's tags only where a call is meant.
pub(super) fn find_call(text: &str) -> Option<usize> {
    let is_tag = |&offset: &usize| [CHANNEL, MESSAGE, CALL].iter().any(|tag| text[offset..].starts_with(tag));
    let first_tag = text.match_indices("<|").map(|(offset, _)| offset).find(is_tag)?;
    let before_tag = text[..first_tag].trim_end();
    let is_last_word = |&offset: &usize| !before_tag[offset..].contains(char::is_whitespace);
    Some(before_tag.rfind(RECIPIENT).filter(is_last_word).unwrap_or(first_tag))
}

/// Reads the header at the start of `text`, the arguments, and the tag that ends the call.
pub(super) fn read_call(text: &str) -> Reading<'_> {
    read_well_formed_call(text).unwrap_or_else(|| Reading::malformed(text, CALL))
}

fn read_well_formed_call(text: &str) -> Option<Reading<'_>> {
    let (header, body) = text.split_once(MESSAGE)?;
    // A header that was left open has run on into the next one.
    if header.contains(CALL) || header.contains(reasoning::CLOSE) {
        return None;
    }
    let recipient = recipient(header)?;
    let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
    let (arguments, after_json) = leading_json(body);
    let arguments = arguments.filter(|arguments| arguments.is_object() && !name.is_empty())?;
    let rest = if after_json.is_empty() { "" } else { after_json.strip_prefix(CALL)? };
    Some(Reading::of_call(ToolCall::new(name, arguments), rest))
}
