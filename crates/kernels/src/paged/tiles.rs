//! Cuts the attention of a pass into tiles: some neighbouring rows, and a run of keys that they all have.
//!
//! Decoding sequences that share a prefix, as a group's completions share their prompt, get tiles in common for it, so
//! it is read once. Long runs of keys are cut up, so that a few long sequences still occupy the whole card.

use std::ops::Range;

use tch::Tensor;

/// A pass is cut into about this many parts, which is a few for each block that a large card runs at once.
const WANTED_PARTS: usize = 1024;
/// A shorter run of keys would spend more on its queries and results than on its keys.
const FEWEST_TILE_KEYS: usize = 128;
/// A shorter common prefix is not worth a part of its own.
const FEWEST_SHARED_KEYS: usize = 16;
/// The numbers that describe a tile to the kernel.
const TILE_WORDS: usize = 6;

/// One sequence of a pass. Its rows are its last tokens.
#[derive(Debug, Clone, Copy)]
pub struct PagedSequence<'a> {
    /// Its slot in the [page table](crate::DevicePageTable).
    pub slot: usize,
    /// A number for each of its tokens, which tells only what sequences share. Two that have a number in common also
    /// have all the earlier ones in common, and read those tokens from the same pages.
    pub pages: &'a [u32],
    /// How many rows it has.
    pub new_tokens: usize,
}

/// The first key that the token at `position` sees.
pub fn first_visible(position: usize, window: Option<usize>) -> usize {
    window.map_or(0, |window| (position + 1).saturating_sub(window))
}

/// The sizes of the tensors of a pass. They are fixed ahead, so that one CUDA graph serves many passes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TileCapacity {
    pub(super) rows: usize,
    /// A part is one row's share of one tile, so this bounds the tiles too.
    pub(super) parts: usize,
}

impl TileCapacity {
    /// Enough for up to `rows` of sequences with at most `longest` tokens.
    pub fn new(rows: usize, longest: usize) -> Self {
        // A row has at most two runs of keys, the shared and its own, and each may end in a short tile.
        let full_tiles = WANTED_PARTS.min(rows * (longest / FEWEST_TILE_KEYS));
        Self { rows, parts: full_tiles + 2 * rows }
    }

    /// How many numbers [`TilePlan::write`] gives.
    pub fn words(&self) -> usize {
        self.parts * TILE_WORDS + 2 * self.rows + 1
    }

    /// The tiles, each row's length, and where each row's parts start.
    pub(super) fn split(&self, words: &Tensor) -> [Tensor; 3] {
        assert_eq!(words.size(), [self.words() as i64]);
        let tile_words = (self.parts * TILE_WORDS) as i64;
        let rows = self.rows as i64;
        [
            words.narrow(0, 0, tile_words).view([-1, TILE_WORDS as i64]),
            words.narrow(0, tile_words, rows),
            words.narrow(0, tile_words + rows, rows + 1),
        ]
    }
}

/// The tiles of one pass.
#[derive(Debug)]
pub struct TilePlan {
    /// Each is a span, and which of its rows' parts it is.
    tiles: Vec<(Span, usize)>,
    /// How many keys each row has, whether or not a window hides the first of them.
    lengths: Vec<usize>,
    /// How many parts each row has.
    part_counts: Vec<usize>,
}

#[derive(Debug, Clone)]
struct Span {
    rows: Range<usize>,
    slot: usize,
    keys: Range<usize>,
}

