//! Gives the readers of text formats one kind of line ending.

use std::borrow::Cow;

use anyhow::Result;
use encoding_rs::Encoding;
use tidepool_config::{decode_text, input_error};

/// Whether a source's `encoding` may be `label`.
pub fn is_known_encoding(label: &str) -> bool {
    encoding_named(label).is_some()
}

/// The encoding that has this label in the WHATWG Encoding Standard.
pub(crate) fn encoding_named(label: &str) -> Option<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes())
}

/// The text of a data file, with every line ending in `\n`.
pub(super) fn read<'a>(name: &str, bytes: &'a [u8], stated: Option<&'static Encoding>) -> Result<Cow<'a, str>> {
    let text = decode_text(name, bytes, stated).map_err(|error| {
        input_error!(r#"{error}, or name its encoding, as in `(path: "...", encoding: "windows-1252")`"#)
    })?;
    Ok(match (text.contains('\r'), text.contains('\n')) {
        (false, _) => text,
        (true, true) => text.replace("\r\n", "\n").into(),
        (true, false) => text.replace('\r', "\n").into(),
    })
}
