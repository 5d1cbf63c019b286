//! A loss and a reward of one's own:
//! `algorithm: (policy_loss: (name: "softened", args: (negative_weight: 0.5))), rewards: [(name: "digit_share")]`.

use serde::{Deserialize, Serialize};
use tidepool::Library;
use tidepool::algorithm::{Aggregator, Columns, Need, Needs, NoArgs, PolicyLossFn};
use tidepool::anyhow::Result;
use tidepool::task::{Attempt, Mark, RewardFunction};
use tidepool::tch::Tensor;

/// REINFORCE, with less weight on completions that are worse than their group.
#[derive(Serialize, Deserialize)]
struct Softened {
    negative_weight: f64,
}

impl PolicyLossFn for Softened {
    fn needs(&self) -> Needs {
        [Need::Advantages].into()
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let advantages = columns.advantages.clamp_min(0.0) + columns.advantages.clamp_max(0.0) * self.negative_weight;
        batch.aggregate_as("softened_loss", &(-advantages * &columns.logprobs))
    }
}

/// The share of a completion's characters that are digits.
struct DigitShare;

impl RewardFunction for DigitShare {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let share =
            |text: &str| text.chars().filter(char::is_ascii_digit).count() as f64 / text.chars().count().max(1) as f64;
        Ok(attempts.iter().map(|attempt| share(attempt.text).into()).collect())
    }
}

/// Lets configs name them.
pub fn register(library: &mut Library) {
    library.algorithms.policy_losses.register("softened", |loss: Softened| Ok(Box::new(loss)));
    library.rewards.register("digit_share", |NoArgs| Ok(Box::new(DigitShare)));
}

fn main() -> std::process::ExitCode {
    let mut library = Library::default();
    register(&mut library);
    tidepool::main(&library)
}