impl TilePlan {
    /// Plans the rows of `sequences`, in order, with at most `most_rows` in a tile.
    ///
    /// With a sliding `window`, no tile reads an entry of the page table that is before its sequence's window.
    pub fn new(sequences: &[PagedSequence<'_>], most_rows: usize, window: Option<usize>) -> Self {
        let lengths = sequences.iter().flat_map(|one| one.pages.len() + 1 - one.new_tokens..=one.pages.len());
        let lengths = Vec::from_iter(lengths);
        let spans = spans(sequences, most_rows, window);
        let pairs: usize = match window {
            None => lengths.iter().sum(),
            Some(_) => spans.iter().map(|span| span.rows.len() * span.keys.len()).sum(),
        };
        let tile_keys = pairs.div_ceil(WANTED_PARTS).max(FEWEST_TILE_KEYS);

        let mut tiles = Vec::new();
        let mut part_counts = vec![0; lengths.len()];
        for Span { rows, slot, keys } in spans {
            // Rounding the count down keeps the tiles at least `tile_keys` long, which is what bounds their number.
            let count = (keys.len() / tile_keys).max(1);
            let edge = |index: usize| keys.start + keys.len() * index / count;
            for index in 0..count {
                let span = Span { rows: rows.clone(), slot, keys: edge(index)..edge(index + 1) };
                tiles.push((span, part_counts[rows.start] + index));
            }
            part_counts[rows].iter_mut().for_each(|parts| *parts += count);
        }
        // Blocks start in order, so the card ends on light ones.
        tiles.sort_by_key(|(span, _)| std::cmp::Reverse(span.rows.len() * span.keys.len()));
        Self { tiles, lengths, part_counts }
    }

    /// How many tokens' keys the tiles read in all.
    pub fn keys_read(&self) -> usize {
        self.tiles.iter().map(|(span, _)| span.keys.len()).sum()
    }

    /// Appends the plan to `words`, padded to `capacity` with tiles and rows that do nothing.
    pub fn write(&self, capacity: TileCapacity, words: &mut Vec<i64>) {
        let num_parts: usize = self.part_counts.iter().sum();
        assert!(self.lengths.len() <= capacity.rows && num_parts <= capacity.parts);
        let mut append = |values: &mut dyn Iterator<Item = usize>, count: usize, filler: usize| {
            words.extend(values.chain(std::iter::repeat(filler)).take(count).map(|value| value as i64));
        };

        let describe = |(span, part): &(Span, usize)| {
            [span.rows.start, span.rows.len(), span.slot, span.keys.start, span.keys.end, *part]
        };
        append(&mut self.tiles.iter().flat_map(describe), capacity.parts * TILE_WORDS, 0);
        append(&mut self.lengths.iter().copied(), capacity.rows, 0);
        let mut part_starts =
            self.part_counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count)));
        append(&mut part_starts, capacity.rows + 1, num_parts);
    }
}

/// Runs of keys that together show each row all that it sees, and no key twice.
/// A shared run comes before its rows' own.
fn spans(sequences: &[PagedSequence<'_>], most_rows: usize, window: Option<usize>) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut row = 0;
    let mut rest = sequences;
    while !rest.is_empty() {
        let (count, shared) = leading_group(rest, most_rows);
        // The shortest sequence's window reaches back furthest, so its slot lists all the shared keys that any row
        // sees.
        let shortest = rest[..count].iter().min_by_key(|sequence| sequence.pages.len()).expect("a group has a row");
        let first_shared = first_visible(shortest.pages.len() - 1, window);
        if first_shared < shared {
            spans.push(Span { rows: row..row + count, slot: shortest.slot, keys: first_shared..shared });
        }
        for sequence in &rest[..count] {
            let known_tokens = sequence.pages.len() - sequence.new_tokens;
            for first in (0..sequence.new_tokens).step_by(most_rows) {
                let end = (first + most_rows).min(sequence.new_tokens);
                spans.push(Span {
                    rows: row + first..row + end,
                    slot: sequence.slot,
                    keys: shared.max(first_visible(known_tokens + first, window))..known_tokens + end,
                });
            }
            row += sequence.new_tokens;
        }
        rest = &rest[count..];
    }
    spans
}

/// How many of the first `sequences` read a prefix together, and its length. Only sequences of one row do so.
fn leading_group(sequences: &[PagedSequence<'_>], most_rows: usize) -> (usize, usize) {
    let shared_with_previous = |index: usize| match sequences.get(index - 1..=index) {
        Some([previous, own]) if previous.new_tokens == 1 && own.new_tokens == 1 => common_prefix(previous, own),
        _ => 0,
    };
    let mut count = 1;
    let mut shared = 0;
    while count < most_rows {
        let offered = shared_with_previous(count);
        // Groups may all share a short system prompt. That must not cost a group its own, longer prompt.
        let at_stake = shared.max(shared_with_previous(count + 1));
        if offered < FEWEST_SHARED_KEYS || 2 * offered < at_stake {
            break;
        }
        shared = if count == 1 { offered } else { shared.min(offered) };
        count += 1;
    }
    (count, shared)
}

/// How many pages both start with, leaving each its last. Pages never agree again once they differ.
fn common_prefix(first: &PagedSequence<'_>, second: &PagedSequence<'_>) -> usize {
    let mut agreed = 0;
    let mut limit = first.pages.len().min(second.pages.len()) - 1;
    while agreed < limit {
        let middle = (agreed + limit) / 2;
        if first.pages[middle] == second.pages[middle] {
            agreed = middle + 1;
        } else {
            limit = middle;
        }
    }
    agreed
}
