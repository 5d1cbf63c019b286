//! A plan, for people and for scripts.

use std::fmt;

use serde_json::{Value, json};
use tidepool_collective::Grid;
use tidepool_config::{ByteSize, Run};

use super::longest_context::LongestContext;
use super::outcome::{Advice, Plan};
use super::time_report::duration;
use crate::grid::layout_settings;
use crate::text::labelled;

impl Plan {
    /// The plan as JSON.
    pub fn to_json(&self) -> Value {
        let simulation = &self.simulation;
        let shapes = &self.shapes;
        json!({
            "fits": self.fits(),
            "peak_bytes": self.peak_bytes(),
            "device": self.hardware.name,
            "ranks": self.hardware.mesh.grid.ranks(),
            "budget_bytes": self.hardware.memory_bytes,
            "tensor_budget_bytes": self.hardware.budget.device_bytes,
            "least_budget_bytes": self.least_budget_bytes(),
            "peak_host_bytes": simulation.peak_host_bytes,
            "peak_disk_bytes": simulation.peak_disk_bytes,
            "sample_bytes": simulation.sample_bytes,
            "estimate": self.estimate_json(),
            "moved_bytes_per_step": self.moved_bytes(),
            "streamed_weight_bytes": simulation.streamed_weight_bytes,
            "streamed_bytes_per_step": self.streamed_bytes(),
            "alternatives": self.alternatives,
            "longest_context": self.longest_context,
            "advised_settings": self.advice.map(|advice| layout_settings(advice.grid, self.hardware.mesh.grid)),
            "model_state_bytes": simulation.model_state,
            "phases": simulation.phases,
            "shapes": {
                "micro_batch_tokens": shapes.micro_batch_tokens,
                "vocabulary_slice": shapes.vocabulary_slice,
                "recompute": shapes.recompute,
                "reduce_once": shapes.reduce_once,
                "keep_logits": shapes.keep_logits,
                "decode_slots": shapes.engine.decode_slots,
                "kv_cache_tokens": shapes.engine.kv_cache_tokens,
            },
        })
    }

    /// The lines that a run prints too.
    pub(crate) fn headlines(&self) -> Vec<(&'static str, String)> {
        let Run { policy, .. } = &self.run;
        let hardware = &self.hardware;
        let shapes = &self.shapes;
        let moved = ByteSize(self.moved_bytes());
        let moves = if moved.0 == 0 { "nothing moves".into() } else { format!("up to {moved} moves in a step") };
        let recompute = if shapes.recompute {
            ", layers recomputed"
        } else if shapes.keep_logits {
            ", logits kept"
        } else {
            ""
        };
        let facts = [
            ("device", format!("{}, {:?}, {} threads", hardware.name, policy.precision, hardware.threads)),
            (
                "memory",
                format!(
                    "at most {} of a {} budget; {moves}",
                    ByteSize(self.peak_bytes()),
                    ByteSize(hardware.memory_bytes)
                ),
            ),
            ("batch", self.batch.clone()),
            (
                "shapes",
                format!(
                    "{} decode slots, KV cache of {} tokens, micro-batches of {}{recompute}",
                    shapes.engine.decode_slots, shapes.engine.kv_cache_tokens, shapes.micro_batch_tokens
                ),
            ),
        ];
        let ranks = (hardware.mesh.grid.ranks() > 1).then(|| ("ranks", self.describe_ranks()));
        let streaming = (self.streamed_bytes() > 0).then(|| ("streaming", self.describe_streaming()));
        self.models.iter().cloned().chain(ranks).chain(facts).chain(streaming).collect()
    }

    fn describe_streaming(&self) -> String {
        let weights = ByteSize(self.simulation.streamed_weight_bytes);
        let copied = ByteSize(self.streamed_bytes());
        format!("{weights} of the weights do not fit, so generation copies up to {copied} of them in a step")
    }

