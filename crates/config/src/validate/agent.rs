//! The checks on an agent, and on the settings that it leaves nothing to do.

use anyhow::Result;

use super::{MAX_BATCH_TOKENS, MAX_SEQUENCES, count, failure_rate, number, require};
use crate::{Agent, Overlong, Run};

impl Run {
    pub(super) fn validate_agent(&self) -> Result<()> {
        let Some(agent) = &self.agent else { return Ok(()) };
        count("agent.max_calls", Some(agent.max_calls), MAX_SEQUENCES)?;
        count("agent.max_tokens", agent.max_tokens, MAX_BATCH_TOKENS)?;
        count("agent.max_context", agent.max_context, MAX_BATCH_TOKENS)?;
        require(
            agent.max_context != Some(1),
            "agent.max_context",
            "leaves no room for a prompt and a reply; raise it",
        )?;
        count("agent.concurrency", agent.concurrency, Agent::MAX_CONCURRENCY as u64)?;
        number("agent.timeout_s", agent.timeout_s, "from 0.001 to 1e6", |seconds| (1e-3..=1e6).contains(&seconds))?;
        failure_rate("agent", agent.max_failure_rate)?;

        require(self.environment.is_none(), "environment", "an `agent` plays the episodes; remove one of the two")?;
        require(
            self.reward_model.is_none(),
            "reward_model",
            "reads one prompt and one reply, so not an agent's calls",
        )?;
        let message = "an agent writes its own prompts, within `agent.max_context`; remove this";
        require(self.data.max_prompt_tokens.is_none(), "data.max_prompt_tokens", message)?;
        require(self.eval.max_prompt_tokens.is_none(), "eval.max_prompt_tokens", message)?;
        require(self.data.overlong == Overlong::default(), "data.overlong", message)?;
        require(self.data.prompt_template.is_none(), "data.prompt_template", message)?;
        for (list, sources) in [("data.train", &self.data.train), ("data.eval", &self.data.eval)] {
            for (index, source) in sources.iter().enumerate() {
                require(source.prompt_template.is_none(), &format!("{list}[{index}].prompt_template"), message)?;
                require(source.system_prompt.is_none(), &format!("{list}[{index}].system_prompt"), message)?;
            }
        }
        Ok(())
    }
}
