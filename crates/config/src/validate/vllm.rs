//! The checks on `vllm`, and on the sampling that it can report truthfully.

use super::{count, number, require};
use crate::{Rollout, Run};

const MAX_CONCURRENCY: u64 = 4096;
/// vLLM refuses a higher one, and silently raises a lower one.
const TEMPERATURES: std::ops::RangeInclusive<f64> = 0.01..=2.0;

impl Run {
    pub(super) fn validate_vllm(&self) -> anyhow::Result<()> {
        if self.rollout.engine.is_some() {
            require(self.vllm.is_none(), "rollout.engine", "`vllm` names an engine too; remove one of the two")?;
            let message = "`rollout.engine` generates, so these ranks would be idle; remove one of the two";
            require(self.devices.generation_ranks == 0, "devices.generation_ranks", message)?;
        }
        let Some(vllm) = &self.vllm else { return Ok(()) };
        require(!vllm.urls.is_empty(), "vllm.urls", r#"needs a server, as in `urls: ["http://127.0.0.1:8000"]`"#)?;
        for (index, url) in vllm.urls.iter().enumerate() {
            let path = format!("vllm.urls[{index}]");
            let is_http = ["http://", "https://"].iter().any(|start| url.starts_with(start));
            require(is_http, &path, "must be a URL such as `http://127.0.0.1:8000`")?;
            require(!vllm.urls[..index].contains(url), &path, "is in the list twice; remove one")?;
        }
        let is_named = vllm.folder.as_ref().is_none_or(|folder| !folder.as_os_str().is_empty());
        require(is_named, "vllm.folder", "is empty; name a folder or leave it out")?;
        number("vllm.timeout_s", vllm.timeout_s, "above 0 and at most 1e6", |time| time > 0.0 && time <= 1e6)?;
        number("vllm.patience_s", vllm.patience_s, "from 0 to 1e6", |time| (0.0..=1e6).contains(&time))?;
        // One request times out, and the last retry begins just as patience ends.
        let longest_wait = 2.0 * vllm.timeout_s + vllm.patience_s;
        require(
            self.devices.ranks.is_none_or(|ranks| ranks == 1) || longest_wait < self.devices.timeout_s,
            "devices.timeout_s",
            &format!(
                "rank 0 may wait {longest_wait} s for vLLM, and the others must outlast that for the run to be saved; \
                 raise this, or lower `vllm.timeout_s` or `vllm.patience_s`"
            ),
        )?;
        count("vllm.concurrency", Some(vllm.concurrency), MAX_CONCURRENCY)?;
        vllm.tolerance.map_or(Ok(()), |gap| number("vllm.tolerance", gap, "above 0", |gap| gap > 0.0))?;
        let message = "the servers in `vllm` generate, so these ranks would be idle; remove one of the two";
        require(self.devices.generation_ranks == 0, "devices.generation_ranks", message)?;

        let Rollout { temperature, top_k, top_p, min_p, .. } = self.rollout;
        number("rollout.temperature", temperature, "from 0.01 to 2 with vLLM", |one| TEMPERATURES.contains(&one))?;
        number("eval.temperature", self.eval.temperature, "0 or from 0.01 to 2 with vLLM", |one| {
            one == 0.0 || TEMPERATURES.contains(&one)
        })?;
        let filters =
            [("rollout.top_k", top_k.is_some()), ("rollout.top_p", top_p < 1.0), ("rollout.min_p", min_p > 0.0)];
        let message = "training needs log-probabilities after temperature and before any filter, which vLLM cannot \
                       give; remove this, or set `rollout.temperature` to 1";
        filters.into_iter().try_for_each(|(setting, is_set)| require(temperature == 1.0 || !is_set, setting, message))
    }
}
