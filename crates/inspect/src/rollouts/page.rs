//! Searches and sorts many completions, and gives a page of them.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Completion;

const PAGE_SIZE: usize = 64;

/// Which completions come first.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Order {
    /// Each group in turn, with its best completion first.
    #[default]
    Group,
    Best,
    Worst,
    Longest,
    Shortest,
}

#[derive(Serialize)]
pub(crate) struct Page<'a> {
    /// How many completions there are.
    pub logged: usize,
    /// How many of them the search has found.
    pub found: usize,
    /// The page's number, from 1.
    pub number: usize,
    pub pages: usize,
    pub entries: Vec<Entry<'a>>,
    /// Each step, with the mean reward of all its completions.
    pub step_rewards: Vec<(u64, f64)>,
}

#[derive(Serialize)]
pub(crate) struct Entry<'a> {
    #[serde(flatten)]
    pub completion: &'a Completion,
    /// The mean of its whole group, whatever the search has found.
    pub group_reward: Option<f64>,
}

impl<'a> Page<'a> {
    /// The page `number` of the completions that mention `search`, or the nearest page that there is.
    pub fn of(completions: &'a [Completion], search: &str, order: Order, number: usize) -> Self {
        let search = search.to_lowercase();
        let mut found = Vec::from_iter(completions.iter().filter(|one| search.is_empty() || one.mentions(&search)));
        found.sort_by(|first, second| order.compare(first, second));

        let pages = found.len().div_ceil(PAGE_SIZE).max(1);
        let number = number.clamp(1, pages);
        let group_rewards = mean_rewards(completions, |one| (one.step, one.group));
        let entry = |&completion: &&'a Completion| Entry {
            completion,
            group_reward: group_rewards.get(&(completion.step, completion.group)).copied(),
        };
        Self {
            logged: completions.len(),
            found: found.len(),
            number,
            pages,
            entries: found.iter().skip((number - 1) * PAGE_SIZE).take(PAGE_SIZE).map(entry).collect(),
            step_rewards: mean_rewards(completions, |one| one.step).into_iter().collect(),
        }
    }
}

impl Order {
    fn compare(self, first: &Completion, second: &Completion) -> Ordering {
        // A completion with no score comes last, whichever way the others are sorted.
        let highest_first = |sign: f64| {
            let score = |one: &Completion| one.reward.map_or(f64::NEG_INFINITY, |reward| sign * reward);
            score(second).total_cmp(&score(first))
        };
        match self {
            Self::Group => (first.step, first.group).cmp(&(second.step, second.group)).then(highest_first(1.0)),
            Self::Best => highest_first(1.0),
            Self::Worst => highest_first(-1.0),
            Self::Longest => second.tokens.cmp(&first.tokens),
            Self::Shortest => first.tokens.cmp(&second.tokens),
        }
    }
}

/// The mean reward of the scored completions with each `key`.
fn mean_rewards<K: Ord>(completions: &[Completion], key: impl Fn(&Completion) -> K) -> BTreeMap<K, f64> {
    let mut rewards = BTreeMap::<K, Vec<f64>>::new();
    for completion in completions {
        if let Some(reward) = completion.reward {
            rewards.entry(key(completion)).or_default().push(reward);
        }
    }
    rewards.into_iter().map(|(key, all)| (key, all.iter().sum::<f64>() / all.len() as f64)).collect()
}
