//! Paths to settings, such as `rewards[1].args.pattern`.

/// One step down: a key, or a position in a list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Segment(String);

impl Segment {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn index(&self) -> Option<usize> {
        self.0.parse().ok()
    }
}

/// The segments of `path`, in which `[1]` and `.1` mean the same. A malformed path has an empty one.
pub(crate) fn segments(path: &str) -> Vec<Segment> {
    path.split('.')
        .flat_map(|piece| {
            let mut parts = piece.split('[');
            let key = parts.next();
            key.into_iter().chain(parts.map(|index| index.strip_suffix(']').unwrap_or_default()))
        })
        .map(|segment| Segment(segment.into()))
        .collect()
}
