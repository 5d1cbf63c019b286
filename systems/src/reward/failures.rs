//! Counts how often the user's code fails in a round.

use tidepool_data::Example;
use tidepool_rollout::Completion;

use super::RewardPlugin;
use crate::experience::{Episode, Prompts, Verdict};

/// A tally for each reward, and last the environment's.
pub(super) struct Failures(Vec<Tally>);

impl Failures {
    /// Rates are over the whole round, also where other ranks have some of its `groups`.
    pub fn new(plugin: &RewardPlugin, Prompts(prompts): &Prompts, groups: &[Vec<Completion>]) -> Self {
        let (rewards, group_size) = (&plugin.rewards, groups.iter().map(Vec::len).max().unwrap_or(0));
        let of_reward = |(index, name)| {
            let rows = prompts.iter().filter(|prompt| rewards.applies(index, &prompt.example)).count();
            Tally::new(format!("the reward `{name}`"), rows * group_size, rewards.settings(index).max_failure_rate)
        };
        let of_environment =
            Tally::new("the environment".into(), prompts.len() * group_size, plugin.max_failed_episodes);
        Self(rewards.names().iter().enumerate().map(of_reward).chain([of_environment]).collect())
    }

    /// Counts one group. The error is why the run should stop.
    pub fn add(&mut self, example: &Example, episodes: &[Episode], verdicts: &[Verdict]) -> Result<(), String> {
        let environment = self.0.len() - 1;
        let of_episodes = episodes.iter().filter_map(|episode| Some((environment, episode.failure.as_ref()?)));
        let of_rewards =
            verdicts.iter().flat_map(|verdict| &verdict.score.failures).map(|(index, reason)| (*index, reason));
        of_episodes.chain(of_rewards).for_each(|(index, reason)| self.0[index].add(example, reason));
        let excessive = self.0.iter().find(|tally| tally.is_excessive());
        excessive.map_or(Ok(()), |tally| Err(tally.describe("at least ", ", which is over its `max_failure_rate`")))
    }

    pub fn warn(&self) {
        for tally in self.0.iter().filter(|tally| tally.failed > 0) {
            tracing::warn!(
                "{}",
                tally.describe("", ", which are left out").replace(|c: char| c.is_control() && c != '\n', " ")
            );
        }
    }
}

/// How often one piece of the user's code has failed in a round.
struct Tally {
    subject: String,
    attempts: usize,
    max_rate: f64,
    failed: usize,
    first: String,
}

impl Tally {
    fn new(subject: String, attempts: usize, max_rate: f64) -> Self {
        Self { subject, attempts, max_rate, failed: 0, first: String::new() }
    }

    fn add(&mut self, example: &Example, reason: &str) {
        self.failed += 1;
        if self.failed == 1 {
            self.first = format!("The first, for {}: {reason}", example.origin);
        }
    }

    fn is_excessive(&self) -> bool {
        self.failed as f64 > self.max_rate * self.attempts as f64
    }

    fn describe(&self, bound: &str, consequence: &str) -> String {
        format!(
            "{} failed on {bound}{} of {} completions{consequence}. {}",
            self.subject, self.failed, self.attempts, self.first
        )
    }
}