    /// A table of the alternatives, with the settings of each after its figures.
    fn write_alternatives(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            formatter,
            "\nThese fit, and change what is trained or how it rounds. None is made unless you set it."
        )?;
        writeln!(formatter, "{:>10}{:>12}{:>12}", "peak", "moved", "est. step")?;
        for alternative in &self.alternatives {
            let [peak, moved] = [alternative.peak_bytes, alternative.moved_bytes_per_step].map(ByteSize);
            let time = alternative.step_s.map_or("-".into(), duration);
            writeln!(formatter, "{peak:>10}{moved:>12}{time:>12}  --set {}", alternative.settings.join(" --set "))?;
        }
        Ok(())
    }

    fn describe_ranks(&self) -> String {
        let Grid { trainers, generators, .. } = self.hardware.mesh.grid;
        let sync = &self.run.sync;
        let roles = match (generators, sync.asynchronous) {
            (0, _) => format!("{trainers} generate and train in turn"),
            (_, true) => format!("{trainers} train(s) while {generators} generate(s)"),
            (_, false) => format!("{generators} generate(s), then {trainers} train(s)"),
        };
        let Grid {
            tensor_parallel, context_parallel, expert_parallel, generation_tensor_parallel, shards_weights, ..
        } = self.hardware.mesh.grid;
        let reduced = if self.shapes.reduce_once { "once an update" } else { "after each micro-batch" };
        let ways = [
            (tensor_parallel > 1, format!(", tensor parallel {tensor_parallel}")),
            (
                generators > 0 && generation_tensor_parallel != tensor_parallel,
                format!(", generation's tensor parallel {generation_tensor_parallel}"),
            ),
            (context_parallel > 1, format!(", context parallel {context_parallel}")),
            (expert_parallel > 1, format!(", expert parallel {expert_parallel}")),
            (shards_weights, ", weights sharded".into()),
            (self.hardware.mesh.grid.gradient_slices() > 1, format!(", gradients summed {reduced}")),
        ];
        let ways = String::from_iter(ways.into_iter().filter_map(|(applies, way)| applies.then_some(way)));
        format!("{roles}{ways}; sizes are for the fullest")
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let simulation = &self.simulation;
        let mut lines = self.headlines();
        let guess =
            if self.has_tokenizer { "" } else { ", guessed from its bytes because the model has no tokenizer.json" };
        lines.push(("longest", format!("{} tokens with its completion{guess}", self.longest_sequence)));
        lines.extend(self.longest_context.map(|context| ("longest context", describe_context(context))));
        if !simulation.model_state.is_empty() {
            let tokens = simulation.trained_tokens;
            let micro_batches = simulation.micro_batches;
            let updates = simulation.updates;
            let kinds: Vec<_> =
                simulation.model_state.iter().map(|(kind, &bytes)| format!("{kind} {}", ByteSize(bytes))).collect();
            lines.push((
                "training",
                format!("up to {tokens} tokens, in {micro_batches} micro-batch(es) and {updates} update(s)"),
            ));
            lines.push((
                "model state",
                format!("{}: {}", ByteSize(simulation.model_state.values().sum()), kinds.join(", ")),
            ));
        }
        let [host, host_budget, disk] =
            [simulation.peak_host_bytes, self.hardware.budget.host_bytes, simulation.peak_disk_bytes].map(ByteSize);
        lines.push(("offloaded", format!("{host} of {host_budget} on the host, {disk} on disk")));
        if simulation.sample_bytes > 0 {
            lines.push(("samples", format!("up to {} of main memory on each rank", ByteSize(simulation.sample_bytes))));
        }
        writeln!(formatter, "{}", labelled(&lines))?;

        writeln!(
            formatter,
            "{:<16}{:>10}{:>10}{:>14}{:>14}{:>12}",
            "phase", "peak", "TFLOP", "moved: host", "moved: disk", "est. time"
        )?;
        for (name, phase) in &simulation.phases {
            let [peak, host, disk] = [phase.peak_bytes, phase.moved_host_bytes, phase.moved_disk_bytes].map(ByteSize);
            let teraflops = phase.flops as f64 / 1e12;
            let time = self.phase_seconds(name).map_or("-".into(), duration);
            writeln!(formatter, "{name:<16}{peak:>10}{teraflops:>10.2}{host:>14}{disk:>14}{time:>12}")?;
        }
        writeln!(formatter, "\n{}", self.describe_time())?;
        let least = ByteSize(self.least_budget_bytes()).at_least();
        if self.fits() {
            writeln!(formatter, "The run fits. The smallest budget that would do is {least}.")?;
        } else {
            writeln!(
                formatter,
                "The run does not fit. The figures above are for the smallest budget that would do, {least}."
            )?;
        }
        if let Some(Advice { grid, moved_bytes }) = self.advice {
            let settings = layout_settings(grid, self.hardware.mesh.grid).join(" --set ");
            let moved = ByteSize(moved_bytes);
            writeln!(formatter, "In this layout it fits, and {moved} moves in a step:\n  --set {settings}")?;
        }
        if self.alternatives.is_empty() { Ok(()) } else { self.write_alternatives(formatter) }
    }
}

fn describe_context(context: LongestContext) -> String {
    let LongestContext { tokens, max_new_tokens, .. } = context;
    if tokens == 0 {
        return "none, since not even one new token fits".into();
    }
    let limit = if context.is_model_limit { "the model" } else { "memory" };
    let [host, disk] = [context.peak_host_bytes, context.peak_disk_bytes].map(ByteSize);
    format!(
        "{tokens} tokens, {max_new_tokens} of them new, with {host} on the host and {disk} on disk; limited by {limit}"
    )
}
