//! Which of a round's episodes begin next.
//!
//! When an agent's process ends, all its open episodes are lost, and nothing says which one ended it. They are played
//! again with the same draws, in smaller and smaller sets. One that is lost while it plays alone is to blame.

use std::collections::VecDeque;

/// Into how many sets the lost episodes are split. Each time that the process ends again may cost a wait.
const SETS_PER_LOSS: usize = 8;

/// The episodes that have not begun, by their numbers.
pub(super) struct Lineup {
    most_at_once: usize,
    unplayed: VecDeque<usize>,
    /// Those that were lost, until no other is open.
    lost: Vec<usize>,
    /// The sets to play again, each with no other episode open.
    replays: Vec<Vec<usize>>,
    /// The size of the set that is being played again, if one is.
    replay_size: Option<usize>,
}

impl Lineup {
    pub fn new(numbers: impl Iterator<Item = usize>, most_at_once: usize) -> Self {
        Self { most_at_once, unplayed: numbers.collect(), lost: Vec::new(), replays: Vec::new(), replay_size: None }
    }

    pub fn is_empty(&self) -> bool {
        self.unplayed.is_empty() && self.lost.is_empty() && self.replays.is_empty()
    }

    /// The episodes to begin now, beside `num_open` others.
    pub fn take(&mut self, num_open: usize) -> Vec<usize> {
        if num_open == 0 {
            let set_size = self.lost.len().div_ceil(SETS_PER_LOSS).max(1);
            self.replays.extend(self.lost.chunks(set_size).map(Vec::from));
            self.lost.clear();
            let set = self.replays.pop();
            self.replay_size = set.as_ref().map(Vec::len);
            if let Some(set) = set {
                return set;
            }
        }
        if self.replay_size.is_some() || !self.lost.is_empty() {
            return Vec::new();
        }
        let count = self.unplayed.len().min(self.most_at_once - num_open);
        self.unplayed.drain(..count).collect()
    }

    /// Whether the open episode is being played again with no other beside it.
    pub fn is_replaying_one(&self) -> bool {
        self.replay_size == Some(1)
    }

    /// Has an episode that was lost be played again.
    pub fn replay(&mut self, number: usize) {
        self.lost.push(number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_episodes_that_end_the_process_are_found_and_all_others_are_played() {
        let culprits = [3, 250, 251];
        let mut lineup = Lineup::new(0..300, 200);
        let mut finished = Vec::new();
        let mut blamed = Vec::new();
        while !lineup.is_empty() {
            let open = lineup.take(0);
            assert!((1..=200).contains(&open.len()));
            if !open.iter().any(|number| culprits.contains(number)) {
                finished.extend(open);
            } else if lineup.is_replaying_one() {
                blamed.extend(open);
            } else {
                open.into_iter().for_each(|number| lineup.replay(number));
            }
        }
        finished.sort();
        blamed.sort();
        assert_eq!(blamed, culprits);
        assert_eq!(finished, Vec::from_iter((0..300).filter(|number| !culprits.contains(number))));
    }
}
