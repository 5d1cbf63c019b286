//! One server: checking it, loading weights into it, and finding out whether it still has them.

use anyhow::Result;
use serde_json::{Value, json};
use tch::Kind;
use tidepool_config::{Vllm, input_error};
use tidepool_rollout::updates::Reconciled;

use super::completions::{LogprobsMode, score};
use super::folder::PushFolder;
use super::http::{HttpClient, RequestError};
use super::server_info::ServerInfo;
use crate::probe::probe_gap;
use crate::requirements::EngineRequirements;

/// The mean error in log-probabilities that rounding explains, where both sides are f32 and where one is not.
const F32_TOLERANCE: f64 = 0.02;
const HALF_TOLERANCE: f64 = 0.25;

/// One vLLM server that has been checked.
pub(super) struct Replica {
    pub http: HttpClient,
    pub info: ServerInfo,
    /// The policy's hub id or folder, for messages.
    policy_name: String,
    /// Whether the server keeps the version of its weights, which a restart resets.
    has_weight_version: bool,
    /// The mode that the run needs, or `None` if either will do.
    mode: Option<LogprobsMode>,
    /// The largest mean error in the probe that is put down to rounding.
    tolerance: f64,
}

/// Whether a replica holds the last push.
enum WeightState {
    /// It does, with this mean error in the probe's log-probabilities.
    Current { probe_gap: f64 },
    /// It holds something else. The evidence is a clause for a message.
    Wrong { evidence: String },
}

impl Replica {
    /// Checks a server against `requirements`.
    /// If it falls short, the error gives the command that starts one that suits.
    pub fn connect(http: HttpClient, settings: &Vllm, requirements: &EngineRequirements<'_>) -> Result<Self> {
        let address = http.address();
        let mode = requirements.sampling.and_then(LogprobsMode::needed_for);
        let flag = mode.map(|mode| format!(" {}", mode.flag())).unwrap_or_default();
        let command = format!("VLLM_SERVER_DEV_MODE=1 vllm serve {}{flag}", requirements.model);
        Self::with_checks(http, settings, requirements, mode).map_err(|error| {
            input_error!("vLLM at {address} {}. Start it with `{command}`, and wait until it is up", error.reason())
        })
    }

    /// Has the server load `push`, and checks that it did.
    pub fn load(&self, push: &PushFolder) -> Result<Reconciled> {
        // A server that restarts halfway must get every step again.
        self.http.retry(|| self.try_load(push))
    }

    /// Has the server load `push` again, unless it still holds that.
    pub fn reconcile(&self, push: &PushFolder) -> Result<Reconciled> {
        match self.http.retry(|| self.check_weights(push))? {
            WeightState::Current { probe_gap } => Ok(Reconciled { reloads: 0, probe_gap }),
            WeightState::Wrong { evidence } => {
                tracing::warn!("vLLM at {} has lost the weights, and gets them again: {evidence}", self.http.address());
                self.load(push)
            }
        }
    }

    fn with_checks(
        http: HttpClient,
        settings: &Vllm,
        requirements: &EngineRequirements<'_>,
        mode: Option<LogprobsMode>,
    ) -> Result<Self, RequestError> {
        let is_paused = match is_paused(&http) {
            Err(RequestError::NoRoute(_)) => {
                Err(RequestError::NoRoute("lacks the development routes that replace weights".into()))
            }
            other => other,
        }?;
        let info = ServerInfo::fetch(&http)?;
        let address = http.address();
        if let Some(method) = &info.quantization {
            let model = &info.model;
            let reason = format!("holds {model} quantized by {method}, so it would not sample from the policy");
            return Err(RequestError::Refused(reason));
        }
        if let Some(most) = info.max_tokens.filter(|&most| most < requirements.longest_sequence as u64) {
            let needed = requirements.longest_sequence;
            return Err(RequestError::Refused(format!(
                "takes {most} tokens, and needs `--max-model-len {needed}` or more"
            )));
        }
        let has_weight_version = match http.get::<Value>("weight_info") {
            Err(RequestError::NoRoute(_)) => false,
            other => other.map(|_| true)?,
        };
        if !has_weight_version {
            tracing::warn!(
                "vLLM at {address} keeps no weight version, so a restart shows only once the policy has moved by more \
                 than `vllm.tolerance`; upgrade it"
            );
        }
        let is_f32 = requirements.network.kind == Kind::Float && info.dtype.as_deref() == Some("float32");
        let tolerance = settings.tolerance.unwrap_or(if is_f32 { F32_TOLERANCE } else { HALF_TOLERANCE });
        let replica = Self { http, info, policy_name: requirements.model.into(), has_weight_version, mode, tolerance };
        // A server that a failed push left paused may hold half a model. It is checked after the first push.
        if !is_paused && requirements.sampling.is_some() {
            replica.score(&[0, 0])?;
        }
        Ok(replica)
    }

