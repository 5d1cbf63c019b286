//! Opens one safetensors file, and checks that it is as long as its header says.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::Metadata;

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

/// The open file, its header, and the byte at which its data starts.
///
/// The error completes the sentence "the weight file ...".
pub(super) fn open_file(path: &Path) -> Result<(File, Metadata, u64), String> {
    let unreadable = |error| format!("cannot be read ({error})");
    let mut file = File::open(path).map_err(unreadable)?;
    let file_bytes = file.metadata().map_err(unreadable)?.len();
    let truncated = |needed: u64| format!("is truncated: it has {file_bytes} bytes and needs at least {needed}");
    let mut prefix = [0; 8];
    if file_bytes < 8 {
        return Err(truncated(8));
    }
    file.read_exact(&mut prefix).map_err(unreadable)?;
    let header_bytes = u64::from_le_bytes(prefix);
    if &prefix == b"version " {
        return Err("is a Git LFS pointer, not the weights (`git lfs pull` fetches them)".into());
    } else if header_bytes > MOST_HEADER_BYTES {
        return Err("is not in the safetensors format".into());
    }
    let data_start = 8 + header_bytes;
    if file_bytes < data_start {
        return Err(truncated(data_start));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header).map_err(unreadable)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| format!("has a damaged header ({})", error.to_string().escape_debug()))?;
    let expected_bytes = data_start.saturating_add(metadata.data_len() as u64);
    if file_bytes < expected_bytes {
        return Err(truncated(expected_bytes));
    } else if file_bytes > expected_bytes {
        return Err(format!("is damaged: it has {file_bytes} bytes where its header describes {expected_bytes}"));
    }
    Ok((file, metadata, data_start))
}
