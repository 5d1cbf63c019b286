//! Whether a run fits and how long its steps take, found out without loading a weight.

mod advice;
mod miniature;
mod reduction;
mod report;
mod simulation;
mod time;
mod time_report;

use std::path::Path;

use anyhow::Result;
use tidepool_collective::Rank;
use tidepool_config::{ByteSize, Config, InputError, Precision, Run, input_error};
use tidepool_device::SpillFolder;
use tidepool_world::Budget;

use self::advice::{Advice, better_layout};
use self::reduction::reduce_once_if_room;
pub use self::report::labelled;
use self::simulation::{Simulation, publish, simulate, simulate_stretched};
use self::time::{Speedup, best_speedup, speed_test};
use crate::Library;
use crate::hardware::{Hardware, Target};
use crate::shapes::{PROMPT_HEADROOMS, Shapes};
use crate::workload::Workload;

/// A simulated run, in which every completion is as long as it may be and none shares a token with another.
pub struct Plan {
    pub(crate) shapes: Shapes,
    run: Run,
    hardware: Hardware,
    /// A label and a line for each.
    models: Vec<(&'static str, String)>,
    batch: String,
    weight_bytes: u64,
    has_tokenizer: bool,
    longest_sequence: usize,
    /// Under the budget if the run fits, and otherwise under the smallest that would do.
    simulation: Simulation,
    /// What the largest stage needs in the smallest shapes.
    least_tensor_bytes: u64,
    advice: Option<Advice>,
    speedup: Option<Speedup>,
}

impl Plan {
    /// Plans `config` for this machine, or for the kind of GPU that `card` names, such as `H100` or `8xH100`.
    pub fn new(config: &Config, card: Option<&str>) -> Result<Self> {
        Self::with_library(config, card, &Library::default())
    }

    /// The same, where the config may name anything in `library`.
    pub fn with_library(config: &Config, card: Option<&str>, library: &Library) -> Result<Self> {
        Self::published(config, card, library, None)
    }

    /// The same, with its snapshot and events written to `out`.
    pub(crate) fn published(
        config: &Config,
        card: Option<&str>,
        library: &Library,
        out: Option<&Path>,
    ) -> Result<Self> {
        let own_rank = Rank { local_ranks: config.run.devices.ranks.unwrap_or(1).max(1), ..Rank::default() };
        let mut workload =
            Workload::gather(config.run.clone(), library, card.map_or(Target::Here(own_rank), Target::Card))
                .map_err(|error| config.locate(error))?;
        crate::idle_settings::warn(&workload, library);
        workload.hardware.measure_speed(speed_test(&workload));
        let plan = Self::timed(&workload).map_err(|error| config.locate(error))?;
        if let Some(out) = out {
            let device_bytes = plan.hardware.budget.device_bytes.max(plan.least_tensor_bytes);
            publish(&workload, &plan.shapes, Budget { device_bytes, ..plan.hardware.budget }, out)?;
        }
        // A named card's disk is not this machine's.
        if card.is_none() {
            plan.check_spill_folder(".".as_ref())?;
        }
        let speedup = best_speedup(&mut workload, &plan);
        Ok(Self { advice: better_layout(workload, &plan), speedup, ..plan })
    }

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
        let (budget, least) = (ByteSize(self.hardware.memory_bytes), ByteSize(self.least_budget_bytes()).at_least());
        Err(input_error!(
            "the run does not fit in {budget} on the {}. The smallest budget that would do is `devices.memory: \"{least}\"`. \
             To need less: {}",
            self.hardware.name,
            self.remedies().join("; ")
        ))
    }

    pub(crate) fn of(workload: &Workload) -> Result<Self> {
        let (budget, smallest) = (workload.hardware.budget, Shapes::smallest(workload));
        let Simulation { least_budget_bytes, kinds, .. } = simulate(workload, &smallest, Budget::default())?;
        crate::workload::check_kinds(&workload.run, &Vec::from_iter(kinds))?;
        let in_smallest = || {
            let device_bytes = budget.device_bytes.max(least_budget_bytes);
            simulate(workload, &smallest, Budget { device_bytes, ..budget }).map(|simulation| (smallest, simulation))
        };
        let suited = Shapes::for_budget(workload);
        // What they save is not worth a single transfer. A GPU makes room for its KV cache whichever it gets.
        let roomier = suited.roomier(workload).and_then(|shapes| {
            let simulation = simulate(workload, &shapes, budget).ok()?;
            let moves_nothing = simulation.peak_host_bytes + simulation.peak_disk_bytes == 0;
            (moves_nothing || workload.hardware.device.is_cuda()).then_some((shapes, simulation))
        });
        let (shapes, simulation) =
            match roomier.map_or_else(|| simulate(workload, &suited, budget).map(|one| (suited, one)), Ok) {
                Err(error) if InputError::caused(&error) => in_smallest()?,
                outcome => outcome?,
            };
        let (shapes, simulation) = reduce_once_if_room(workload, shapes, simulation);
        Ok(Self {
            shapes,
            run: workload.run.clone(),
            hardware: workload.hardware.clone(),
            models: workload.models.all().map(report::describe_model).collect(),
            batch: report::describe_batch(workload),
            weight_bytes: workload.generating_network().bytes(),
            has_tokenizer: workload.models.tokenizer.is_some(),
            longest_sequence: workload.longest_sequence(),
            least_tensor_bytes: least_budget_bytes,
            simulation,
            advice: None,
            speedup: None,
        })
    }

    /// How many times longer than the sample's longest a prompt may be, and still fit. Some text has far more tokens
    /// for its bytes than other text, so the sample can miss the longest.
    pub(crate) fn prompt_headroom(&self, workload: &Workload) -> usize {
        let fits = |&factor: &usize| simulate_stretched(workload, &self.shapes, self.hardware.budget, factor).is_ok();
        PROMPT_HEADROOMS.into_iter().find(fits).unwrap_or(1)
    }

    /// The main memory that a step's samples take on each rank, at full length.
    pub(crate) fn sample_bytes(&self) -> u64 {
        self.simulation.sample_bytes
    }

    /// The most main memory that the fullest rank takes beside its device: its host tier, and a step's samples.
    pub(crate) fn peak_host_bytes(&self) -> u64 {
        self.simulation.peak_host_bytes + self.simulation.sample_bytes
    }

    /// The folder that the config names, or else `run_folder`.
    pub(crate) fn spill_folder(&self, run_folder: &Path) -> SpillFolder {
        SpillFolder(self.run.devices.spill_folder.clone().unwrap_or_else(|| run_folder.into()))
    }

    /// Checks that what goes to disk can.
    pub(crate) fn check_spill_folder(&self, run_folder: &Path) -> Result<()> {
        let folder = self.spill_folder(run_folder);
        let (name, needed) = (folder.0.display(), ByteSize(self.simulation.peak_disk_bytes));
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
                "{name} is itself in memory, so spilling {needed} to it frees none; set `devices.spill_folder` to a disk"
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
            (
                policy.precision == Precision::F32 && self.weight_bytes > self.least_tensor_bytes / 2,
                "use `policy.precision: Bf16`, which halves the weights that generation holds",
            ),
            (true, "lower `rollout.max_new_tokens`, or shorten the longest prompts"),
        ];
        remedies.into_iter().filter_map(|(applies, remedy)| applies.then_some(remedy)).collect()
    }
}

/// Plans `config`, and writes the plan's snapshot and events to `out`.
pub fn plan_and_publish(config: &Config, card: Option<&str>, library: &Library, out: Option<&Path>) -> Result<Plan> {
    Plan::published(config, card, library, out)
}
