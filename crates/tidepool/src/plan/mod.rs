//! Whether a run fits, found out without loading a weight.

mod report;
mod simulation;

use anyhow::Result;
use tidepool_config::{ByteSize, Config, InputError, Precision, Run, input_error};
use tidepool_world::Budget;

pub(crate) use self::report::labelled;
use self::simulation::{Simulation, simulate};
use crate::hardware::Hardware;
use crate::shapes::Shapes;
use crate::workload::Workload;

/// A simulated run, in which every completion is as long as it may be and none shares a token with another.
pub struct Plan {
    pub(crate) shapes: Shapes,
    run: Run,
    hardware: Hardware,
    model: String,
    has_tokenizer: bool,
    longest_sequence: usize,
    /// Under the budget if the run fits, and otherwise under the smallest that would do.
    simulation: Simulation,
    least_budget_bytes: u64,
}

impl Plan {
    /// Plans `config` for this machine, or for the kind of GPU that `card` names, such as `H100`.
    pub fn new(config: &Config, card: Option<&str>) -> Result<Self> {
        Workload::gather(config.run.clone(), card)
            .and_then(|workload| Self::of(&workload))
            .map_err(|error| config.locate(error))
    }

    /// Whether the run fits its budget.
    pub fn fits(&self) -> bool {
        self.least_budget_bytes <= self.hardware.budget.device_bytes
    }

    /// The most that the device holds.
    pub fn peak_bytes(&self) -> u64 {
        self.simulation.phases.values().map(|phase| phase.peak_bytes).max().unwrap_or(0)
    }

    /// The smallest budget under which the run fits, which is what its largest stage needs in the smallest shapes.
    pub fn least_budget_bytes(&self) -> u64 {
        self.least_budget_bytes
    }

    /// An input error that says what would help, if the run does not fit.
    pub fn require_fit(&self) -> Result<()> {
        if self.fits() {
            return Ok(());
        }
        let (budget, least) =
            (ByteSize(self.hardware.budget.device_bytes), ByteSize(self.least_budget_bytes).at_least());
        Err(input_error!(
            "the run does not fit in {budget} on the {}. The smallest budget that would do is `devices.memory: \"{least}\"`. \
             To need less: {}",
            self.hardware.name,
            self.remedies().join("; ")
        ))
    }

    pub(crate) fn of(workload: &Workload) -> Result<Self> {
        let (budget, smallest) = (workload.hardware.budget, Shapes::smallest(workload));
        let least_budget_bytes = simulate(workload, &smallest, Budget::default())?.least_budget_bytes;
        let in_smallest = || {
            let device_bytes = budget.device_bytes.max(least_budget_bytes);
            simulate(workload, &smallest, Budget { device_bytes, ..budget }).map(|simulation| (smallest, simulation))
        };
        let suited = Shapes::for_budget(workload);
        let (shapes, simulation) = match simulate(workload, &suited, budget) {
            Err(error) if InputError::caused(&error) => in_smallest()?,
            outcome => (suited, outcome?),
        };
        let architecture = &workload.network.architecture;
        let millions = architecture.parameter_count() as f64 / 1e6;
        Ok(Self {
            shapes,
            run: workload.run.clone(),
            hardware: workload.hardware.clone(),
            model: format!(
                "{} ({}, {millions:.1}M parameters)",
                workload.run.policy.model.escape_debug(),
                architecture.model_type
            ),
            has_tokenizer: workload.tokenizer.is_some(),
            longest_sequence: workload.longest_sequence(),
            least_budget_bytes,
            simulation,
        })
    }

    pub(crate) fn peak_disk_bytes(&self) -> u64 {
        self.simulation.peak_disk_bytes
    }

    fn remedies(&self) -> Vec<&'static str> {
        let Run { policy, rollout, train, devices, .. } = &self.run;
        let remedies = [
            (!devices.pin.is_empty(), "remove `devices.pin`"),
            (train.micro_batch_tokens.is_some(), "leave `train.micro_batch_tokens` unset"),
            (rollout.kv_cache_tokens.is_some(), "leave `rollout.kv_cache_tokens` unset"),
            (rollout.decode_slots.is_some(), "leave `rollout.decode_slots` unset"),
            (
                policy.precision == Precision::F32,
                "use `policy.precision: Bf16`, which halves the weights that generation holds",
            ),
            (true, "lower `rollout.max_new_tokens`, or shorten the longest prompts"),
        ];
        remedies.into_iter().filter_map(|(applies, remedy)| applies.then_some(remedy)).collect()
    }
}
