//! Finds the neighbouring rows that share a prefix, as the completions of a prompt do.

use std::ops::Range;

/// A shorter prefix does not repay packing the queries.
const FEWEST_SHARED_PAGES: usize = 16;
/// With fewer rows, most lanes of the prefix's products would be empty.
const FEWEST_ROWS: usize = 3;
/// One thread takes these rows, so more would leave other threads idle.
const MOST_ROWS: usize = 16;

/// Neighbouring rows whose contexts start alike. Each has at least one page after the shared ones.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Siblings {
    pub rows: Range<usize>,
    pub shared_pages: usize,
}

/// Cuts the rows into siblings, in order. A row that shares too little stands alone, with no shared pages.
pub(super) fn find_siblings(contexts: &[&[u32]]) -> Vec<Siblings> {
    let shared_with_next = Vec::from_iter(contexts.windows(2).map(|pair| common_prefix(pair[0], pair[1])));
    let mut all = Vec::new();
    let mut first = 0;
    while first < contexts.len() {
        let siblings = siblings_from(first, &shared_with_next);
        let is_worthwhile = siblings.rows.len() >= FEWEST_ROWS && siblings.shared_pages >= FEWEST_SHARED_PAGES;
        let siblings = if is_worthwhile { siblings } else { Siblings { rows: first..first + 1, shared_pages: 0 } };
        first = siblings.rows.end;
        all.push(siblings);
    }
    all
}

/// The row `first`, and each next row for as long as that saves more reads of pages.
fn siblings_from(first: usize, shared_with_next: &[usize]) -> Siblings {
    let mut num_rows = 1;
    let mut shared_pages = 0;
    for (offset, &with_previous) in shared_with_next[first..].iter().enumerate().take(MOST_ROWS - 1) {
        let narrowed = if num_rows == 1 { with_previous } else { with_previous.min(shared_pages) };
        let saves_more = num_rows * narrowed >= (num_rows - 1) * shared_pages;
        // The first of another group shares only a system prompt with this one, and far more with the row after it.
        let starts_other_group = shared_with_next.get(first + offset + 1).is_some_and(|&next| next > 2 * narrowed);
        if !saves_more || (starts_other_group && num_rows == 1) {
            break;
        }
        num_rows += 1;
        shared_pages = narrowed;
    }
    Siblings { rows: first..first + num_rows, shared_pages }
}

/// How many first pages two contexts have in common, leaving out the last of each.
fn common_prefix(one: &[u32], other: &[u32]) -> usize {
    let pairs = one[..one.len() - 1].iter().zip(&other[..other.len() - 1]);
    pairs.take_while(|(one, other)| one == other).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_shares_its_whole_prompt_and_not_just_the_system_prompt() {
        // A system prompt of 20 pages, a question of 50, and 5 pages of each completion's own.
        let context = |group: u32, member: u32| {
            let question = 1000 * group;
            let own = question + 100 + 10 * member;
            Vec::from_iter((0..20).chain(question..question + 50).chain(own..own + 5))
        };
        let group_sizes = [(1, 1), (2, 8), (3, 2), (4, 4)];
        let members = group_sizes.into_iter().flat_map(|(group, size)| (0..size).map(move |member| (group, member)));
        let contexts = Vec::from_iter(members.map(|(group, member)| context(group, member)));
        let found = find_siblings(&Vec::from_iter(contexts.iter().map(Vec::as_slice)));
        let expected = [(0..1, 0), (1..9, 70), (9..10, 0), (10..11, 0), (11..15, 70)];
        assert_eq!(found, expected.map(|(rows, shared_pages)| Siblings { rows, shared_pages }));
    }
}
