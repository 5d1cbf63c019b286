//! Counts how often the user's code fails in a round.

use tidepool_api::data::Example;
use tidepool_api::generation::Completion;

use super::settings::RewardPlugin;
use crate::pipeline::episode::Episode;
use crate::pipeline::experience::ScoredCompletion;

/// The faults of each reward in a round, and last those of the environment or the agent.
pub(super) struct Failures(Vec<FaultCounts>);

impl Failures {
    /// Rates are over a group for each of the round's `rows`, also where other ranks have some of its `groups`.
    pub fn new<'a>(plugin: &RewardPlugin, rows: impl Iterator<Item = &'a Example>, groups: &[Vec<Completion>]) -> Self {
        let rows = Vec::from_iter(rows);
        let rewards = &plugin.rewards;
        let group_size = groups.iter().map(Vec::len).max().unwrap_or(0);
        let of_reward = |(index, name)| {
            let num_scored = rows.iter().filter(|row| rewards.applies(index, row)).count();
            FaultCounts::new(
                format!("the reward `{name}`"),
                num_scored * group_size,
                rewards.settings(index).max_failure_rate,
            )
        };
        let player = plugin.episode_part.unwrap_or_default();
        let of_environment =
            FaultCounts::new(format!("the {player}"), rows.len() * group_size, plugin.max_failed_episodes);
        Self(rewards.names().iter().enumerate().map(of_reward).chain([of_environment]).collect())
    }

    /// Counts one group. The error is why the run should stop.
    pub fn add(&mut self, example: &Example, episodes: &[Episode], scores: &[ScoredCompletion]) -> Result<(), String> {
        let environment = self.0.len() - 1;
        for episode in episodes {
            if let Some(reason) = &episode.failure {
                let counts = &mut self.0[environment];
                let count = if episode.is_outage { &mut counts.outages } else { &mut counts.failures };
                count.add(example, reason);
            }
        }
        for ScoredCompletion { score, .. } in scores {
            score.failures.iter().for_each(|(index, reason)| self.0[*index].failures.add(example, reason));
            score.outages.iter().for_each(|(index, reason)| self.0[*index].outages.add(example, reason));
        }
        let excessive = self.0.iter().find(|counts| counts.is_excessive());
        let Some(FaultCounts { subject, attempts, failures, outages, .. }) = excessive else { return Ok(()) };
        let (verb, first) = match (failures.completions, outages.completions) {
            (_, 0) => ("failed on", failures.first.clone()),
            (0, _) => ("was unavailable for", outages.first.clone()),
            _ => ("failed on or was unavailable for", format!("{}\n{}", failures.first, outages.first)),
        };
        let count = failures.completions + outages.completions;
        Err(format!(
            "{subject} {verb} at least {count} of {attempts} completions, which is over its `max_failure_rate`. {first}"
        ))
    }

    pub fn warn(&self) {
        for FaultCounts { subject, attempts, failures, outages, .. } in &self.0 {
            for (Count { completions, first }, verb, consequence) in
                [(failures, "failed on", "get the worst score"), (outages, "was unavailable for", "are left out")]
            {
                if *completions > 0 {
                    let first = first.replace(|c: char| c.is_control() && c != '\n', " ");
                    tracing::warn!(
                        "{subject} {verb} {completions} of {attempts} completions, which {consequence}. {first}"
                    );
                }
            }
        }
    }
}

/// How often one piece of the user's code has given no score in a round.
struct FaultCounts {
    subject: String,
    attempts: usize,
    max_rate: f64,
    failures: Count,
    outages: Count,
}

impl FaultCounts {
    fn new(subject: String, attempts: usize, max_rate: f64) -> Self {
        Self { subject, attempts, max_rate, failures: Count::default(), outages: Count::default() }
    }

    fn is_excessive(&self) -> bool {
        (self.failures.completions + self.outages.completions) as f64 > self.max_rate * self.attempts as f64
    }
}

/// How many completions met one kind of fault, and what the first met.
#[derive(Default)]
struct Count {
    completions: usize,
    first: String,
}

impl Count {
    fn add(&mut self, example: &Example, reason: &str) {
        self.completions += 1;
        if self.completions == 1 {
            self.first = format!("The first, for {}: {reason}", example.origin);
        }
    }
}
