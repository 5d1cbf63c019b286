//! What planning a run has found.

use std::path::Path;

use anyhow::Result;
use tidepool_collective::Grid;
use tidepool_config::{ByteSize, Run, input_error};
use tidepool_world::Cadence;

use super::alternatives::Alternative;
use super::longest_context::LongestContext;
use super::simulation::{Phase, Simulation};
use super::uneven::UnevenStep;
use crate::hardware::{Hardware, MemoryDemand, spill_folder};
use crate::shapes::Shapes;

/// A simulated run, in which every completion is as long as it may be and none shares a token with another.
pub struct Plan {
    pub(crate) shapes: Shapes,
    pub(super) run: Run,
    pub(super) hardware: Hardware,
    /// A label and a line of the report for each model.
    pub(super) models: Vec<(&'static str, String)>,
    pub(super) batch: String,
    pub(super) has_tokenizer: bool,
    pub(super) longest_sequence: usize,
    /// The simulation under the budget if the run fits, and otherwise under the smallest that would do.
    pub(super) simulation: Simulation,
    /// What the largest stage needs in the smallest shapes.
    pub(super) least_tensor_bytes: u64,
    pub(super) advice: Option<Advice>,
    pub(super) speedup: Option<Speedup>,
    pub(super) uneven_step: Option<UnevenStep>,
    /// How much of a step is spent waiting for transfers, if its time is known and anything moves.
    pub(super) waiting_seconds: Option<f64>,
    pub(super) alternatives: Vec<Alternative>,
    /// `None` unless it was asked for.
    pub(super) longest_context: Option<LongestContext>,
}

/// Another layout of the ranks, and what would move in a step under it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Advice {
    pub grid: Grid,
    pub moved_bytes: u64,
}

/// A setting, and the step that it would give.
#[derive(Debug, Clone)]
pub(super) struct Speedup {
    /// The setting, as `--set` takes it.
    pub setting: String,
    pub step_seconds: f64,
}

impl Plan {
    /// Whether the run fits its budget.
    pub fn fits(&self) -> bool {
        self.least_tensor_bytes <= self.hardware.budget.device_bytes
    }

    /// The most that the fullest device holds.
    pub fn peak_bytes(&self) -> u64 {
        self.simulation.phases.values().map(|phase| phase.peak_bytes).max().unwrap_or(0)
    }

    /// The smallest budget under which the run fits, which is what its largest stage needs in the smallest shapes.
    /// On a GPU it includes the allocator's headroom.
    pub fn least_budget_bytes(&self) -> u64 {
        self.hardware.memory_for(self.least_tensor_bytes)
    }

    /// An input error that says what would help, if the run does not fit.
    pub fn require_fit(&self) -> Result<()> {
        if self.fits() {
            return Ok(());
        }
        let budget = ByteSize(self.hardware.memory_bytes);
        let least = ByteSize(self.least_budget_bytes()).at_least();
        Err(input_error!(
            "the run does not fit in {budget} on the {}. The smallest budget that would do is `devices.memory: \
             \"{least}\"`. \
             To need less: {}",
            self.hardware.name,
            self.remedies().join("; ")
        ))
    }

    /// The most memory that the fullest rank takes.
    pub(crate) fn memory_demand(&self) -> MemoryDemand {
        let sample_bytes = self.simulation.sample_bytes;
        MemoryDemand {
            tensor_bytes: self.peak_bytes(),
            host_bytes: self.simulation.peak_host_bytes + sample_bytes,
            sample_bytes,
            fits: self.fits(),
        }
    }

    /// What a rank offloads and fetches in a step.
    pub(super) fn moved_bytes(&self) -> u64 {
        self.step_phases().map(|(_, phase)| phase.moved_bytes()).sum()
    }

    /// What a rank copies of streamed weights in a step.
    pub(crate) fn streamed_bytes(&self) -> u64 {
        self.step_phases().map(|(_, phase)| phase.streamed_bytes).sum()
    }

    /// All that passes between a rank's device and the lower tiers in a step.
    pub(super) fn traffic_bytes(&self) -> u64 {
        self.moved_bytes() + self.streamed_bytes()
    }

    /// The phases of every step, which leaves out loading, evaluation and export.
    pub(super) fn step_phases(&self) -> impl Iterator<Item = (&'static str, &Phase)> {
        let phases = self.simulation.phases.iter().map(|(&name, phase)| (name, phase));
        phases.filter(|(_, phase)| matches!(phase.cadence, Cadence::EveryStep | Cadence::EveryRound))
    }

    /// Checks that the spill folder has room for what the run puts on disk.
    pub(crate) fn check_spill_folder(&self, run_folder: &Path) -> Result<()> {
        let folder = spill_folder(&self.run, run_folder);
        let name = folder.0.display();
        let needed = ByteSize(self.simulation.peak_disk_bytes);
        if needed.0 == 0 || !self.fits() {
            return Ok(());
        }
        if folder.0.ancestors().any(|path| path.exists() && !path.is_dir()) {
            return Err(input_error!("cannot spill to {name}, which is not a folder; set `devices.spill_folder`"));
        }
        if let Some(free) = folder.free_bytes().map(ByteSize).filter(|&free| free < needed) {
            return Err(input_error!(
                "the run would spill {needed} to {name}, where only {free} is free; \
                 free some room there, set `devices.spill_folder`, or raise `devices.memory`"
            ));
        }
        if folder.is_in_memory() {
            tracing::warn!(
                "{name} is itself in memory, so spilling {needed} to it frees none; \
                 set `devices.spill_folder` to a disk"
            );
        }
        Ok(())
    }

    fn remedies(&self) -> Vec<&'static str> {
        let Run { policy, data, rollout, train, devices, .. } = &self.run;
        let remedies = [
            (
                self.hardware.mesh.grid.trainers > 1,
                "divide the model among the ranks, as `tidepool plan` advises if that helps",
            ),
            (!devices.pin.is_empty(), "remove `devices.pin`"),
            (train.micro_batch_tokens.is_some(), "leave `train.micro_batch_tokens` unset"),
            (train.vocabulary_slice.is_some(), "leave `train.vocabulary_slice` unset"),
            (rollout.kv_cache_tokens.is_some(), "leave `rollout.kv_cache_tokens` unset"),
            (data.max_prompt_tokens.is_some(), "lower `data.max_prompt_tokens`"),
            (rollout.decode_slots.is_some(), "leave `rollout.decode_slots` unset"),
            (self.run.agent.is_some(), "lower `agent.max_context`"),
            (self.run.agent.is_none(), "lower `rollout.max_new_tokens`, or shorten the longest prompts"),
            (
                policy.lora.is_none() || policy.quantization.is_none(),
                "use `policy.lora` and `policy.quantization`, whose memory and time `tidepool plan` gives",
            ),
        ];
        remedies.into_iter().filter_map(|(applies, remedy)| applies.then_some(remedy)).collect()
    }
}
