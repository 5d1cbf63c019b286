//! Finds a final answer that is marked as in GSM8K: `#### 18`.

const MARKER: &str = "####";

/// All that follows the last marker, or the whole of `text` if it has none. This is how a row states its answer.
pub(crate) fn after_last_marker(text: &str) -> &str {
    text.rsplit_once(MARKER).map_or(text, |(_, answer)| answer)
}

/// Where a model may have put its answer, likeliest first, or `None` if `text` has no marker.
///
/// These are the parts after each marker on the last line that has one, from the right, and then each later line. A
/// model may write `#### 18 ####`, or put the answer on the next line, so the first parts may be empty.
pub(crate) fn marked_parts(text: &str) -> Option<impl Iterator<Item = &str>> {
    let line_start = text[..text.rfind(MARKER)?].rfind('\n').map_or(0, |index| index + 1);
    let mut lines = text[line_start..].lines();
    let (_, marked) = lines.next()?.split_once(MARKER)?;
    Some(marked.rsplit(MARKER).chain(lines))
}
