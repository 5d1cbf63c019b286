//! A plan's estimate of time, for people and for scripts.

use indexmap::IndexMap;
use serde_json::{Value, json};
use tidepool_device::{DISK_BYTES_PER_S, Speed};
use tidepool_rollout::ConcurrencyLimit;
use tidepool_world::Cadence;

use super::outcome::{Plan, Speedup};
use super::time::LEAST_SAVING;
use super::uneven::UnevenStep;
use crate::text::labelled;

/// `seconds`, with no more digits than an estimate deserves.
pub(super) fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{seconds:.2} s"),
        ..10.0 => format!("{seconds:.1} s"),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

fn limit_name(limit: ConcurrencyLimit) -> &'static str {
    match limit {
        ConcurrencyLimit::Completions => "the size of a round",
        ConcurrencyLimit::Slots => "the decode slots",
        ConcurrencyLimit::Cache => "the KV cache",
    }
}

impl Plan {
    /// The estimated time of the phase `name`. `None` if its time is not modelled, as when it reads files or waits for
    /// a server.
    pub(super) fn phase_seconds(&self, name: &str) -> Option<f64> {
        self.step_seconds()?;
        let phase = self.simulation.phases.get(name)?;
        (phase.cadence != Cadence::Once && phase.seconds > 0.0).then_some(phase.seconds)
    }

    pub(super) fn estimate_json(&self) -> Option<Value> {
        let step_seconds = self.step_seconds()?;
        let speed = self.hardware.speed?;
        let names = self.simulation.phases.keys();
        let phases = IndexMap::<_, _>::from_iter(names.filter_map(|&name| Some((name, self.phase_seconds(name)?))));
        let speedup = |speedup: &Speedup| json!({"setting": speedup.setting, "step_s": speedup.step_seconds});
        Some(json!({
            "step_s": step_seconds,
            "phase_s": phases,
            "waiting_s": self.waiting_seconds.unwrap_or(0.0),
            "concurrency": self.simulation.decoding.map(|decoding| decoding.concurrency),
            "best_setting": self.speedup.as_ref().map(speedup),
            "uneven_lengths": self.uneven_step.map(UnevenStep::to_json),
            "flops_per_s": speed.product_rate,
            "bytes_per_s": speed.bandwidth,
        }))
    }

    /// The lines under the table of phases.
    pub(super) fn describe_time(&self) -> String {
        let Some(speed) = self.hardware.speed else {
            let name = &self.hardware.name;
            return format!("The speed of the {name} is not known. For times, name a like card with `--devices`.\n");
        };
        let Some(seconds) = self.step_seconds() else { return "Times are given only for a run that fits.\n".into() };
        let steps = self.run.steps.saturating_sub(self.run.data.start_step);
        let total = duration(steps as f64 * seconds);
        let mut lines = vec![("estimated step", format!("{} at full length; {total} for {steps}", duration(seconds)))];
        if let Some(waiting) = self.waiting_seconds {
            lines.push(("transfers", format!("{} of that waits for them", duration(waiting))));
        }
        if let Some(decoding) = self.simulation.decoding {
            let limit = limit_name(decoding.limit);
            let text = format!("{:.0} completions at once on average, limited by {limit}", decoding.concurrency);
            lines.push(("generation", text));
        }
        let advice = match &self.speedup {
            Some(Speedup { setting, step_seconds }) => {
                format!("--set {setting}, for a step of {}", duration(*step_seconds))
            }
            None if !self.alternatives.is_empty() => "one of the changes below".into(),
            None => {
                format!("no setting saves {:.0}%; only a smaller batch or more devices would", 100.0 * LEAST_SAVING)
            }
        };
        lines.push(("would help most", advice));
        lines.extend(self.uneven_step.iter().flat_map(UnevenStep::lines));
        format!("{}\n{}\n", labelled(&lines), self.assumptions(speed))
    }

    fn assumptions(&self, speed: Speed) -> String {
        let left_out = [
            (true, "rewards"),
            (self.run.environment.is_some(), "the environment"),
            (self.run.agent.is_some(), "the agent"),
            (self.run.has_server(), "generation on the server"),
            (self.hardware.mesh.grid.ranks() > 1, "collectives"),
        ];
        let left_out = Vec::from_iter(left_out.into_iter().filter_map(|(applies, what)| applies.then_some(what)));
        format!(
            "Times assume products at {:.2} TFLOP/s, and {:.0} GB/s in memory, {:.0} to the host and {:.0} to disk.\n\
             A step's time leaves out {}, evaluation and saving.",
            speed.product_rate / 1e12,
            speed.bandwidth / 1e9,
            speed.host_bandwidth / 1e9,
            DISK_BYTES_PER_S / 1e9,
            left_out.join(", ")
        )
    }
}
