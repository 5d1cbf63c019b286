//! Turns a file's bytes into text, as editors on any system save it.

use std::borrow::Cow;

use anyhow::Result;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use tidepool_config::input_error;

pub(crate) fn encoding_named(label: &str) -> Option<&'static Encoding> {
    [label.to_owned(), label.replace(['-', '_'], ""), label.replace("-sig", "")]
        .iter()
        .find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
}

/// The text, with every line ending in `\n`. A byte-order mark counts for more than the `stated` encoding.
pub(super) fn decode<'a>(name: &str, bytes: &'a [u8], stated: Option<&'static Encoding>) -> Result<Cow<'a, str>> {
    if bytes.starts_with(&[0xff, 0xfe, 0, 0]) || bytes.starts_with(&[0, 0, 0xfe, 0xff]) {
        return Err(input_error!("{name} is UTF-32 text; save it as UTF-8"));
    }
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or_else(|| match bytes {
        [1..=255, 0, ..] => (UTF_16LE, 0),
        [0, 1..=255, ..] => (UTF_16BE, 0),
        _ => (stated.unwrap_or(UTF_8), 0),
    });
    let (text, has_errors) = encoding.decode_without_bom_handling(&bytes[mark..]);
    if has_errors {
        let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().split('\n').count();
        return Err(input_error!(
            r#"{name}:{line}: the text is not {}; save the file as UTF-8, or name its encoding, as in `(path: "...", encoding: "windows-1252")`"#,
            encoding.name()
        ));
    }
    Ok(match (text.contains('\r'), text.contains('\n')) {
        (false, _) => text,
        (true, true) => text.replace("\r\n", "\n").into(),
        (true, false) => text.replace('\r', "\n").into(),
    })
}
