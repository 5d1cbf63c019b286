//! Turns the bytes of a config, or of any other text file, into text.

use std::borrow::Cow;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::input_error;

/// Stops a weight or data file that was named by mistake from being read whole.
const MAX_BYTES: u64 = 1 << 20;

/// The text of the file called `name`, without any byte-order mark.
///
/// Its encoding is that of the mark, or else the `stated` one, or else UTF-8. Malformed text is an input error that
/// names the line.
pub fn decode_text<'a>(
    name: impl Display,
    bytes: &'a [u8],
    stated: Option<&'static Encoding>,
) -> anyhow::Result<Cow<'a, str>> {
    let (text, encoding, is_malformed) = stated.unwrap_or(UTF_8).decode(bytes);
    if is_malformed {
        // The first replacement character may be one that the file really holds, so it does not give the line.
        let mut well_formed = String::with_capacity(text.len() + char::MAX_LEN_UTF8);
        let _ = encoding.new_decoder().decode_to_string_without_replacement(bytes, &mut well_formed, true);
        let line = well_formed.replace("\r\n", "\n").split(['\n', '\r']).count();
        return Err(input_error!("{name}:{line}: the text is not {}; save the file as UTF-8", encoding.name()));
    }
    Ok(text)
}

/// The text of the config at `path`.
pub(crate) fn read(path: &Path) -> anyhow::Result<String> {
    let name = path.display();
    if path.is_dir() {
        return Err(input_error!(
            "{name} is a folder; name a config file, such as {}",
            path.join("config.ron").display()
        ));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| input_error!("cannot read the config {name}: {error}; check the path"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(input_error!("{name} is over 1 MiB, too large for a config; name a RON file"));
    }
    Ok(decode_text(name, &bytes, None)?.into_owned())
}
