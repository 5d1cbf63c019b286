//! Moves as a person reads them.

use std::fmt;

use tidepool_config::ByteSize;

use crate::Move;

/// How far back a move looks for one that is like it. Evictions and loads interleave.
const MERGE_WINDOW: usize = 6;

/// Adds `new` to `moves`, as part of a recent one that differs only in which shards it took.
pub fn merge_moves(moves: &mut Vec<Move>, new: Move) {
    let is_alike = |old: &&mut Move| {
        (&old.kind, &old.model, old.device, old.from, old.to, &old.reason, old.step)
            == (&new.kind, &new.model, new.device, new.from, new.to, &new.reason, new.step)
            && !old.names.iter().any(|name| new.names.contains(name))
    };
    match moves.iter_mut().rev().take(MERGE_WINDOW).find(is_alike) {
        Some(old) => {
            old.names.extend(new.names);
            old.bytes += new.bytes;
            old.is_copied = old.is_copied || new.is_copied;
            old.wanted_bytes = old.wanted_bytes.max(new.wanted_bytes);
        }
        None => moves.push(new),
    }
}

/// Names in brief, with neighbouring layers as ranges: `embedding, layers 0-3, 7`.
pub(crate) fn list_names<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    const MOST_LISTED: usize = 3;
    let mut layers = Vec::new();
    let mut others = Vec::new();
    for name in names {
        match name.strip_prefix("layer ").and_then(|number| number.parse::<u64>().ok()) {
            Some(layer) => layers.push(layer),
            None => others.push(name.clone()),
        }
    }
    layers.sort_unstable();
    layers.dedup();
    others.sort_unstable();
    others.dedup();
    if others.len() > MOST_LISTED {
        let more = others.split_off(MOST_LISTED - 1).len();
        others.push(format!("{more} more"));
    }
    let ranges = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let word = if layers.len() == 1 { "layer" } else { "layers" };
    others.extend((!layers.is_empty()).then(|| format!("{word} {}", Vec::from_iter(ranges).join(", "))));
    others.join(", ")
}

/// As in `policy optimizer state, layers 12-19, to host: generate needs 410 MiB`.
impl fmt::Display for Move {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, to, reason, .. } = self;
        let model = self.model.as_ref().map(|model| format!("{model} ")).unwrap_or_default();
        let note = if self.is_copied { "" } else { " (a copy was there)" };
        write!(formatter, "{model}{}, {}, to {to}{note}: {reason}", kind.replace('_', " "), list_names(&self.names))?;
        self.wanted_bytes.map_or(Ok(()), |bytes| write!(formatter, " {}", ByteSize(bytes)))
    }
}
