//! The checks on `rollout.partial`.

use super::{MAX_STEPS, count, require};
use crate::Run;

impl Run {
    pub(super) fn validate_partial_rollouts(&self) -> anyhow::Result<()> {
        let Some(partial) = &self.rollout.partial else { return Ok(()) };
        require(
            !self.has_episodes(),
            "rollout.partial",
            "an episode cannot wait for the next step, since a checkpoint cannot hold its environment or agent; \
             remove this",
        )?;
        require(
            !self.has_server(),
            "rollout.partial",
            "needs the built-in engine, since a server does not hand back what it has not finished; remove this",
        )?;

        let prompts = self.rollout.prompts_per_step;
        require(
            self.groups_per_step() == prompts,
            "train.prompts_per_step",
            "with `rollout.partial` each round is for one step; remove this, and set `rollout.prompts_per_step`",
        )?;
        // All the waiting groups may reach the limit on staleness together, and one step then has to take them.
        let extra = self.rollout.extra_groups();
        require(
            extra <= prompts,
            "rollout.partial.extra_prompts",
            &format!("must be at most `rollout.prompts_per_step` ({prompts}), not {extra}"),
        )?;

        let bound = partial.max_staleness;
        let lag = self.sync.lag();
        count("rollout.partial.max_staleness", Some(bound as usize), MAX_STEPS)?;
        require(
            bound > lag,
            "rollout.partial.max_staleness",
            &format!("`sync` alone makes tokens {lag} step(s) old, so no group could wait; raise this above {lag}"),
        )?;
        require(
            self.sync.max_staleness.is_none_or(|most| most >= bound),
            "sync.max_staleness",
            &format!("would drop the longest completions; make it at least `rollout.partial.max_staleness` ({bound})"),
        )
    }
}
