//! Reads a config file as editors on any system save it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::input_error;

/// Stops a weight or data file that was named by mistake from being read whole.
const MAX_BYTES: u64 = 1 << 20;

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
    // Windows PowerShell writes UTF-16 when output is redirected to a file.
    let from_bytes = match bytes.as_slice() {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes).map_err(|error| {
                let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                let line = valid.split(|&byte| byte == b'\n').count();
                input_error!("{name}:{line}: this is not UTF-8 text; save the config as UTF-8")
            });
        }
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(from_bytes).collect();
    String::from_utf16(&units).map_err(|_| input_error!("{name} is not valid text; save the config as UTF-8"))
}
