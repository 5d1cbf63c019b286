//! A plan, for people and for scripts.

use std::fmt;

use serde_json::{Value, json};
use tidepool_collective::Grid;
use tidepool_config::{ByteSize, Run};

use super::Plan;
use super::advice::Advice;
use super::simulation::Phase;
use super::time_report::duration;
use crate::models::Member;
use crate::ranks::layout_settings;
use crate::workload::Workload;

/// Lines that each start with a label.
pub fn labelled(lines: &[(&str, String)]) -> String {
    lines.iter().map(|(label, text)| format!("{label:<16}{text}\n")).collect()
}

pub(super) fn describe_model(Member { section, source, network, .. }: &Member) -> (&'static str, String) {
    let [all, trained] =
        [network.architecture.parameter_count(), network.trained_count()].map(|count| count as f64 / 1e6);
    let adapters = network
        .lora
        .as_ref()
        .map(|lora| format!(", {trained:.2}M in adapters of rank {}", lora.rank))
        .unwrap_or_default();
    let text = format!(
        "{} ({}, {all:.1}M parameters{adapters})",
        source.name().escape_debug(),
        network.architecture.model_type
    );
    (if *section == "policy" { "model" } else { section }, text)
}

pub(super) fn describe_batch(Workload { run, objective, training, .. }: &Workload) -> String {
    let (groups, group_size) = (run.groups_per_step(), objective.group_size);
    if !training.generates() {
        return format!("{groups} rows of {}", format!("{:?}", objective.schema).to_lowercase());
    }
    format!(
        "{groups} prompts x {group_size} = {} completions of up to {} tokens",
        groups * group_size,
        run.rollout.max_new_tokens
    )
}

impl Phase {
    fn moved_bytes(&self) -> u64 {
        self.moved_host_bytes + self.moved_disk_bytes
    }
}

impl Plan {
    /// The plan as JSON.
    pub fn to_json(&self) -> Value {
        let (simulation, shapes) = (&self.simulation, &self.shapes);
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
            "advised_settings": self.advice.map(|advice| layout_settings(advice.grid)),
            "model_state_bytes": simulation.model_state,
            "phases": simulation.phases,
            "shapes": {
                "micro_batch_tokens": shapes.micro_batch_tokens,
                "vocabulary_slice": shapes.pass.vocabulary_slice,
                "recompute": shapes.pass.recompute,
                "reduce_once": shapes.reduce_once,
                "keep_logits": shapes.pass.keep_logits,
                "decode_slots": shapes.engine.decode_slots,
                "kv_cache_tokens": shapes.engine.kv_cache_tokens,
            },
        })
    }

    /// The lines that a run prints too.
    pub(crate) fn headlines(&self) -> Vec<(&'static str, String)> {
        let (Run { policy, .. }, hardware, shapes) = (&self.run, &self.hardware, &self.shapes);
        let moved = ByteSize(self.moved_bytes());
        let moves = if moved.0 == 0 { "nothing moves".into() } else { format!("up to {moved} moves in a step") };
        let recompute = if shapes.pass.recompute {
            ", layers recomputed"
        } else if shapes.pass.keep_logits {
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
        self.models.iter().cloned().chain(ranks).chain(facts).collect()
    }

    fn describe_ranks(&self) -> String {
        let (Grid { trainers, generators, .. }, sync) = (self.hardware.mesh.grid, &self.run.sync);
        let roles = match (generators, sync.asynchronous) {
            (0, _) => format!("{trainers} generate and train in turn"),
            (_, true) => format!("{trainers} train(s) while {generators} generate(s)"),
            (_, false) => format!("{generators} generate(s), then {trainers} train(s)"),
        };
        let Grid { tensor_parallel, context_parallel, generation_tensor_parallel, shards_weights, .. } =
            self.hardware.mesh.grid;
        let reduced = if self.shapes.reduce_once { "once an update" } else { "after each micro-batch" };
        let ways = [
            (tensor_parallel > 1, format!(", tensor parallel {tensor_parallel}")),
            (
                generators > 0 && generation_tensor_parallel != tensor_parallel,
                format!(", generation's tensor parallel {generation_tensor_parallel}"),
            ),
            (context_parallel > 1, format!(", context parallel {context_parallel}")),
            (shards_weights, ", weights sharded".into()),
            (self.hardware.mesh.grid.gradient_slices() > 1, format!(", gradients summed {reduced}")),
        ];
        let ways = String::from_iter(ways.into_iter().filter_map(|(applies, way)| applies.then_some(way)));
        format!("{roles}{ways}; sizes are for the fullest")
    }

    /// What a rank offloads and fetches in a step.
    pub(super) fn moved_bytes(&self) -> u64 {
        self.step_phases().map(|(_, phase)| phase.moved_bytes()).sum()
    }

    /// The phases of every step, which leaves out loading, evaluation and export.
    pub(super) fn step_phases(&self) -> impl Iterator<Item = (&'static str, &Phase)> {
        let phases = self.simulation.phases.iter().map(|(&name, phase)| (name, phase));
        phases.filter(|(name, _)| !name.starts_with("load_") && !["eval", "export"].contains(name))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (simulation, mut lines) = (&self.simulation, self.headlines());
        let guess =
            if self.has_tokenizer { "" } else { ", guessed from its bytes because the model has no tokenizer.json" };
        lines.push(("longest", format!("{} tokens with its completion{guess}", self.longest_sequence)));
        if !simulation.model_state.is_empty() {
            let (tokens, micro_batches, updates) =
                (simulation.trained_tokens, simulation.micro_batches, simulation.updates);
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
        let Some(Advice { grid, moved_bytes }) = self.advice else { return Ok(()) };
        let settings = layout_settings(grid).join(" --set ");
        writeln!(
            formatter,
            "In this layout it fits, and {} moves in a step:\n  --set {settings}",
            ByteSize(moved_bytes)
        )
    }
}
