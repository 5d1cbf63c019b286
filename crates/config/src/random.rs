//! Random draws that depend on a key alone, so that batching, ranks and resuming cannot change them.

/// What a draw is for. Draws for different purposes are independent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// The order of prompts in an epoch.
    Shuffle = 1,
    /// The tokens of training rollouts.
    Rollout = 2,
    /// The tokens of held-out evaluation.
    Evaluation = 3,
    /// The first values of parameters that no file holds.
    Initialisation = 4,
    /// The choices that an advantage function makes.
    Advantage = 5,
    /// The split of a batch into updates.
    MiniBatches = 6,
    /// The training rows that are held out.
    HoldOut = 7,
    /// The seed that an environment is reset with.
    Environment = 8,
    /// The tokens of partial rollouts. A group may span steps, so its place in the data stands for step and prompt.
    PartialRollout = 9,
    /// The lengths of completions that a plan or a benchmark assumes.
    AssumedLengths = 10,
}

/// A path from the run's seed to one draw: seed, purpose, then counters such as step, prompt and position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RandomKey(u64);

impl RandomKey {
    /// The root of all draws for one purpose.
    pub fn new(seed: u64, purpose: Purpose) -> Self {
        Self(0).with(seed).with(purpose as u64)
    }

    /// The key one level down.
    #[must_use]
    pub fn with(self, counter: u64) -> Self {
        Self(splitmix(self.0 ^ splitmix(counter)))
    }

    /// This key's draw from `[0, 1)`.
    pub fn uniform(self) -> f32 {
        (self.0 >> 40) as f32 / (1 << 24) as f32
    }

    /// This key's draw from the standard normal distribution, by Box and Muller's method.
    pub fn normal(self) -> f64 {
        let [radius, turn] = [0, 1].map(|draw| f64::from(self.with(draw).uniform()));
        (-2.0 * (1.0 - radius).ln()).sqrt() * (std::f64::consts::TAU * turn).cos()
    }

    /// This key's order of `0..length`, by Fisher and Yates's method.
    pub fn permutation(self, length: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..length).collect();
        for last in (1..length).rev() {
            order.swap(last, self.with(last as u64).below(last + 1));
        }
        order
    }

    /// This key's draw from `0..bound`.
    pub fn below(self, bound: usize) -> usize {
        ((u128::from(self.0) * bound as u128) >> 64) as usize
    }
}

/// SplitMix64's output function. It is spelled out here because a seed must mean the same run in every release.
fn splitmix(state: u64) -> u64 {
    let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_published_splitmix_sequence() {
        assert_eq!(splitmix(0), 0xe220_a839_7b1d_cdaf);
    }

    #[test]
    fn counters_do_not_commute_and_draws_are_uniform() {
        let key = RandomKey::new(0, Purpose::Rollout);
        assert_ne!(key.with(1).with(2), key.with(2).with(1));
        let mut tenths = [0; 10];
        for position in 0..10_000 {
            tenths[(key.with(position).uniform() * 10.0) as usize] += 1;
        }
        assert!(tenths.iter().all(|count| (900..1100).contains(count)), "{tenths:?}");
    }
}
