//! Lets a run resume when a text file is the same, and its `encoding` has had to be stated anew.
//!
//! Runs of format 1 may have read UTF-16 with no byte-order mark and no `encoding`, or have named an encoding in
//! Python's spelling. The setting is part of the data's checksum, so the two checksums cannot be compared.

use tidepool_config::{Run, Source};
use tidepool_dataset::is_known_encoding;

use super::hub_inputs::sources_behind;

/// If the checksum of `input` may differ from the recorded one for that reason alone, what to tell the user.
pub fn restatement(input: &str, recorded: &Run, run: &Run) -> Option<String> {
    let before = sources_behind(input, recorded);
    let now = sources_behind(input, run);
    let is_same_or_restated = |(before, now): (&&Source, &&Source)| before == now || is_restated(before, now);
    let has_restatement =
        before != now && before.len() == now.len() && before.iter().zip(&now).all(is_same_or_restated);
    has_restatement.then(|| format!("`{input}` has its encoding stated anew, so its files cannot be compared"))
}

fn is_restated(before: &Source, now: &Source) -> bool {
    let had_to_change = match (&before.encoding, &now.encoding) {
        (Some(label), _) => !is_known_encoding(label),
        (None, Some(label)) => label.to_lowercase().starts_with("utf-16"),
        (None, None) => false,
    };
    let mut otherwise = now.clone();
    otherwise.encoding.clone_from(&before.encoding);
    had_to_change && otherwise == *before
}