    fn try_load(&self, push: &PushFolder) -> Result<Reconciled, RequestError> {
        let post = |route, body: &Value| self.http.post::<Value>(route, body);
        let none = json!({});
        post("pause?mode=wait", &none)?;
        // If this fails the server stays paused, since it may be left with part of a model.
        let reload = json!({"method": "reload_weights", "kwargs": {"weights_path": push.path}});
        post("collective_rpc", &reload).map_err(|error| match error {
            RequestError::BadReply(reason) => RequestError::BadReply(format!(
                "{reason}. It stays paused until a push succeeds; {}, and check that it can read {}",
                self.same_model_advice(),
                push.path.parent().unwrap_or(&push.path).display()
            )),
            other => other,
        })?;
        if post("reset_prefix_cache", &none)?["success"] == false {
            return Err(RequestError::BadReply("could not clear its prefix cache".into()));
        }
        if self.has_weight_version {
            post("update_weight_version", &json!({"new_version": push.weight_version}))?;
        }
        post("resume", &none)?;
        match self.check_weights(push)? {
            WeightState::Current { probe_gap } => Ok(Reconciled { reloads: 1, probe_gap }),
            WeightState::Wrong { evidence } => {
                // Its own weights are overwritten, so it must not go on answering its other clients.
                post("pause?mode=wait", &none)?;
                Err(RequestError::BadReply(format!(
                    "took a push, but {evidence}, so it does not hold the policy. It stays paused until a push \
                     succeeds or it is restarted; {}, and that nothing else updates it",
                    self.same_model_advice()
                )))
            }
        }
    }

    fn check_weights(&self, push: &PushFolder) -> Result<WeightState, RequestError> {
        // A paused server would never answer the probe.
        if is_paused(&self.http)? {
            return Ok(WeightState::Wrong { evidence: "it is paused".into() });
        } else if self.has_weight_version
            && self.http.get::<Value>("weight_info")?["weight_version"] != push.weight_version
        {
            return Ok(WeightState::Wrong { evidence: "its weight version is not that of the push".into() });
        }
        let Some(probe) = &push.probe else { return Ok(WeightState::Current { probe_gap: 0.0 }) };
        let gap = probe_gap(probe, &self.score(&probe.ids)?);
        let tolerance = self.tolerance;
        if gap <= tolerance {
            return Ok(WeightState::Current { probe_gap: gap });
        }
        let evidence =
            format!("its log-probabilities are {gap:.4} from the trainer's (`vllm.tolerance` is {tolerance})");
        Ok(WeightState::Wrong { evidence })
    }

    /// A server that holds another model either cannot load a push, or loads it and then fails the probe.
    fn same_model_advice(&self) -> String {
        format!("check that its model, {}, has the architecture and the sizes of {}", self.info.model, self.policy_name)
    }

    /// The log-probability of each of `ids` but the first.
    /// The mode is checked each time, since a restart can change it.
    fn score(&self, ids: &[u32]) -> Result<Vec<f32>, RequestError> {
        let (logprobs, mode) = score(&self.http, ids)?;
        let Some(needed) = self.mode.filter(|&needed| needed != mode) else { return Ok(logprobs) };
        let when = if mode == LogprobsMode::Raw { "before temperature" } else { "after top-k and top-p" };
        Err(RequestError::Refused(format!("reports log-probabilities {when}, and this run needs `{}`", needed.flag())))
    }
}

fn is_paused(http: &HttpClient) -> Result<bool, RequestError> {
    Ok(http.get::<Value>("is_paused")?["is_paused"] == true)
}
