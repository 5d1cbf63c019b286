//! How much a job of generation may be asked for.

/// The most that a driver asks of its engine.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    /// All the tokens of all the sequences.
    pub tokens: usize,
    /// The tokens among them that are given, and not sampled.
    pub given_tokens: usize,
    /// The tokens of the longest sequence, which the cache has room for.
    pub longest: usize,
    /// The number of sequences.
    pub completions: usize,
}

impl Demand {
    /// That of `group_size` completions of each prompt.
    pub fn of_groups(prompt_lengths: &[usize], group_size: usize, max_new_tokens: usize) -> Self {
        let given_tokens = prompt_lengths.iter().sum();
        let completions = prompt_lengths.len() * group_size;
        let longest = prompt_lengths.iter().max().unwrap_or(&0) + max_new_tokens;
        Self {
            tokens: completions.saturating_mul(max_new_tokens).saturating_add(given_tokens),
            given_tokens,
            longest,
            completions,
        }
    }

    /// That of sequences which may each be the longest, may share nothing, and may be given up to their last token.
    pub fn of_sequences(completions: usize, longest: usize) -> Self {
        let tokens = longest.saturating_mul(completions);
        Self { tokens, given_tokens: tokens, longest, completions }
    }
}
