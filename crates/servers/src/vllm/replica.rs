//! One server: checking it, loading weights into it, and finding out whether it still has them.

use anyhow::Result;
use serde_json::{Value, json};
use tch::Kind;
use tidepool_config::{Vllm, input_error};
use tidepool_rollout::updates::Reconciled;

use super::Duty;
use super::completions::{LogprobsMode, score};
use super::description::Description;
use super::folder::Pushed;
use super::link::{Fault, Link};

/// The mean error in log-probabilities that rounding explains, where both sides are f32 and where one is not.
const F32_TOLERANCE: f64 = 0.02;
const HALF_TOLERANCE: f64 = 0.25;

pub(super) struct Replica {
    pub link: Link,
    pub description: Description,
    /// Whether it keeps the version of its weights, which a restart resets.
    has_stamps: bool,
    mode: Option<LogprobsMode>,
    tolerance: f64,
}

/// What a replica holds.
enum Holding {
    /// The push, with this mean error in the probe.
    Push(f64),
    /// Something else, as this shows.
    Other(String),
}

impl Replica {
    /// Fails at once, and says how to start it, unless the server can do `duty`.
    pub fn examine(link: Link, settings: &Vllm, duty: &Duty<'_>) -> Result<Self> {
        let (address, mode) = (link.address(), duty.sampling.and_then(LogprobsMode::needed_for));
        let flag = mode.map(|mode| format!(" {}", mode.flag())).unwrap_or_default();
        let command = format!("VLLM_SERVER_DEV_MODE=1 vllm serve {}{flag}", duty.model);
        Self::with_checks(link, settings, duty, mode).map_err(
            |(Fault::Away(reason) | Fault::BadReply(reason) | Fault::NoRoute(reason) | Fault::Refused(reason))| {
                input_error!("vLLM at {address} {reason}. Start it with `{command}`, and wait until it is up")
            },
        )
    }

    /// Has it load `pushed`, and checks that it did.
    pub fn load(&self, pushed: &Pushed) -> Result<Reconciled> {
        // A server that restarts halfway must get every step again.
        self.link.persist(|| self.try_load(pushed))
    }

    /// Has it load `pushed` again, unless it still holds that.
    pub fn reconcile(&self, pushed: &Pushed) -> Result<Reconciled> {
        match self.link.persist(|| self.holding(pushed))? {
            Holding::Push(probe_gap) => Ok(Reconciled { reloads: 0, probe_gap }),
            Holding::Other(evidence) => {
                tracing::warn!("vLLM at {} has lost the weights, and gets them again: {evidence}", self.link.address());
                self.load(pushed)
            }
        }
    }

    fn with_checks(link: Link, settings: &Vllm, duty: &Duty<'_>, mode: Option<LogprobsMode>) -> Result<Self, Fault> {
        let is_paused = match is_paused(&link) {
            Err(Fault::NoRoute(_)) => Err(Fault::NoRoute("lacks the development routes that replace weights".into())),
            other => other,
        }?;
        let (description, address) = (Description::of(&link)?, link.address());
        if let Some(mismatch) = description.mismatch(&duty.network.architecture) {
            return Err(Fault::Refused(mismatch));
        } else if !description.modules.is_readable() {
            tracing::warn!("vLLM at {address} does not describe its model, so only a push can show if it is the same");
        }
        if let Some(most) = description.max_tokens.filter(|&most| most < duty.longest_sequence as u64) {
            let needed = duty.longest_sequence;
            return Err(Fault::Refused(format!("takes {most} tokens, and needs `--max-model-len {needed}` or more")));
        }
        let has_stamps = match link.get::<Value>("weight_info") {
            Err(Fault::NoRoute(_)) => false,
            other => other.map(|_| true)?,
        };
        if !has_stamps {
            tracing::warn!(
                "vLLM at {address} keeps no weight version, so a restart shows only once the policy has moved by more \
                 than `vllm.tolerance`; upgrade it"
            );
        }
        let is_f32 = duty.network.kind == Kind::Float && description.dtype.as_deref() == Some("float32");
        let tolerance = settings.tolerance.unwrap_or(if is_f32 { F32_TOLERANCE } else { HALF_TOLERANCE });
        let replica = Self { link, description, has_stamps, mode, tolerance };
        // One that a failed push left paused may hold half a model. It is checked after the first push.
        if !is_paused && duty.sampling.is_some() {
            replica.score(&[0, 0])?;
        }
        Ok(replica)
    }

    fn try_load(&self, pushed: &Pushed) -> Result<Reconciled, Fault> {
        let (post, none) = (|route, body: &Value| self.link.post::<Value>(route, body), json!({}));
        post("pause?mode=wait", &none)?;
        // If this fails the server stays paused, since it may be left with part of a model.
        let reload = json!({"method": "reload_weights", "kwargs": {"weights_path": pushed.path}});
        post("collective_rpc", &reload).map_err(|fault| match fault {
            Fault::BadReply(reason) => Fault::BadReply(format!(
                "{reason}. It stays paused until a push succeeds; check that it can read {}",
                pushed.path.parent().unwrap_or(&pushed.path).display()
            )),
            other => other,
        })?;
        if post("reset_prefix_cache", &none)?["success"] == false {
            return Err(Fault::BadReply("could not clear its prefix cache".into()));
        }
        if self.has_stamps {
            post("update_weight_version", &json!({"new_version": pushed.stamp}))?;
        }
        post("resume", &none)?;
        match self.holding(pushed)? {
            Holding::Push(probe_gap) => Ok(Reconciled { reloads: 1, probe_gap }),
            Holding::Other(evidence) => Err(Fault::BadReply(format!(
                "took a push, but {evidence}; check that it serves the same model, and that nothing else updates it"
            ))),
        }
    }

    fn holding(&self, pushed: &Pushed) -> Result<Holding, Fault> {
        // It would never answer the probe.
        if is_paused(&self.link)? {
            return Ok(Holding::Other("it is paused".into()));
        } else if self.has_stamps && self.link.get::<Value>("weight_info")?["weight_version"] != pushed.stamp {
            return Ok(Holding::Other("its weight version is not that of the push".into()));
        }
        let Some(probe) = &pushed.probe else { return Ok(Holding::Push(0.0)) };
        let errors = self.score(&probe.ids)?.into_iter().zip(&probe.logprobs).map(|(theirs, ours)| theirs - ours);
        let gap = errors.map(|error| f64::from(error.abs())).sum::<f64>() / probe.logprobs.len() as f64;
        Ok(if gap <= self.tolerance {
            Holding::Push(gap)
        } else {
            let most = self.tolerance;
            Holding::Other(format!(
                "its log-probabilities are {gap:.4} from the trainer's (`vllm.tolerance` is {most})"
            ))
        })
    }

    /// The mode is checked each time, because a restart can change it.
    fn score(&self, ids: &[u32]) -> Result<Vec<f32>, Fault> {
        let (logprobs, mode) = score(&self.link, ids)?;
        let Some(needed) = self.mode.filter(|&needed| needed != mode) else { return Ok(logprobs) };
        let when = if mode == LogprobsMode::Raw { "before temperature" } else { "after top-k and top-p" };
        Err(Fault::Refused(format!("reports log-probabilities {when}, and this run needs `{}`", needed.flag())))
    }
}

fn is_paused(link: &Link) -> Result<bool, Fault> {
    Ok(link.get::<Value>("is_paused")?["is_paused"] == true)
}
