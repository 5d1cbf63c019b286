//! The checks on data, rewards and the environment.

use anyhow::Result;

use super::{MAX_NEW_TOKENS, count, failure_rate, number, require};
use crate::{BUILTIN_PREFIX, Data, HUB_PREFIX, Run, Source};

impl Data {
    pub(super) fn validate(&self) -> Result<()> {
        let example = r#"needs at least one file, as in `data: (train: ["train.jsonl"])`"#;
        require(!self.train.is_empty(), "data.train", example)?;
        for (list, sources) in self.lists() {
            for (index, source) in sources.iter().enumerate() {
                source.validate(&format!("{list}[{index}]"))?;
                let is_idle = list == "data.eval" && source.weight.is_some();
                require(
                    !is_idle,
                    &format!("{list}[{index}].weight"),
                    "every held-out row is evaluated once; remove it",
                )?;
            }
        }
        number("data.eval_fraction", self.eval_fraction, "at least 0 and below 1", |share| {
            (0.0..1.0).contains(&share)
        })?;
        require(!self.prompt_column.is_empty(), "data.prompt_column", "is empty; name a column")?;
        require(!self.answer_column.is_empty(), "data.answer_column", "is empty; name a column")?;
        require(!self.completion_column.is_empty(), "data.completion_column", "is empty; name a column")?;
        let is_named = self.chat_template.as_ref().is_none_or(|file| !file.as_os_str().is_empty());
        require(is_named, "data.chat_template", "is empty; name a Jinja file or leave it out")?;
        let has_system_prompt = self.system_prompt.is_some()
            || self.lists().iter().flat_map(|(_, sources)| *sources).any(|source| source.system_prompt.is_some());
        let message = "is false, so there is no system message; put the system prompt in `data.prompt_template`";
        require(self.chat || !has_system_prompt, "data.chat", message)
    }
}

impl Source {
    fn validate(&self, setting: &str) -> Result<()> {
        let is_named = !["", BUILTIN_PREFIX, HUB_PREFIX].contains(&self.path.trim());
        require(is_named, setting, "names no file; for no files write `[]`")?;
        if let Some(weight) = self.weight {
            number(&format!("{setting}.weight"), weight, "above 0", |weight| weight > 0.0)?;
        }
        require(self.take != Some(0), &format!("{setting}.take"), "must be at least 1; for all rows write `None`")?;
        for (field, value) in [("subset", &self.subset), ("revision", &self.revision)] {
            let message = "applies only to a hub data set, whose path starts with `hf:`";
            require(value.is_none() || self.path.starts_with(HUB_PREFIX), &format!("{setting}.{field}"), message)?;
        }
        for (field, value) in
            [("name", &self.name), ("prompt_column", &self.prompt_column), ("answer_column", &self.answer_column)]
        {
            require(value.as_deref() != Some(""), &format!("{setting}.{field}"), "is empty; leave it out")?;
        }
        Ok(())
    }
}

impl Run {
    pub(super) fn validate_rewards(&self) -> Result<()> {
        for (index, reward) in self.rewards.iter().enumerate() {
            let part = format!("rewards[{index}]");
            number(&format!("{part}.weight"), reward.weight, "a finite number", |_| true)?;
            failure_rate(&part, reward.max_failure_rate)?;
            let is_word =
                |label: &String| !label.is_empty() && label.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
            require(
                reward.label.iter().all(is_word),
                &format!("{part}.label"),
                "may hold only letters, digits, `_` and `-`",
            )?;
        }
        let Some(environment) = &self.environment else { return Ok(()) };
        require(!environment.name.is_empty(), "environment.name", r#"is required, as in `name: "python"`"#)?;
        count("environment.max_turns", Some(environment.max_turns), MAX_NEW_TOKENS)?;
        count("environment.max_turn_tokens", environment.max_turn_tokens, MAX_NEW_TOKENS)?;
        failure_rate("environment", environment.max_failure_rate)
    }
}
